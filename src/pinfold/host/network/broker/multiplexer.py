"""Both ends of HTTP/2 handle their frames, streams and flow control with this multiplexer."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings
from hpack import Encoder

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.messages import (
    Body,
    BrokerError,
    Headers,
    end_to_end,
    headers_memory,
    well_formed,
)
from pinfold.host.network.broker.wire import Wire, cut_front

_PREFACE_SIZE = 24
_FRAME_HEADER_SIZE = 9
_HEADERS, _GOAWAY, _CONTINUATION = 0x1, 0x7, 0x9
_DEFAULT_WINDOW = 65535
_UNSENT_LIMIT = 2 * 1024 * 1024


class Http2Stream:
    """Holds what the peer sends on one stream. The window bounds how much can wait here."""

    def __init__(self, number: int, on_read: Callable[[int, int], None]) -> None:
        self.id = number
        self.head: Headers | None = None
        self.trailers: Headers = []
        self.unread = bytearray()
        self.size = 0
        self.kept = limits.STREAM_MEMORY
        """The memory charged for the stream and its headers, which HPACK can expand greatly."""
        self.sending = 0
        """The size of the piece that waits for the peer's window."""
        self.declared_size: int | None = None
        self.ended = False
        self.failure: BrokerError | None = None
        self.changed = asyncio.Event()
        self._on_read = on_read

    async def read(self) -> bytes:
        while not self.unread and not self.ended:
            await self.wait()
        data = bytes(self.unread)
        self.unread.clear()
        self._on_read(len(data), self.id)
        return data

    async def wait(self) -> None:
        if self.failure:
            raise self.failure
        self.changed.clear()
        await self.changed.wait()

    def fail(self, failure: BrokerError) -> None:
        self.failure = self.failure or failure
        self.changed.set()


class _PlainEncoder(Encoder):
    """Encodes headers as HPACK, but never with Huffman coding."""

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        # hpack's Huffman coder takes quadratic time, on values that the sandbox chooses.
        return super().encode(headers, huffman=False)


class Multiplexer:
    """Handles an HTTP/2 connection's frames, streams and flow control, on either side."""

    def __init__(self, wire: Wire, *, client_side: bool) -> None:
        self.wire = wire
        self.streams: dict[int, Http2Stream] = {}
        self.http = H2Connection(
            # What we send was checked already; a refusal midway would corrupt HPACK's table.
            H2Configuration(client_side=client_side, validate_outbound_headers=False)
        )
        self.http.encoder = _PlainEncoder()
        self.http.max_inbound_frame_size = limits.FRAME_SIZE
        self.http.local_settings = Settings(
            client=client_side,
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.MAX_CONCURRENT_STREAMS: limits.STREAMS,
                SettingCodes.INITIAL_WINDOW_SIZE: limits.STREAM_WINDOW,
                SettingCodes.MAX_FRAME_SIZE: limits.FRAME_SIZE,
                SettingCodes.MAX_HEADER_LIST_SIZE: limits.HEAD_SIZE,
            },
        )
        self.http.initiate_connection()
        self.http.increment_flow_control_window(limits.CONNECTION_WINDOW - _DEFAULT_WINDOW)
        self.flush()
        self._input = bytearray()
        self._header_block_size = 0
        self._window_opened = asyncio.Event()
        wire.also_count(self._parsed)

    def handle(self, event: events.Event) -> None:
        """React to an event after the streams have seen it. Subclasses override this."""

    def going_away(self, last_stream: int) -> None:
        """React to a GOAWAY: the peer will finish streams up to this one, and take no more."""

    async def receive(self) -> None:
        """Read frames until the connection ends. Raise H2Error or OSError if it ends badly."""
        try:
            if not self.http.config.client_side and await self._fill(_PREFACE_SIZE):
                self.http.receive_data(cut_front(self._input, _PREFACE_SIZE))
            # Frames are handled singly, so that a flood of small ones cannot hold the loop.
            while frame := await self._next_frame():
                if frame[3] == _GOAWAY:  # h2 would drop the streams that may still finish.
                    self.going_away(int.from_bytes(frame[9:13]) & 0x7FFFFFFF)
                    continue
                for event in self.http.receive_data(frame):
                    self._deliver(event)
                    self.handle(event)
                    self._count_headers(event)
                self.flush()
                if self.wire.unsent > _UNSENT_LIMIT:  # The peer is not reading our replies.
                    await self.wire.drain()
        finally:
            self.flush()

    def flush(self) -> None:
        self.wire.write(self.http.data_to_send())

    def open(self, number: int) -> Http2Stream:
        stream = self.streams[number] = Http2Stream(number, self._acknowledge)
        return stream

    def release(self, stream: Http2Stream, code: ErrorCodes) -> None:
        """Forget a stream, and reset it unless both sides have ended it."""
        del self.streams[stream.id]
        with suppress(H2Error):
            self.http.reset_stream(stream.id, code)
        self._acknowledge(len(stream.unread), stream.id)
        stream.unread.clear()
        self.flush()

    def send_head(self, stream: Http2Stream, headers: Headers, *, end: bool) -> None:
        self.http.send_headers(stream.id, headers, end_stream=end)
        self.flush()

    async def send_body(self, stream: Http2Stream, body: Body) -> None:
        while data := await body.read():
            sent, stream.sending = 0, len(data)
            while sent < len(data):
                await self.wire.time_slice.yield_if_spent()
                await self.wire.drain()
                window = self.http.local_flow_control_window(stream.id)
                if window <= 0:
                    self._window_opened.clear()
                    await self._window_opened.wait()
                    continue
                size = self.http.max_outbound_frame_size
                end = min(len(data), sent + min(window, 16 * size))
                for start in range(sent, end, size):
                    self.http.send_data(stream.id, data[start : min(start + size, end)])
                sent = end
                self.flush()
        if trailers := end_to_end(body.trailers):
            self.http.send_headers(stream.id, trailers, end_stream=True)
        else:
            self.http.end_stream(stream.id)
        self.flush()

    def _parsed(self) -> int:
        streams = self.streams.values()
        return len(self._input) + sum(s.kept + s.sending + len(s.unread) for s in streams)

    def _count_headers(self, event: events.Event) -> None:
        if stream := self.streams.get(getattr(event, "stream_id", 0)):
            stream.kept += headers_memory(getattr(event, "headers", ()))

    def _acknowledge(self, size: int, number: int) -> None:
        if size:
            with suppress(H2Error):
                self.http.acknowledge_received_data(size, number)
            self.flush()

    def _deliver(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self._window_opened.set()
        elif isinstance(event, events.DataReceived):
            kept = event.data if stream and not stream.failure else b""
            self._acknowledge(event.flow_controlled_length - len(kept), event.stream_id)
            if stream:
                stream.unread += kept
                stream.size += len(kept)
        elif stream and isinstance(event, events.TrailersReceived):
            stream.trailers = plain(event.headers)
        elif stream and isinstance(event, events.StreamEnded):
            # h2 compares the lengths only when a DATA frame ends the stream.
            sound = stream.declared_size in (None, stream.size) and well_formed(stream.trailers)
            if not sound:
                status = 502 if self.http.config.client_side else 400
                stream.fail(BrokerError(status, "the body's length or its trailers are wrong"))
            stream.ended = not stream.failure
        if stream:
            stream.changed.set()

    async def _next_frame(self) -> bytes:
        await self.wire.time_slice.yield_if_spent()
        if not await self._fill(_FRAME_HEADER_SIZE):
            return b""
        size, kind = int.from_bytes(self._input[:3]), self._input[3]
        if kind in (_HEADERS, _CONTINUATION):
            self._header_block_size = size + (self._header_block_size if kind != _HEADERS else 0)
        if size > limits.FRAME_SIZE or self._header_block_size > limits.HEAD_SIZE:
            self.hang_up(ErrorCodes.ENHANCE_YOUR_CALM, "a frame or its headers are too large")
        size += _FRAME_HEADER_SIZE
        return cut_front(self._input, size) if await self._fill(size) else b""

    def hang_up(self, code: ErrorCodes, reason: str) -> None:
        self.http.close_connection(code, reason.encode())
        raise ConnectionAbortedError(reason)

    async def _fill(self, size: int) -> bool:
        while len(self._input) < size:
            if not (data := await self.wire.read()):
                return False
            self._input += data
        return True


def plain(headers: Any) -> Headers:
    return [(name, value) for name, value in headers]
