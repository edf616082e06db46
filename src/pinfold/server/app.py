"""The routes, put together."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from pinfold.control.network.previews import Preview
from pinfold.control.plane import ControlPlane
from pinfold.server import shapes
from pinfold.server.dashboard import dashboard_routes
from pinfold.server.middleware.failures import install_handlers
from pinfold.server.middleware.gate import OPEN_PATHS, Gate
from pinfold.server.middleware.metrics import Metrics
from pinfold.server.middleware.observer import Observer
from pinfold.server.middleware.unserved import refuse_unknown_route
from pinfold.server.present import answer, described
from pinfold.server.routes import (
    activity,
    audit,
    capacity,
    commands,
    drives,
    engines,
    events,
    files,
    images,
    metrics,
    network,
    sandboxes,
    sessions,
    snapshots,
    storage,
    terminals,
    tokens,
    users,
)

# The busiest first. Sandboxes last, since a sandbox's name stands where `sessions` and its like do.
_MODULES = (
    commands,
    files,
    terminals,
    sessions,
    snapshots,
    drives,
    engines,
    network,
    images,
    storage,
    capacity,
    activity,
    events,
    audit,
    metrics,
    users,
    tokens,
    sandboxes,
)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the token that the gate asks for, which FastAPI knows nothing of."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in OPEN_PATHS else [{"token": []}]
        return document


def create_app(plane: ControlPlane, preview_url: Callable[[Preview], str]) -> FastAPI:
    app = _App(
        title="Pinfold",
        version=version("pinfold"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"model": shapes.ErrorAnswer, "description": "A failure"}},
    )
    app.state.plane = plane
    app.state.preview_url = preview_url
    app.state.metrics = Metrics(plane)
    for module in _MODULES:
        app.include_router(module.router)
    app.get("/health", response_model=described("Health", status=str))(health)
    app.router.routes.extend(dashboard_routes())
    app.router.default = partial(refuse_unknown_route, app.router.not_found)
    install_handlers(app)
    app.add_middleware(Gate, plane=plane, routes=app.routes)
    app.add_middleware(Observer, plane=plane, routes=app.routes, metrics=app.state.metrics)
    return app


async def health(request: Request) -> Response:
    if await request.app.state.plane.health.is_good():
        return answer(status="ok")
    # Anyone may ask, so the cause is left to the log.
    error = {"code": "unavailable", "message": "The server is unhealthy. Its log says why."}
    return answer(503, status="unavailable", error=error)
