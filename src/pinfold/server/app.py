"""The app puts the routes, the middleware and the dashboard together."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from pinfold.control.network.previews import Preview
from pinfold.control.plane import ControlPlane
from pinfold.server.api import (
    builds,
    engines,
    files,
    network,
    services,
    sessions,
    ssh,
    subscriptions,
    tokens,
    users,
)
from pinfold.server.api.commands import routes as commands
from pinfold.server.api.monitoring import activity, audit, capacity, events, metrics
from pinfold.server.api.sandboxes import routes as sandboxes
from pinfold.server.api.storage import drive_files, drives, images, snapshots, usage
from pinfold.server.api.terminals import routes as terminals
from pinfold.server.dashboard.pages import dashboard_routes
from pinfold.server.middleware.dispatcher import Dispatcher
from pinfold.server.middleware.gate import OPEN_PATHS, Gate
from pinfold.server.middleware.observer import Observer
from pinfold.server.routing.answers import Answer, json_response
from pinfold.server.routing.errors import answer_refusal, refuse_unknown_route
from pinfold.server.routing.routes import FAILURE, RouteTable, SocketRoute

# Routes are tried in this order, so the busiest come first. Sandboxes come last, or a sandbox's
# `{name}` would match the `sessions`, `snapshots` and `drives` in other resources' paths.
_RESOURCES = (
    commands,
    files,
    terminals,
    ssh,
    sessions,
    snapshots,
    drives,
    drive_files,
    engines,
    network,
    subscriptions,
    images,
    builds,
    usage,
    capacity,
    activity,
    events,
    audit,
    metrics,
    users,
    services,
    tokens,
    sandboxes,
)
Health = Answer("Health", status=str)


class _App(FastAPI):
    """The app adds what FastAPI cannot know to its OpenAPI document: tokens and WebSockets."""

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in OPEN_PATHS else [{"token": []}]
        sockets = (route for route in self.routes if isinstance(route, SocketRoute))
        document["x-websockets"] = {route.path: route.operation for route in sockets}
        return document


def create_app(plane: ControlPlane, preview_url: Callable[[Preview], str]) -> FastAPI:
    app = _App(
        title="Pinfold",
        version=version("pinfold"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": FAILURE},
        exception_handlers={HTTPException: answer_refusal},
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.plane = plane
    app.state.preview_url = preview_url
    app.state.metrics = metrics.Metrics(plane)
    for resource in _RESOURCES:
        app.router.routes.extend(resource.routes.declared)
    app.get("/health", response_model=Health.model, tags=["monitoring"])(health)
    app.router.routes.extend(dashboard_routes())
    app.router.default = partial(refuse_unknown_route, app.router.not_found)
    app.add_middleware(Dispatcher)
    app.add_middleware(Gate, plane=plane)
    app.add_middleware(Observer, plane, RouteTable(app.routes), app.state.metrics.count_request)
    return app


async def health(request: Request) -> Response:
    """Answer `{"status": "ok"}`, or 503 if the catalog or the storage fails. It needs no token."""
    if await request.app.state.plane.health.is_good():
        return Health(status="ok")
    # Anyone may ask, so the cause is left to the log.
    error = {"code": "unavailable", "message": "The server is unhealthy. Its log says why."}
    return json_response({"status": "unavailable", "error": error}, 503)
