"""The observer gives every request an id, an audit entry and its metrics, admitted or not."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.control.events.tracing import Trace, tracing
from pinfold.control.plane import ControlPlane
from pinfold.server.middleware.audit import CUT_SHORT, Auditor
from pinfold.server.routing.routes import WEBSOCKET, RouteTable

_HEADER = b"x-request-id"
_SANE_ID = re.compile(rb"[A-Za-z0-9][A-Za-z0-9_.:=-]{0,63}")
"""The pattern that a caller's own request id must match to be kept. It is too short for a token."""
_FIRST_MESSAGES = {
    "http.response.start": None,
    "websocket.http.response.start": None,
    "websocket.accept": 101,
    "websocket.close": 403,
}
"""The messages that can begin an answer, each with its status, or None if it carries its own."""


@dataclass(eq=False)
class Observer:
    """The observer is the outermost middleware, so that it also sees what the gate refuses."""

    _app: ASGIApp
    _plane: ControlPlane
    _routes: RouteTable
    _count_request: Callable[[str, int, float], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, request_id = time.perf_counter(), _request_id(scope)
        method = scope.get("method", WEBSOCKET)
        route = scope["matched_route"] = self._routes.find(method, scope["path"])
        trace = Trace(request_id.decode(), route.name)
        auditor = scope["auditor"] = Auditor(self._plane, scope, trace, route)
        answered = False

        def note(status: int) -> None:
            # This runs as the answer begins, since a stream may last for days.
            nonlocal answered
            answered = True
            auditor.answer(status)
            self._count_request(route.name, status, time.perf_counter() - began)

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
