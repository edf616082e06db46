"""What every request passes first: its token is checked before any of its body is read."""

import asyncio
import contextlib
from collections.abc import Sequence
from urllib.parse import parse_qsl

from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.control.auth.logins import CODE_PREFIX
from pinfold.control.auth.revocation import TokenWatch
from pinfold.control.plane import ControlPlane
from pinfold.model.errors import AuthenticationError, TooLargeError, UnavailableError
from pinfold.model.tokens import Caller
from pinfold.model.units import format_size
from pinfold.server.dashboard import is_dashboard, require_own_origin
from pinfold.server.fields import MAX_JSON_BYTES
from pinfold.server.middleware.access import LOGINS_PATH, TICKET_PATH, WEBSOCKET, Access
from pinfold.server.middleware.failures import as_pinfold_error, error_response

OPEN_PATHS = ("/health", "/openapi.json")
"""They say nothing about any sandbox."""
_SHUTTING_DOWN = "The server is shutting down. The call may have taken effect."
_ENDED = "The token has expired, or was revoked."


class Gate:
    def __init__(self, app: ASGIApp, plane: ControlPlane, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._tokens = plane.tokens
        self._fairness = plane.fairness
        self._access = Access(plane, routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        passage = _Passage(scope, receive, send)
        try:
            if scope["path"] in OPEN_PATHS or is_dashboard(scope["path"]):
                await self._app(scope, receive, passage.send)
                return
            scope["caller"] = await self._admit(scope)
            with (
                self._tokens.lease(scope["caller"]) as passage.lease,
                self._fairness.serving(scope["path"]),
            ):
                await self._app(scope, passage.receive, passage.send)
        except asyncio.CancelledError:
            # uvicorn would answer 500, after which clients do not try again.
            await passage.fail(UnavailableError(_SHUTTING_DOWN, code="connection_lost"))
            raise
        except Exception as error:
            await passage.fail(error)
        else:
            if passage.cut:
                await passage.fail(ClientDisconnect())

    async def _admit(self, scope: Scope) -> Caller:
        query = parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True)
        method, path = scope.get("method", WEBSOCKET), scope["path"]
        if (method, path) == (WEBSOCKET, TICKET_PATH):
            ticket = self._tokens.verify_ticket(dict(query).get("token", ""))
            caller, scope["ticket_session_id"] = ticket.caller, ticket.session_id
        elif (method, path) == ("POST", LOGINS_PATH) and _bearer(scope).startswith(CODE_PREFIX):
            caller = self._tokens.verify_code(_bearer(scope))
        else:
            caller = await self._tokens.verify(_bearer(scope))
        scope["auditor"].admit(caller)
        if caller.is_login:
            require_own_origin(scope)
        self._access.check(caller, method, path, query)
        return caller


def allow_body(scope: Scope, size: int) -> None:
    """For a route that streams its body. Any other gets MAX_JSON_BYTES."""
    scope["body_limit"] = size


def _bearer(scope: Scope) -> str:
    header: bytes = next((v for name, v in scope["headers"] if name == b"authorization"), b"")
    scheme, _, token = header.decode("latin-1").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise AuthenticationError(
            "Authorization: send `Bearer TOKEN` with every call. `pinfold env` prints a token."
        )
    return token.strip()


class _Passage:
    """One request's messages. When its token ends, the route sees its client leave.

    Routes are built to survive that at any moment, as they would not being cancelled.
    """

    lease: TokenWatch | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._received = 0
        self._last_sent: str | None = None
        self.cut = False
        """Whether the route has been told that the client left."""

    async def receive(self) -> Message:
        assert self.lease
        if (message := await self.lease.unless_ended(self._receive)) is None:
            self.cut = True
            return {"type": f"{self._scope['type']}.disconnect", "code": WS_1008_POLICY_VIOLATION}
        self._received += len(message.get("body", b""))
        if self._received > (limit := self._scope.get("body_limit", MAX_JSON_BYTES)):
            raise TooLargeError(f"body: larger than the {format_size(limit)} that this call takes.")
        return message

    async def send(self, message: Message) -> None:
        # A plain answer still goes out: its work is done, and may have been this very revocation.
        if self.lease and self.lease.ended:
            is_socket = self._scope["type"] == "websocket"
            if self.cut or is_socket or message.get("more_body"):
                self.cut = True
                raise ConnectionAbortedError if is_socket else ClientDisconnect
        self._last_sent = message["type"]
        await self._send(message)

    async def fail(self, error: Exception) -> None:
        failure = AuthenticationError(_ENDED) if self.cut else as_pinfold_error(error)
        # Once an answer has begun, all that is left is to end the connection short.
        if self._last_sent is None:
            await error_response(failure)(self._scope, self._receive, self._send)
        elif self.cut and self._last_sent in ("websocket.accept", "websocket.send"):
            close = {"type": "websocket.close", "code": WS_1008_POLICY_VIOLATION, "reason": _ENDED}
            with contextlib.suppress(OSError, RuntimeError):  # The client may have gone too.
                await self._send(close)
