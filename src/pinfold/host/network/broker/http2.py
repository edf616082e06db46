"""This module speaks HTTP/2, as a server to the sandbox and as a client to real servers."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import H2Error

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
    tokens,
    values,
    well_formed,
    without,
)
from pinfold.host.network.broker.multiplexer import Http2Stream, Multiplexer, plain
from pinfold.host.network.broker.wire import Meter, Wire, discard, stop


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
