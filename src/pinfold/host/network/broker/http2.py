"""This module speaks HTTP/2, as a server to the sandbox and as a client to real servers."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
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
    Handler,
    Headers,
    Request,
    Response,
    UnansweredError,
    bodiless,
    end_to_end,
    explain,
    headers_memory,
    tokens,
    values,
    well_formed,
    without,
)
from pinfold.host.network.broker.wire import Meter, Wire, cut_front, discard, stop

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


class Http2Server(Multiplexer):
    """Serves one HTTP/2 connection from the sandbox."""

    def __init__(self, wire: Wire, handle: Handler, meter: Meter) -> None:
        super().__init__(wire, client_side=False)
        self._handle = handle
        self._meter = meter
        self._group = asyncio.TaskGroup()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._resets_left = float(limits.RESET_BURST)
        self._last_reset = time.monotonic()

    async def run(self) -> None:
        async with self._group:
            try:
                await self.receive()
            except H2Error as error:  # Log only its type: the text may quote a header.
                self._meter.note(f"the client broke HTTP/2 ({type(error).__name__})")
            except ConnectionAbortedError as error:
                self._meter.note(str(error))
            except OSError:
                pass
            for task in self._tasks.values():
                task.cancel()

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived):
            self._begin(event)
        elif isinstance(event, events.StreamReset) and event.stream_id in self._tasks:
            self._tasks[event.stream_id].cancel()
            self._count_reset()

    def _begin(self, event: events.RequestReceived) -> None:
        stream = self.open(event.stream_id)
        head = plain(event.headers)
        body = None if event.stream_ended else stream

        def forget(_task: object) -> None:
            del self._tasks[stream.id]
            self.release(stream, ErrorCodes.INTERNAL_ERROR)

        stream.declared_size = _declared_size(head)
        task = self._tasks[stream.id] = self._group.create_task(self._serve(stream, head, body))
        task.add_done_callback(forget)

    def _count_reset(self) -> None:
        """Hang up on a flood of resets, which the limit on open streams does not bound."""
        now = time.monotonic()
        earned = (now - self._last_reset) * limits.RESETS_PER_SECOND
        self._resets_left = min(limits.RESET_BURST, self._resets_left + earned) - 1
        self._last_reset = now
        if self._resets_left < 0:
            self.hang_up(ErrorCodes.ENHANCE_YOUR_CALM, "the client reset too many streams")

    async def _serve(self, stream: Http2Stream, head: Headers, body: Body | None) -> None:
        method = b"".join(values(head, b":method"))
        answered = False
        with suppress(H2Error, OSError):
            try:
                request = _request(method, head, body)
                if stream.failure:
                    raise stream.failure
                if body and tokens(head, b"expect") == [b"100-continue"]:
                    self.send_head(stream, [(b":status", b"100")], end=False)
                async with self._handle(request) as response:
                    answered = True
                    await self._respond(stream, method, response)
            except BrokerError as error:
                self._meter.note(str(error))
                if answered:
                    return
                await self._respond(stream, method, explain(error))
            with suppress(BrokerError):
                await discard(stream.read)
            self.http.reset_stream(stream.id, ErrorCodes.NO_ERROR)

    async def _respond(self, stream: Http2Stream, method: bytes, response: Response) -> None:
        body = None if bodiless(method, response.status) else response.body
        head = [(b":status", b"%d" % response.status), *response.headers]
        await self.wire.drain()
        self.send_head(stream, head, end=body is None)
        if body:
            await self.send_body(stream, body)


class Http2Client(Multiplexer):
    """Sends requests to a server over one HTTP/2 connection, many at a time."""

    def __init__(self, wire: Wire) -> None:
        super().__init__(wire, client_side=True)
        self._retiring = False
        self._greeted = asyncio.Event()
        self._receiving = asyncio.create_task(self._run())

    @property
    def usable(self) -> bool:
        allowed = self.http.remote_settings.max_concurrent_streams
        return not self._retiring and len(self.streams) < allowed

    @property
    def spent(self) -> bool:
        return not self.usable and not self.streams

    async def greeted(self) -> None:
        """Wait for the server's SETTINGS frame, the connection's end or the handshake timeout."""
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.HANDSHAKE_TIME):
                await self._greeted.wait()

    @asynccontextmanager
    async def exchange(self, request: Request) -> AsyncIterator[Response]:
        if not self.usable:
            raise UnansweredError
        stream = self.open(self.http.get_next_available_stream_id())
        head = [
            (b":method", request.method),
            (b":scheme", b"https"),
            (b":authority", values(request.headers, b"host")[0]),
            (b":path", request.target),
            *without(request.headers, (b"host",)),
        ]
        uploads = []
        try:
            self.send_head(stream, head, end=request.body is None)
            if request.body:
                uploads.append(asyncio.create_task(self._upload(stream, request.body)))
            while stream.head is None:
                await stream.wait()
            yield _response(stream, stream.head, request.method)
        finally:
            self.release(stream, ErrorCodes.CANCEL)
            if self.spent:
                self.wire.abort()
            await stop(*uploads)

    def handle(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.RemoteSettingsChanged):
            self._greeted.set()
        elif stream and isinstance(event, events.ResponseReceived):
            stream.head = plain(event.headers)
        elif stream and isinstance(event, events.StreamReset):
            refused = event.error_code == ErrorCodes.REFUSED_STREAM
            stream.fail(
                UnansweredError() if refused else BrokerError(502, "the server reset the stream")
            )

    def going_away(self, last_stream: int) -> None:
        self._retiring = True
        for stream in self.streams.values():
            if stream.id > last_stream:
                stream.fail(UnansweredError())

    async def _run(self) -> None:
        try:
            with suppress(H2Error, OSError):
                await self.receive()
        finally:
            self._retiring = True
            self._greeted.set()
            self.wire.abort()
            for stream in self.streams.values():
                cut = BrokerError(502, "the server's response is malformed or cut short")
                stream.fail(cut if stream.head else UnansweredError())

    async def _upload(self, stream: Http2Stream, body: Body) -> None:
        try:
            await self.send_body(stream, body)
        except (H2Error, OSError):
            pass  # The server may have answered before it ended the stream.
        except BrokerError as error:
            stream.fail(error)


def _declared_size(head: Headers) -> int | None:
    lengths = values(head, b"content-length")
    return int(lengths[0]) if lengths and _one_length(lengths) else None


def _one_length(lengths: list[bytes]) -> bool:
    return len(lengths) == 1 and lengths[0].isdigit() and len(lengths[0]) < 20


def _regular(head: Headers) -> Headers | None:
    """Return the headers less pseudo-headers, or None if HTTP/1 could not carry them."""
    headers = [header for header in head if not header[0].startswith(b":")]
    lengths = values(headers, b"content-length")
    return headers if well_formed(headers) and (not lengths or _one_length(lengths)) else None


def _request(method: bytes, head: Headers, body: Body | None) -> Request:
    headers = _regular(head)
    if headers is None or values(head, b":scheme") not in ([b"https"], []):
        raise BrokerError(400, "the request's scheme or one of its headers is not valid")
    for authority in values(head, b":authority"):
        if values(headers, b"host") != [authority]:
            headers.append((b"host", authority))
    return Request(method, b"".join(values(head, b":path")), headers, body)


def _response(stream: Http2Stream, head: Headers, method: bytes) -> Response:
    headers, status = _regular(head), values(head, b":status")[0]
    if headers is None or not (len(status) == 3 and status.isdigit() and status >= b"200"):
        raise BrokerError(502, "the server's response is malformed")
    # gRPC tells an answer with only trailers by its being a single frame.
    empty = stream.ended and not stream.size and not stream.trailers
    body = None if empty or bodiless(method, int(status)) else stream
    return Response(int(status), end_to_end(headers), body)
