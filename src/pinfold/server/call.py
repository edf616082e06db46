"""What routes ask for: who is calling, and which page of a list."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from fastapi import Depends, Query
from starlette.requests import HTTPConnection, Request

from pinfold.control.capacity.queue import attended_by
from pinfold.control.commands.actor import Actor
from pinfold.control.commands.command import CommandHandle
from pinfold.control.plane import ControlPlane
from pinfold.control.sessions.live import LiveSession
from pinfold.model.errors import ForbiddenError
from pinfold.model.records import Command, PageRequest
from pinfold.model.tokens import Caller
from pinfold.server.middleware.gate import allow_body
from pinfold.server.middleware.unserved import refuse_unknown_input
from pinfold.server.streaming import while_connected

MAX_PAGE = 100


@dataclass(frozen=True, slots=True)
class CallContext:
    connection: HTTPConnection
    plane: ControlPlane
    caller: Caller

    @property
    def request(self) -> Request:
        """Not for a WebSocket."""
        assert isinstance(self.connection, Request)
        return self.connection

    @property
    def project(self) -> str:
        return self.caller.project

    def running(self, session_id: str) -> LiveSession:
        return self.plane.sessions.running(self.project, session_id)

    async def actor(self, session_id: str, *, user: str | None = None, sudo: bool = False) -> Actor:
        """Whom a command or a file call acts as: the one asked for, if the token allows that."""
        only = self.caller.user
        if only and (sudo or user not in (None, only)):
            raise ForbiddenError(f"This token acts only as the user {only!r}, without sudo.")
        actor = await Actor.of(
            self.running(session_id), user or only, sudo=sudo, confined=bool(only)
        )
        if actor.sudo and self.caller.read_only:
            raise ForbiddenError("This token is read-only, so it cannot act as root.")
        return actor

    def commands(self, session_id: str) -> list[Command]:
        """Newest first. A user's token sees only that user's."""
        found = self.plane.sessions.commands(self.project, session_id)
        return [each for each in found if self.caller.user in (None, each.user)]

    def command(self, session_id: str, command_id: str) -> CommandHandle:
        found = self.plane.sessions.command(self.project, session_id, command_id)
        if self.caller.user not in (None, found.record.user):
            raise ForbiddenError(f"This token is for the commands of {self.caller.user!r} alone.")
        return found

    def routes(self, sandbox_id: str) -> list[dict[str, object]]:
        url = self.connection.app.state.preview_url
        previews = self.plane.previews.of(sandbox_id)
        return [{"port": p.port, "url": url(p), "subdomain": p.subdomain} for p in previews]

    def attending(self) -> AbstractContextManager[None]:
        """Within this, a wait for room on the machine ends if the client leaves."""
        return attended_by(partial(while_connected, self.request.receive))

    def upload(self, limit: int) -> AsyncIterator[bytes]:
        allow_body(self.request.scope, limit)
        return self.request.stream()


async def _call(request: Request) -> CallContext:
    await refuse_unknown_input(request)
    return CallContext(request, request.app.state.plane, request.scope["caller"])


async def _page(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 20,
    cursor: Annotated[str | None, Query(max_length=1024)] = None,
    order: Annotated[Literal["asc", "desc"], Query(alias="sortOrder")] = "desc",
) -> PageRequest:
    return PageRequest(limit, cursor, descending=order == "desc")


Call = Annotated[CallContext, Depends(_call)]
Paging = Annotated[PageRequest, Depends(_page)]
NamePrefix = Annotated[str | None, Query(alias="namePrefix", max_length=128)]
