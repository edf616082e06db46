"""Connects a sandbox's handle to its current session, which changes at each resume."""

import copy
import os
import time
import warnings
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pinfold.model.errors import (
    ConflictError,
    InvalidRequestError,
    ProcessesLostWarning,
    SandboxStoppedError,
)
from pinfold.model.units import SECOND_MS, format_duration
from pinfold.sdk.records import SessionInfo, parse
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.values import Duration, Json, seconds, segment

T = TypeVar("T")

SANDBOXES = "/v2/sandboxes"
SESSION = "/v2/sandboxes/sessions/{session}"
SESSION_EXTRAS = "/pinfold/v1/sessions/{session}"

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0


class SandboxLink:
    """Sends calls to a sandbox's current session, and resumes the sandbox if it has stopped.

    A call's path may have `{session}` in it, as `SESSION` and `SESSION_EXTRAS` do. This is all that
    `pinfold exec` needs of a sandbox, so it imports little.
    """

    def __init__(self, api: Api, sandbox: Json, *, wait: Duration = 0) -> None:
        self.api = api
        self.wait = seconds(wait, "wait")
        """How many seconds a resume waits for a drive that another sandbox holds."""
        self.raw = sandbox
        """The server's latest description of the sandbox."""
        self.name: str = sandbox["name"]
        self.path = f"{SANDBOXES}/{segment(self.name)}"
        self.extras_path = f"/pinfold/v1/sandboxes/{segment(self.name)}"
        self.user: str | None = None
        """The user that commands, file calls and terminals act as, if not the token's own."""

    @classmethod
    async def find(cls, api: Api, name: str, *, wait: Duration = 0) -> "SandboxLink":
        answer = await api.json(Call("GET", f"{SANDBOXES}/{segment(name)}"))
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
        """Send `call` to the session, resuming the sandbox if need be, and return the answer."""
        return await self.resuming(self.api.json, call)

    async def resuming(self, send: Callable[[Call], Awaitable[T]], call: Call) -> T:
        """Send `call`. If the session has ended, the call had no effect, so resume and resend."""
        try:
            return await send(self.in_session(call))
        except SandboxStoppedError:
            pass
        await self.resume(self.wait)
        return await send(self.in_session(call))

    async def resume(self, wait: Duration) -> SessionInfo:
        """Boot a session unless one is running, waiting up to `wait` for a held drive."""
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


class SandboxPart:
    """This is the base class of a sandbox's parts, such as `sandbox.files` and `sandbox.users`."""

    def __init__(self, link: SandboxLink) -> None:
        self._link = link

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._link.name}>"


class DriveWait:
    """Paces the attempts to boot while a drive is held. A refused attempt changes nothing."""

    def __init__(self, wait: Duration) -> None:
        self._seconds = seconds(wait, "wait")
        self._deadline = time.monotonic() + self._seconds
        self._pause = _FIRST_PAUSE_SECONDS

    def pause_or_raise(self, error: ConflictError) -> float:
        """Return the seconds until the next retry. Raise at the deadline, or on other conflicts."""
        if error.code != "drive_attached" or not self._seconds:
            raise error
        if (left := self._deadline - time.monotonic()) <= 0:
            waited = format_duration(round(self._seconds * SECOND_MS))
            raise ConflictError(
                f"Gave up after {waited}. {error.message}", code=error.code, details=error.details
            ) from None
        # Jitter spreads out concurrent waiters. It avoids `random`, which they may all have seeded.
        pause = self._pause * (0.5 + os.urandom(1)[0] / 512)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)
        return min(pause, left)


async def boot(api: Api, call: Call, wait: Duration) -> Json:
    """Send a call that starts a session, retrying for up to `wait` while a drive is held."""
    pacing = DriveWait(wait)
    while True:
        try:
            return _warning_of_loss(await api.json(call))
        except ConflictError as error:
            pause = pacing.pause_or_raise(error)
        await api.backend.sleep(pause)


def _warning_of_loss(answer: Json) -> Json:
    """Warn if this very call started a session without the processes that it was to carry on."""
    restore = answer.get("session", {}).get("pinfoldRestore", {})
    if restore.get("code") == "processes_lost" and answer.get("resumed", True):
        message = f"Sandbox {answer['sandbox']['name']}: {restore['message']}"
        warnings.warn(message, ProcessesLostWarning, stacklevel=2)
    return answer
