"""Refuses what a later client of Vercel's asks for and this server does not serve.

`fields.Body` does that for the fields of a body. This does it for routes, for query parameters,
and for a body sent to a route that reads none.
"""

import re

from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.requests import HTTPConnection, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from pinfold.model.errors import InvalidRequestError
from pinfold.server import fields

_VERCELS_PATH = re.compile(r"/v\d+/")
_VERCELS_AGENT = re.compile(r"vercel[/-](sandbox|drives)[\w-]*/")
_ALWAYS_TAKEN = frozenset({"teamId", "project", "projectId"})
"""There are no teams, and the gate checks the project."""
_REPEATED = {"run_command": {"wait", "logs"}}
"""What Vercel's Python client sends in the query as well as in the body, by the route's name."""
_parameters: dict[str, frozenset[str]] = {}


async def refuse_unknown_input(request: Request) -> None:
    """Runs before every route that has a caller, and checks the calls to Vercel's."""
    if not _VERCELS_PATH.match(request.scope["path"]):
        return
    route: APIRoute = request.scope["route"]
    for name in request.query_params:
        if name not in _parameters_of(route) and not fields.is_private(name):
            raise InvalidRequestError(f"query: {fields.refusal_of(name)}.")
    streams_its_body = "requestBody" in (route.openapi_extra or {})
    if not (route.body_field or streams_its_body) and (body := await request.body()):
        try:
            fields.Body.model_validate_json(body)
        except ValidationError as error:
            cause = error.errors()[0].get("ctx", {}).get("error")
            reason = cause if isinstance(cause, ValueError) else "this call takes none"
            raise InvalidRequestError(f"body: {reason}.") from None


def _parameters_of(route: APIRoute) -> frozenset[str]:
    if route.unique_id not in _parameters:
        declared = {parameter.alias for parameter in get_flat_params(route.dependant)}
        _parameters[route.unique_id] = _ALWAYS_TAKEN.union(declared, _REPEATED.get(route.name, ()))
    return _parameters[route.unique_id]


async def refuse_unknown_route(
    not_found: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Never gives Vercel's clients a 404, which they take for a missing file or sandbox."""
    if _VERCELS_AGENT.match(HTTPConnection(scope).headers.get("user-agent", "")):
        raise InvalidRequestError(
            f"This server does not serve {scope.get('method')} {scope['path'][:200]}. Upgrade "
            "Pinfold, or use an older version of the client.",
            code="unknown_route",
        )
    await not_found(scope, receive, send)
