"""Sends a large answer as plain JSON, where the `mcp` package would send a server-sent event.

The official Python client refuses an event of over 1 MiB, which a picture often is. The package
can answer everything in JSON, but then no ping keeps the connection of a long command open.
"""

import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LARGE = 2**19
_EVENT = re.compile(rb"event: message\r\ndata: ([^\r\n]*)\r\n\r\n")


def large_answers_as_json(app: ASGIApp) -> ASGIApp:
    async def converting(scope: Scope, receive: Receive, send: Send) -> None:
        await app(scope, receive, _Sender(send) if scope.get("method") == "POST" else send)

    return converting


class _Sender:
    """Holds back a stream's headers until its first event or ping shows which kind it should be."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._held: Message | None = None
        self._is_done = False

    async def __call__(self, message: Message) -> None:
        if self._is_done:
            return
        if message["type"] == "http.response.start" and _is_stream(message):
            self._held = message
            return
        if start := self._held:
            self._held, body = None, message.get("body", b"")
            if len(body) > _LARGE and (event := _EVENT.fullmatch(body)):
                self._is_done = True
                headers = [each for each in start["headers"] if each[0] != b"content-type"]
                start = {**start, "headers": [*headers, (b"content-type", b"application/json")]}
                message = {"type": "http.response.body", "body": event[1]}
            await self._send(start)
        await self._send(message)


def _is_stream(start: Message) -> bool:
    return Headers(raw=start["headers"]).get("content-type", "").startswith("text/event-stream")
