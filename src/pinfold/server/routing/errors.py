"""Every failure is answered as `{"error": {"code", "message"}}`, whatever raised it."""

import errno
import logging
import re
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from pinfold.control.events.tracing import current_trace
from pinfold.model.errors import InvalidRequestError, PinfoldError, StorageFullError, error_body
from pinfold.server.routing.answers import ErrorAnswer

log = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_VERCELS_AGENT = re.compile(r"vercel[/-](sandbox|drives)[\w-]*/")


def as_pinfold_error(error: Exception) -> PinfoldError:
    """Return what to tell the caller. The details of a fault of our own go only to the log."""
    if isinstance(error, PinfoldError):
        if error.status in (500, 503):
            log.error("%s", error.message)
        if error.status == 500:
            message = f"{error.message} {_where_to_look()}"
            return PinfoldError(message, code=error.code, details=error.details)
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StorageFullError("The server's disk is full. Free some space there.")
    if isinstance(error, ClientDisconnect):
        return InvalidRequestError("The connection closed before the whole body had arrived.")
    log.error("a request failed", exc_info=error)
    return PinfoldError(f"The server hit a fault of its own. {_where_to_look()}")


def _where_to_look() -> str:
    option = f" --request {trace.request_id}" if (trace := current_trace()) else ""
    return f"`pinfold server logs{option}` has the details."


def error_response(error: PinfoldError) -> Response:
    response = ErrorAnswer(error.status, error=error_body(error))
    response.headers.update(_HEADERS.get(error.status, {}))
    return response


async def answer_refusal(request: Request, error: HTTPException) -> Response:
    """Answer the router's refusal of an unknown path or method."""
    code = HTTPStatus(error.status_code).name.lower()
    message = f"{error.detail}: {request.method} {request.url.path}. See /openapi.json."
    response = ErrorAnswer(error.status_code, error={"code": code, "message": message})
    response.headers.update(error.headers or {})
    return response


async def refuse_unknown_route(
    not_found: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Answer 404, but 400 to Vercel's clients, which take a 404 for a missing file or sandbox."""
    if _VERCELS_AGENT.match(HTTPConnection(scope).headers.get("user-agent", "")):
        raise InvalidRequestError(
            f"This server does not serve {scope.get('method')} {scope['path'][:200]}. Upgrade "
            "Pinfold, or use an older version of the client.",
            code="unknown_route",
        )
    await not_found(scope, receive, send)
