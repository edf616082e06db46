"""Sends the calls of `AsyncFiles` to a drive, in place of a sandbox's session."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.session import boot
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.values import Duration, Json, present

T = TypeVar("T")

_CHANGES = ("write", "mkdir", "remove")


class DriveLink:
    """A drive has the same file routes as a session, below its own path, less `watch`."""

    user = None

    def __init__(self, api: Api, name: str, path: str, version: int | None, wait: Duration) -> None:
        self.api, self.name = api, name
        self._path, self._version, self._wait = path, version, wait

    async def json(self, call: Call) -> Json:
        return await boot(self.api, self._on_drive(call), self._wait)

    async def resuming(self, send: Callable[[Call], Awaitable[T]], call: Call) -> T:
        return await send(self._on_drive(call))

    async def refresh(self) -> object:
        """Raise if the drive, or the version, is gone."""
        return await self.json(Call("POST", "stat", body={"path": "/"}, idempotent=True))

    def _on_drive(self, call: Call) -> Call:
        verb = call.path.rpartition("/")[2]
        if verb == "watch":
            raise InvalidRequestError("A drive's versions never change. Watch it in a sandbox.")
        if self._version is not None and verb in _CHANGES:
            raise InvalidRequestError("A version never changes. Leave out `version` to write.")
        body = call.body
        if isinstance(body, dict):
            body = present(**body | {"sudo": None, "version": self._version})
        query = call.query and {"cwd": call.query["cwd"]}
        return call._replace(path=f"{self._path}/fs/{verb}", query=query, body=body)
