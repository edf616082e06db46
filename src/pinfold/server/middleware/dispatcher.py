"""The dispatcher hands a request to the very route that the gate has admitted it to."""

from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from pinfold.server.routing.routes import HttpRoute, MatchedRoute


@dataclass(eq=False)
class Dispatcher:
    """The dispatcher is the innermost middleware, and serves each declared HTTP route itself.

    FastAPI's router would search the routes a second time. It serves the rest: WebSockets, the
    paths that need no token, and the refusal of an unknown path or method.
    """

    _router: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        matched: MatchedRoute = scope["matched_route"]
        if not isinstance(matched.route, HttpRoute):
            await self._router(scope, receive, send)
            return
        scope["route"], scope["path_params"] = matched.route, matched.parameters
        if matched.route.body_limit:
            scope["body_limit"] = matched.route.body_limit
        response = await matched.route.arguments.call(Request(scope, receive, send))
        await response(scope, receive, send)
