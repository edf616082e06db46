"""What surrounds every request, admitted or not: its id, its audit entry and its metrics."""

import os
import re
import time
from collections.abc import Sequence

from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.control.monitoring.tracing import Trace, tracing
from pinfold.control.plane import ControlPlane
from pinfold.server.middleware.access import WEBSOCKET, RouteTable
from pinfold.server.middleware.audit import CUT_SHORT, Auditor
from pinfold.server.middleware.metrics import Metrics

_HEADER = b"x-request-id"
_SANE_ID = re.compile(rb"[A-Za-z0-9][A-Za-z0-9_.:=-]{0,63}")
"""Too short to be a token."""
_FIRST_MESSAGES = {
    "http.response.start": None,
    "websocket.http.response.start": None,
    "websocket.accept": 101,
    "websocket.close": 403,
}
"""Those that can begin an answer, each with its status unless it carries one."""


class Observer:
    def __init__(
        self, app: ASGIApp, plane: ControlPlane, routes: Sequence[BaseRoute], metrics: Metrics
    ) -> None:
        self._app = app
        self._plane = plane
        self._routes = RouteTable(routes)
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, request_id = time.perf_counter(), _request_id(scope)
        route, parameters = self._routes.find(scope.get("method", WEBSOCKET), scope["path"])
        trace = Trace(request_id.decode(), route)
        auditor = scope["auditor"] = Auditor(self._plane, scope, trace, parameters)
        answered = False

        def note(status: int) -> None:
            # As the answer begins, since a stream may last for days.
            nonlocal answered
            answered = True
            auditor.answer(status)
            self._metrics.count_request(route, status, time.perf_counter() - began)

        async def send_with_id(message: Message) -> None:
            if not answered and message["type"] in _FIRST_MESSAGES:
                note(_FIRST_MESSAGES[message["type"]] or message["status"])
                message["headers"] = [*message.get("headers", ()), (_HEADER, request_id)]
            await send(message)

        with tracing(trace):
            try:
                await self._app(scope, receive, send_with_id)
            finally:
                if not answered:
                    note(CUT_SHORT)
                del scope["auditor"]  # It refers to the scope, and a cycle would wait for the GC.


def _request_id(scope: Scope) -> bytes:
    given: bytes = next((value for name, value in scope["headers"] if name == _HEADER), b"")
    return given if _SANE_ID.fullmatch(given) else b"req_" + os.urandom(8).hex().encode()
