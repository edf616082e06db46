"""A handle's link to its sandbox's current session, which changes at each resume."""

import copy
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pinfold.model.errors import InvalidRequestError, SandboxStoppedError
from pinfold.sdk import records
from pinfold.sdk.records import SessionInfo, parse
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
    """Sends calls to a sandbox's current session, and resumes the sandbox if that has ended.

    A call's path may have `{session}` in it, as `SESSION` and `SESSION_EXTRAS` do. This is all that
    `pinfold exec` needs of a sandbox, so it imports little.
    """

    def __init__(self, api: Api, sandbox: Json, *, wait: Duration = 0) -> None:
        self.api = api
        self.wait = seconds(wait, "wait")
        """How long a resume waits for a held drive."""
        self.raw = sandbox
        """The server's latest description of the sandbox."""
        self.name: str = sandbox["name"]
        self.path = sandbox_path(self.name)
        self.extras_path = f"/pinfold/v1/sandboxes/{segment(self.name)}"
        self.user: str | None = None
        """The user that commands, file calls and terminals act as, if not the token's own."""

    @property
    def info(self) -> "records.SandboxInfo":
        return parse(records.SandboxInfo, self.raw)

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

    async def change(self, call: Call) -> Json:
        """Send a call whose answer describes the sandbox, and remember that description."""
        answer = await self.api.json(call)
        self.raw = answer["sandbox"]
        return answer

    async def patch(self, settings: Json) -> None:
        """Replace some of the sandbox's settings, which are given in their wire form."""
        await self.change(Call("PATCH", self.path, body=settings, idempotent=True))

    async def refresh(self) -> SessionInfo:
        """Fetch the sandbox's description again, and return its latest session."""
        return parse(SessionInfo, (await self.change(Call("GET", self.path)))["session"])

    def in_session(self, call: Call) -> Call:
        """Return `call` with the current session's id in its path."""
        return call._replace(path=call.path.format(session=self.raw["currentSessionId"]))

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
            if self.raw.get("currentSnapshotId"):
                why += f" {refusal.message}"
            raise SandboxStoppedError(
                f"Sandbox {self.name} has stopped and has nothing to resume from.{why}",
                details={"stopReason": session.raw.get("pinfoldStopReason")},
            ) from refusal
        self.raw = answer["sandbox"]
        return parse(SessionInfo, answer["session"])
