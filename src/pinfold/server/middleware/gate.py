"""The gate checks a request's token before any of its body is read, and bounds that body."""

import asyncio
import contextlib
from dataclasses import dataclass
from urllib.parse import parse_qsl

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.control.auth.logins import CODE_PREFIX
from pinfold.control.auth.revocation import TokenWatch
from pinfold.control.plane import ControlPlane
from pinfold.model.errors import (
    AuthenticationError,
    ForbiddenError,
    TooLargeError,
    UnavailableError,
)
from pinfold.model.tokens import Caller
from pinfold.model.units import MIB, format_size
from pinfold.server.dashboard.pages import is_dashboard
from pinfold.server.routing.access import require_access
from pinfold.server.routing.errors import as_pinfold_error, error_response
from pinfold.server.routing.routes import MatchedRoute

OPEN_PATHS = ("/health", "/openapi.json")
"""The paths that need no token, since they say nothing about any sandbox."""
MAX_JSON_BYTES = MIB
_SHUTTING_DOWN = "The server is shutting down. The call may have taken effect."
_ENDED = "The token has expired, or was revoked."


class Gate:
    """The gate admits a request to its route, and turns whatever that raises into an answer."""

    def __init__(self, app: ASGIApp, plane: ControlPlane) -> None:
        self._app = app
        self._plane = plane
        self._tokens = plane.tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(scope, receive, send)
        try:
            if scope["path"] in OPEN_PATHS or is_dashboard(scope["path"]):
                await self._app(scope, receive, exchange.send)
                return
            scope["caller"] = await self._admit(scope, scope["matched_route"])
            with (
                self._tokens.watch(scope["caller"]) as exchange.watch,
                self._plane.fairness.serving(scope["path"]),
                contextlib.ExitStack() as scope["until_answered"],
            ):
                await self._app(scope, exchange.receive, exchange.send)
        except asyncio.CancelledError:
            # uvicorn would answer 500, after which clients do not try again.
            await exchange.fail(UnavailableError(_SHUTTING_DOWN, code="connection_lost"))
            raise
        except Exception as error:
            await exchange.fail(error)
        else:
            if exchange.cut:
                await exchange.fail(ClientDisconnect())

    async def _admit(self, scope: Scope, route: MatchedRoute) -> Caller:
        query = parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True)
        if route.access.credential == "ticket":
            ticket = self._tokens.verify_ticket(dict(query).get("token", ""))
            caller, scope["ticket_session_id"] = ticket.caller, ticket.session_id
        elif route.access.credential == "token or code" and _bearer(scope).startswith(CODE_PREFIX):
            caller = self._tokens.verify_code(_bearer(scope))
        else:
            caller = await self._tokens.verify(_bearer(scope))
        scope["auditor"].admit(caller)
        if caller.is_login:
            _require_own_origin(scope)
        require_access(self._plane, caller, route.access, route.parameters.items(), query)
        return caller


def _require_own_origin(scope: Scope) -> None:
    """Keep other origins from using a login to the dashboard.

    The first defence is that there is no cookie: a login lies in the storage of the dashboard's own
    origin, and only its script attaches it. A cookie would also go to every other port of the host,
    where a forwarded port may show a sandbox's page. This check is the second.
    """
    headers = Headers(scope=scope)
    host, origin = headers.get("host", ""), headers.get("origin")
    if origin is not None and origin.partition("://")[2].lower() != host.lower():
        raise ForbiddenError(
            "Origin: a login works only from the dashboard's own page. A proxy in front of the "
            "server must pass the Host header on unchanged, with its port."
        )


def _bearer(scope: Scope) -> str:
    header: bytes = next((v for name, v in scope["headers"] if name == b"authorization"), b"")
    scheme, _, token = header.decode("latin-1").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise AuthenticationError(
            "Authorization: send `Bearer TOKEN` with every call. `pinfold env` prints a token."
        )
    return token.strip()


@dataclass(eq=False)
class _Exchange:
    """An exchange relays one request's messages, and cuts them off when its token ends.

    The route then sees its client leave. Routes are built to survive that at any moment, whereas
    cancelling one could leave its work half done.
    """

    _scope: Scope
    _receive: Receive
    _send: Send
    _received: int = 0
    _last_sent: str | None = None
    watch: TokenWatch | None = None
    cut: bool = False
    """Whether the route has been told that the client left."""

    async def receive(self) -> Message:
        assert self.watch
        if (message := await self.watch.unless_ended(self._receive)) is None:
            self.cut = True
            return {"type": f"{self._scope['type']}.disconnect", "code": WS_1008_POLICY_VIOLATION}
        self._received += len(message.get("body", b""))
        if self._received > (limit := self._scope.get("body_limit", MAX_JSON_BYTES)):
            raise TooLargeError(f"body: larger than the {format_size(limit)} that this call takes.")
        return message

    async def send(self, message: Message) -> None:
        # A non-streamed answer is still sent: its work is done, and may be this very revocation.
        if self.watch and self.watch.ended:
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
