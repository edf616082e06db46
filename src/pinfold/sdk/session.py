"""A sandbox's tie to its current session, which changes whenever the sandbox resumes."""

import copy
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pinfold.model.errors import InvalidRequestError, SandboxStoppedError
from pinfold.sdk.records import SessionInfo, sandbox_info, session_info
from pinfold.sdk.storage.drive_wait import boot
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.values import Duration, Json, seconds, segment

T = TypeVar("T")

SANDBOXES = "/v2/sandboxes"
SESSION = "/v2/sandboxes/sessions/{session}"
SESSION_EXTRAS = "/pinfold/v1/sessions/{session}"


def sandbox_path(name: str) -> str:
    return f"{SANDBOXES}/{segment(name)}"


class SandboxLink:
    """Calls made through here have a path under `SESSION` or `SESSION_EXTRAS`."""

    def __init__(self, api: Api, sandbox: Json, *, wait: Duration = 0) -> None:
        self.api = api
        self.wait = seconds(wait, "wait")
        """How long a resume waits for a held drive."""
        self.info = sandbox_info(sandbox)
        self.path = sandbox_path(self.info.name)
        self.extras_path = f"/pinfold/v1/sandboxes/{segment(self.info.name)}"
        self.user: str | None = None
        """Whom commands, file calls and terminals act as, if not the token's own user."""

    @classmethod
    async def find(cls, api: Api, name: str, *, wait: Duration = 0) -> "SandboxLink":
        answer = await api.json(Call("GET", sandbox_path(name)))
        return cls(api, answer["sandbox"], wait=wait)

    def for_user(self, name: str) -> "SandboxLink":
        if not name:
            raise InvalidRequestError("The user's name is empty.")
        link = copy.copy(self)
        link.user = name
        return link

    def learn(self, answer: Json) -> None:
        self.info = sandbox_info(answer["sandbox"])

    def learn_deadline(self, session: SessionInfo) -> None:
        self.info = sandbox_info({**self.info.raw, "expiresAt": session.raw.get("expiresAt")})

    def learn_snapshot(self, snapshot_id: str, session: SessionInfo) -> None:
        changed = {"currentSnapshotId": snapshot_id, "status": session.status}
        self.info = sandbox_info({**self.info.raw, **changed})
        self.learn_deadline(session)

    async def change(self, call: Call) -> Json:
        """Send a call whose answer describes the sandbox."""
        self.learn(answer := await self.api.json(call))
        return answer

    async def refresh(self) -> SessionInfo:
        return session_info((await self.change(Call("GET", self.path)))["session"])

    def in_session(self, call: Call) -> Call:
        return call._replace(path=call.path.format(session=self.info.session_id))

    async def json(self, call: Call) -> Json:
        return await self.resuming(self.api.json, call)

    async def resuming(self, send: Callable[[Call], Awaitable[T]], call: Call) -> T:
        """Send `call`. If the session is over, it did nothing: resume and send it once more."""
        try:
            return await send(self.in_session(call))
        except SandboxStoppedError:
            pass
        await self.resume(self.wait)
        return await send(self.in_session(call))

    async def resume(self, wait: Duration) -> SessionInfo:
        try:
            answer = await boot(self.api, Call("GET", self.path, {"resume": True}), wait)
        except SandboxStoppedError as refusal:
            session = await self.refresh()
            why = f" {session.stop_reason.message}" if session.stop_reason else ""
            if self.info.snapshot_id:
                why += f" {refusal.message}"
            raise SandboxStoppedError(
                f"Sandbox {self.info.name} has stopped and has nothing to resume from.{why}",
                details={"stopReason": session.raw.get("pinfoldStopReason")},
            ) from refusal
        self.learn(answer)
        return session_info(answer["session"])
