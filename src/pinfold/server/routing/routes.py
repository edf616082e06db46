"""A route is declared at its function: its method and path, who may call it, and what it gives."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute, APIWebSocketRoute
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute

from pinfold.server.routing.access import Access, Scope, acts
from pinfold.server.routing.answers import Answer, ErrorAnswer, Json
from pinfold.server.routing.arguments import Arguments

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

WEBSOCKET = "WEBSOCKET"
"""The name used in place of an HTTP method for a WebSocket route."""
SANDBOXES = "/v2/sandboxes"
SESSION = "/v2/sandboxes/sessions/{session_id}"
EXTRAS = "/pinfold/v1"
"""The path prefix of the routes that Vercel's API lacks."""
SESSION_EXTRAS = "/pinfold/v1/sessions/{session_id}"
BYTES = "application/octet-stream"
TAR = "application/x-tar"
NDJSON = "application/x-ndjson"
FAILURE = {"model": ErrorAnswer.model, "description": "A failure"}
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_ALWAYS_TAKEN = frozenset({"teamId", "project", "projectId"})
"""The query parameters that all routes take. There are no teams; the gate checks the project."""


class HttpRoute(APIRoute):
    """An HTTP route is FastAPI's, together with what `Routes.add` declared of it."""

    access: Access
    ignores: Sequence[str]
    reads_body: bool
    body_limit: int | None

    @functools.cached_property
    def arguments(self) -> Arguments:
        return Arguments(self.dependant)

    @functools.cached_property
    def query_names(self) -> frozenset[str]:
        declared = {parameter.alias for parameter in get_flat_params(self.dependant)}
        return _ALWAYS_TAKEN.union(declared, self.ignores)


class SocketRoute(APIWebSocketRoute):
    """A WebSocket route carries its own description, since OpenAPI has no place for one."""

    access: Access
    operation: Json


class Routes:
    """Collects the routes of one resource, in the order in which they are tried."""

    def __init__(self, resource: str) -> None:
        self._resource = resource
        self.declared: list[HttpRoute | SocketRoute] = []

    def add(
        self,
        method: str,
        paths: str | tuple[str, ...],
        access: Access,
        answer: Answer | None = None,
        *,
        statuses: Sequence[int] = (200,),
        streams: str | Mapping[str, Json] | None = None,
        uploads: Sequence[str] = (),
        ignores: Sequence[str] = (),
        body_limit: int | None = None,
    ) -> Callable[[Endpoint], Endpoint]:
        """Declare the decorated function as a route. Its docstring becomes the HTTP reference.

        `streams` is the media type of a response that is not JSON, or OpenAPI's `content` for it.
        `uploads` has the media types of a body that the function reads itself, with `call.upload`.
        `ignores` names query parameters that are accepted and have no effect.
        `body_limit` is the most bytes of JSON that it takes, if not the gate's usual limit.
        """
        if method != "GET" and not access.action:
            raise ValueError(f"{method} {paths} must name its action for the audit log.")
        extra: Json = {"x-scope": access.scope.name.lower(), "x-read-only": access.read_only}
        if access.action:
            extra["x-audit-action"] = access.action
        if uploads:
            extra["requestBody"] = {"required": True, "content": dict.fromkeys(uploads, _BINARY)}
        responses: dict[int | str, Json] = {"default": FAILURE}
        for status in statuses:
            responses[status] = {"model": answer.model} if answer else {}
        if streams:
            responses[200]["content"] = {streams: _BINARY} if isinstance(streams, str) else streams

        def declare(endpoint: Endpoint) -> Endpoint:
            for path in (paths,) if isinstance(paths, str) else paths:
                route: HttpRoute | SocketRoute
                if method == WEBSOCKET:
                    route = SocketRoute(path, endpoint)
                    description = inspect.getdoc(endpoint)
                    route.operation = {"tags": [self._resource], "description": description} | extra
                else:
                    route = HttpRoute(
                        path,
                        endpoint,
                        methods=[method],
                        tags=[self._resource],
                        response_class=Response,
                        responses=responses,
                        openapi_extra=extra,
                    )
                    route.ignores, route.reads_body = ignores, bool(route.body_field or uploads)
                    route.body_limit = body_limit
                route.access = access
                self.declared.append(route)
            return endpoint

        return declare


class MatchedRoute(NamedTuple):
    """A matched route is the one that will serve a request, known before its body is read."""

    name: str
    """The route's method and template, such as `GET /v1/drives/{name}`, or `unknown`."""
    access: Access
    parameters: Mapping[str, str]
    route: BaseRoute | None = None


_AnyRoute = Route | WebSocketRoute
_NO_ROUTE = MatchedRoute("unknown", acts(Scope.PROJECT, None), {})


def list_routes(routes: Sequence[BaseRoute]) -> Iterator[tuple[str, str, _AnyRoute, Access]]:
    """Yield each route's method and template, the route itself and its access, in their order.

    A route that bypassed `Routes.add` is closed to narrow and read-only tokens, and is audited.
    """
    for route in routes:
        assert isinstance(route, _AnyRoute), "declare routes with Routes.add"
        for method in getattr(route, "methods", None) or (WEBSOCKET,):
            undeclared = acts(Scope.PROJECT, f"{method} {route.path}")
            yield method, route.path, route, getattr(route, "access", undeclared)


class RouteTable:
    """The route table finds the first route that matches a request."""

    def __init__(self, routes: Sequence[BaseRoute]) -> None:
        self._routes: dict[str, list[tuple[_AnyRoute, str, Access]]] = {}
        for method, template, route, access in list_routes(routes):
            self._routes.setdefault(method, []).append((route, f"{method} {template}", access))
        self._patterns = {
            method: _any_of(route.path_regex for route, _, _ in found)
            for method, found in self._routes.items()
        }

    def find(self, method: str, path: str) -> MatchedRoute:
        if method not in self._patterns or not (found := self._patterns[method].match(path)):
            return _NO_ROUTE
        assert found.lastindex
        route, name, access = self._routes[method][found.lastindex - 1]
        parameters = route.path_regex.match(path)
        assert parameters
        return MatchedRoute(name, access, parameters.groupdict(), route)


def _any_of(patterns: Iterable[re.Pattern[str]]) -> re.Pattern[str]:
    """Join patterns into one, in which the only group that matches tells the first that does."""
    unnamed = (re.sub(r"\(\?P<\w+>", "(?:", each.pattern) for each in patterns)
    return re.compile("|".join(f"{each}()" for each in unnamed))
