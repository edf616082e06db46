"""A route gets its `Call`, which says who is calling, and for a list its `Paging`."""

import re
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from fastapi import Depends, Query
from pydantic import ValidationError
from starlette.requests import HTTPConnection, Request

from pinfold.control.accounts.actor import Actor
from pinfold.control.commands.command import CommandHandle, paused_error
from pinfold.control.concurrency import cancelled_by
from pinfold.control.plane import ControlPlane
from pinfold.control.sessions.live import LiveSession
from pinfold.model.errors import ForbiddenError, InvalidRequestError
from pinfold.model.records import Command, PageRequest
from pinfold.model.tokens import Caller
from pinfold.server.routing import fields
from pinfold.server.routing.arguments import whole_body
from pinfold.server.routing.routes import HttpRoute
from pinfold.server.routing.streaming import while_connected

MAX_PAGE = 100
_VERCELS_PATH = re.compile(r"/v\d+/")


@dataclass(frozen=True, slots=True)
class CallContext:
    """A call is one request with its caller. Its lookups give only what that caller may use."""

    connection: HTTPConnection
    plane: ControlPlane
    caller: Caller

    @property
    def request(self) -> Request:
        """Return the HTTP request. A WebSocket call has none."""
        assert isinstance(self.connection, Request)
        return self.connection

    @property
    def project(self) -> str:
        return self.caller.project

    @property
    def visible_project(self) -> str | None:
        """Return the project that a report covers, or None for an operator, who sees them all."""
        return None if self.caller.operator else self.project

    def running(self, session_id: str) -> LiveSession:
        return self.plane.sessions.running(self.project, session_id)

    def using(self, session_id: str) -> LiveSession:
        """Return a running session, which is not idle until the whole answer has been sent.

        A read-only token cannot resume a sandbox, so it keeps none awake either.
        """
        live = self.running(session_id)
        if not self.caller.read_only:
            self.connection.scope["until_answered"].enter_context(live.keep_alive.in_use())
        return live

    def require_own_user(self, user: str | None, *, sudo: bool) -> None:
        """Refuse a token for one user that asks to act as another, or as root."""
        if (only := self.caller.user) and (sudo or user not in (None, only)):
            raise ForbiddenError(f"This token acts only as the user {only!r}, without sudo.")

    async def actor(self, session_id: str, *, user: str | None = None, sudo: bool = False) -> Actor:
        """Return the user that a command or a file call acts as, or raise if the token may not."""
        only = self.caller.user
        self.require_own_user(user, sudo=sudo)
        await self.plane.sessions.wait_for_dump(session_id)
        actor = await Actor.of(self.using(session_id), user or only, sudo=sudo, confined=bool(only))
        if actor.sudo and self.caller.read_only:
            raise ForbiddenError("This token is read-only, so it cannot act as root.")
        return actor

    def commands(self, session_id: str) -> list[Command]:
        """List a session's commands, newest first. A user's token sees only that user's."""
        found = self.plane.sessions.commands(self.project, session_id)
        return [each for each in found if self.caller.user in (None, each.user)]

    def command(self, session_id: str, command_id: str) -> CommandHandle:
        found = self.plane.sessions.command(self.project, session_id, command_id)
        if self.caller.user not in (None, found.record.user):
            raise ForbiddenError(f"This token is for the commands of {self.caller.user!r} alone.")
        return found

    async def awake_command(
        self, session_id: str, command_id: str, *, daemons: bool = False
    ) -> CommandHandle:
        """Find a command to act on or to wait for, and resume its sandbox if it is paused there.

        With `daemons`, that is also done for a command that has exited and left some.
        """
        found, sessions = self.command(session_id, command_id), self.plane.sessions
        if found.record.exit_code is not None and not (daemons and found.spool.lingered):
            return found
        live = sessions.live.get(found.record.session_id)
        session = sessions.get(self.project, found.record.session_id)
        if not session.pausable or (live and await live.carries_on()):
            return found
        if self.caller.read_only:
            if session.is_paused:
                raise paused_error(found.record)
            return found
        await self.plane.sandboxes.resume(self.project, session.sandbox_name, only_if_paused=True)
        return self.command(session_id, command_id)

    def attending(self) -> AbstractContextManager[None]:
        """Return a context in which a wait for room on the machine ends if the client leaves."""
        return cancelled_by(partial(while_connected, self.request.receive))

    def upload(self, limit: int) -> AsyncIterator[bytes]:
        """Stream the body, and have the gate allow `limit` bytes in place of MAX_JSON_BYTES."""
        self.request.scope["body_limit"] = limit
        return self.request.stream()


async def _call(connection: HTTPConnection) -> CallContext:
    if isinstance(connection, Request) and _VERCELS_PATH.match(connection.scope["path"]):
        await _refuse_unknown_input(connection, connection.scope["route"])
    plane: ControlPlane = connection.app.state.plane
    if session_id := connection.path_params.get("session_id"):
        await plane.sessions.wait_for_dump(session_id)
    return CallContext(connection, plane, connection.scope["caller"])


async def _refuse_unknown_input(request: Request, route: HttpRoute) -> None:
    """Refuse a query parameter or a body that the route would ignore.

    A later client of Vercel's may ask for something that this server does not do. `fields.Body`
    refuses an unknown field for the same reason.
    """
    for name in request.query_params if request.scope["query_string"] else ():
        if name not in route.query_names and not fields.is_private(name):
            raise InvalidRequestError(f"query: {fields.refusal_of(name)}.")
    if not route.reads_body and (body := await whole_body(request)):
        try:
            fields.Body.model_validate_json(body)
        except ValidationError as error:
            cause = error.errors()[0].get("ctx", {}).get("error")
            reason = cause if isinstance(cause, ValueError) else "this call takes none"
            raise InvalidRequestError(f"body: {reason}.") from None


async def _page(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 20,
    cursor: Annotated[str | None, Query(max_length=1024)] = None,
    order: Annotated[Literal["asc", "desc"], Query(alias="sortOrder")] = "desc",
) -> PageRequest:
    return PageRequest(limit, cursor, descending=order == "desc")


Call = Annotated[CallContext, Depends(_call)]
Paging = Annotated[PageRequest, Depends(_page)]
NamePrefix = Annotated[str | None, Query(alias="namePrefix", max_length=128)]
