"""This module adds what uvicorn's HTTP connection lacks: limits on a head, and fewer packets."""

import asyncio
from typing import cast

from pinfold.model.units import KIB
from pinfold.server.routing.bulk import BulkConnection, Parts

MAX_HEAD_BYTES = 64 * KIB
HEAD_TIMEOUT_S = 30
_MOST_GATHERED_BYTES = 16 * KIB
_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"content-type: application/json\r\nconnection: close\r\n\r\n"
    b'{"error":{"code":"payload_too_large","message":"headers: over 64K in all."}}'
)


class LimitedConnection(BulkConnection):
    """Limits the size of a request's head and the time to send it, since that needs no token."""

    _unparsed = 0
    """The bytes received since the last head or piece of body, so that trailers are limited too."""
    _is_in_head = False
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, transport))
        self._output = _GatheredOutput(self.transport, self.loop)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.transport.write(_TOO_LARGE)
            self.transport.close()
        # Any byte stops uvicorn's timer for an idle connection, even one that begins no request.
        is_idle = not self.cycle or self.cycle.response_complete
        is_upgraded = self not in self.connections
        if (self._is_in_head or is_idle) and not is_upgraded:
            self._expect_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_head = True

    def on_headers_complete(self) -> None:
        self._unparsed, self._is_in_head = 0, False
        self._stop_waiting()
        super().on_headers_complete()
        if self.cycle:
            self.cycle.transport = cast(asyncio.Transport, self._output)

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        self._stop_waiting()
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._output.flush()
        super().on_response_complete()

    def write_chunk(self, parts: Parts) -> None:
        self._output.flush()
        super().write_chunk(parts)

    def _expect_head(self) -> None:
        if not self._deadline:
            self._deadline = self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None


class _GatheredOutput:
    """Stands in for an answer's transport, and sends the small writes of one loop turn as one.

    uvicorn writes a head and each piece of a body apart, and every packet wakes the client.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._gathered = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if len(self._gathered) + len(data) > _MOST_GATHERED_BYTES:
            self.flush()
            self._transport.write(data)
            return
        if not self._gathered:
            self._loop.call_soon(self.flush)
        self._gathered += data

    def flush(self) -> None:
        gathered, self._gathered = self._gathered, b""
        if gathered and not self._transport.is_closing():
            self._transport.write(gathered)

    def close(self) -> None:
        self.flush()
        self._transport.close()
