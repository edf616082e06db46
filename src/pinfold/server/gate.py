"""What every request passes first: its token is checked before any of its body is read."""

from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.control.tokens import Caller, Tokens
from pinfold.model.errors import AuthenticationError, ForbiddenError, TooLargeError
from pinfold.model.units import format_size
from pinfold.server.failures import as_pinfold_error, error_response
from pinfold.server.fields import MAX_JSON_BYTES

OPEN_PATHS = ("/health", "/openapi.json")
"""They say nothing about any sandbox."""


class Gate:
    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = False

        async def send_noting(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        try:
            if scope["path"] not in OPEN_PATHS:
                scope["caller"] = self._authenticate(scope)
            await self._app(scope, _limited(scope, receive), send_noting)
        except Exception as error:
            failure = as_pinfold_error(error)
            # Once an answer has begun, all that is left is to end the connection short.
            if not answering:
                await error_response(failure)(scope, receive, send)

    def _authenticate(self, scope: Scope) -> Caller:
        header: bytes = next((v for name, v in scope["headers"] if name == b"authorization"), b"")
        scheme, _, token = header.decode("latin-1").partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            raise AuthenticationError(
                "Authorization: send `Bearer TOKEN` with every call. `pinfold env` prints a token."
            )
        caller = self._tokens.verify(token.strip())
        for name, value in parse_qsl(scope["query_string"].decode("latin-1")):
            if name in ("project", "projectId"):
                require_project(caller, value, name)
        return caller


def require_project(caller: Caller, project: str | None, field: str = "projectId") -> None:
    if project and project != caller.project:
        raise ForbiddenError(
            f"{field}: this token is for the project {caller.project!r}. Name that, or none."
        )


def allow_body(scope: Scope, size: int) -> None:
    """For a route that streams its body. Any other gets MAX_JSON_BYTES."""
    scope["body_limit"] = size


def _limited(scope: Scope, receive: Receive) -> Receive:
    received = 0

    async def receive_counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > (limit := scope.get("body_limit", MAX_JSON_BYTES)):
            raise TooLargeError(f"body: larger than the {format_size(limit)} that this call takes.")
        return message

    return receive_counting
