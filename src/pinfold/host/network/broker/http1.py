"""This module speaks HTTP/1.1, as a server to the sandbox and as a client to real servers."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

import h11

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.messages import (
    Body,
    BrokerError,
    Handler,
    Headers,
    Request,
    Response,
    UnansweredError,
    WebSocketTunnel,
    bodiless,
    end_to_end,
    explain,
    headers_memory,
    tokens,
    values,
    well_formed,
)
from pinfold.host.network.broker.wire import Meter, Wire, discard, stop

_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_FEED_SIZE = limits.HEAD_SIZE // 4


class _Peer:
    """Speaks HTTP/1.1 on one connection. As a `Body`, it reads the message being received."""

    def __init__(self, wire: Wire, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.wire = wire
        self.http = h11.Connection(role, max_incomplete_event_size=limits.HEAD_SIZE)
        self.trailers: Headers = []
        self._unfed = b""
        self._largest_head = 0
        wire.also_count(lambda: len(self._unfed) + self._largest_head)

    async def next_event(self) -> object:
        await self.wire.time_slice.yield_if_spent()
        try:
            while (event := self.http.next_event()) is h11.NEED_DATA:
                data = self._unfed or await self.wire.read()
                # h11 measures only incomplete heads, so a large one must not arrive whole.
                size = len(data) if self.http.their_state is h11.SEND_BODY else _FEED_SIZE
                self._unfed = data[size:]
                self.http.receive_data(data[:size])
        except (h11.RemoteProtocolError, OSError) as error:
            raise self._failure(getattr(error, "error_status_hint", 400)) from None
        if isinstance(event, h11.Request | h11.Response | h11.EndOfMessage):
            size = sum(len(name) + len(value) for name, value in event.headers)
            if size + len(getattr(event, "target", b"")) > limits.HEAD_SIZE:
                raise self._failure(431)
            self._largest_head = max(self._largest_head, headers_memory(event.headers))
        return event

    async def read(self) -> bytes:
        while self.http.their_state is h11.SEND_BODY:
            event = await self.next_event()
            if isinstance(event, h11.EndOfMessage):
                self.trailers = event.headers.raw_items()
                if len(self.trailers) > limits.HEADER_COUNT or not well_formed(self.trailers):
                    raise self._failure(400)
            elif isinstance(event, h11.Data) and event.data:
                return bytes(event.data)
        if self.http.their_state is h11.ERROR:
            raise self._failure(400)
        return b""

    def write(self, event: h11.Event) -> None:
        self.wire.write(self.http.send(event) or b"")

    async def send_body(self, body: Body | None, *, chunked: bool) -> None:
        while body and (data := await body.read()):
            self.write(h11.Data(data))
            await self.wire.drain()
        trailers = end_to_end(body.trailers) if body and chunked else []
        self.write(h11.EndOfMessage(headers=trailers))

    def next_cycle(self) -> bool:
        if self.http.our_state is not h11.DONE or self.http.their_state is not h11.DONE:
            return False
        self.http.start_next_cycle()
        self.trailers = []
        return True

    def take_unparsed(self) -> bytes:
        data, self._unfed = self.http.trailing_data[0] + self._unfed, b""
        return data

    def switch_protocol(self) -> Callable[[], Awaitable[bytes]]:
        early = [self.take_unparsed()]

        async def read() -> bytes:
            return (early and early.pop()) or await self.wire.read()

        return read

    def _failure(self, status: int) -> BrokerError:
        """Explain a protocol error without h11's own message, which quotes the offending line."""
        if self.http.our_role is h11.CLIENT:
            return BrokerError(502, "the server's response is malformed, too large or cut short")
        if status == 431:
            return BrokerError(431, f"the request's headers exceed {limits.HEAD_SIZE} bytes")
        return BrokerError(status, "the request is not valid HTTP/1.1, or is cut short")


class Http1Server(_Peer):
    """Serves one HTTP/1.1 connection from the sandbox."""

    def __init__(self, wire: Wire, handle: Handler, meter: Meter) -> None:
        super().__init__(wire, h11.SERVER)
        self._handle = handle
        self._meter = meter
        self._method = b""

    async def run(self) -> None:
        try:
            while request := await self._next_request():
                async with self._handle(request) as response:
                    await self._respond(response)
                if self.http.their_state is h11.SEND_BODY:
                    await discard(self.read)
                if not self.next_cycle():
                    return
        except BrokerError as error:
            self._meter.note(str(error))
            if self.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
                await self._respond(explain(error), close=True)
                if self.http.their_state in (h11.SEND_BODY, h11.ERROR):
                    self.wire.end_writing()
                    await discard(self.wire.read)

    async def read(self) -> bytes:
        if self.http.they_are_waiting_for_100_continue:
            self.write(h11.InformationalResponse(status_code=100, headers=[], reason=b"Continue"))
        return await super().read()

    async def _next_request(self) -> Request | None:
        self._method = b""
        try:
            async with asyncio.timeout(limits.HEAD_TIME):
                event = await self.next_event()
        except TimeoutError:
            return None
        if not isinstance(event, h11.Request):
            return None
        self._method = event.method
        headers = event.headers.raw_items()
        lengths = values(headers, b"content-length")
        chunked = bool(values(headers, b"transfer-encoding"))
        if chunked and (lengths or event.http_version != b"1.1"):
            raise BrokerError(400, "the length of the request's body is ambiguous")
        if chunked or any(int(length) for length in lengths):
            return Request(event.method, event.target, headers, self)
        await self.next_event()
        # No other upgrade is passed on: after `h2c`, requests would go by unexamined.
        websocket = event.method == b"GET" and tokens(headers, b"upgrade") == [b"websocket"]
        return Request(event.method, event.target, headers, None, websocket)

    async def _respond(self, response: Response, *, close: bool = False) -> None:
        status, headers = response.status, response.headers
        reason = response.reason or _PHRASES.get(status, b"")
        if response.tunnel:
            headers = headers + _UPGRADE
            self.write(h11.InformationalResponse(status_code=101, headers=headers, reason=reason))
            await self._relay(response.tunnel)
            return
        if close or self.http.they_are_waiting_for_100_continue:
            headers = [*headers, (b"Connection", b"close")]
        body = None if bodiless(self._method, status) else response.body
        chunked = self.http.their_http_version == b"1.1" and not values(headers, b"content-length")
        try:
            self.write(h11.Response(status_code=status, headers=headers, reason=reason))
            await self.send_body(body, chunked=chunked)
        except h11.LocalProtocolError:
            raise BrokerError(502, "the server's response contradicts its own headers") from None
        await self.wire.drain()

    async def _relay(self, tunnel: WebSocketTunnel) -> None:
        async def upload() -> None:
            read = self.switch_protocol()
            with suppress(OSError):
                while data := await read():
                    await tunnel.wire.send(data)
            await tunnel.wire.close()

        uploading = asyncio.create_task(upload())
        try:
            while data := await tunnel.read():
                await self.wire.send(data)
        finally:
            await stop(uploading)


class Http1Client(_Peer):
    """Sends requests to a server over one HTTP/1.1 connection, one at a time."""

    def __init__(self, wire: Wire) -> None:
        super().__init__(wire, h11.CLIENT)
        self._reusable = False
        self._client_failure: BrokerError | None = None

    @property
    def usable(self) -> bool:
        return self._reusable and self.wire.quiet

    @asynccontextmanager
    async def exchange(self, request: Request) -> AsyncIterator[Response]:
        self._reusable = False
        headers = request.headers + _UPGRADE if request.websocket else request.headers
        chunked = request.body is not None and not values(headers, b"content-length")
        if chunked:
            headers = [*headers, (b"Transfer-Encoding", b"chunked")]
        self.write(h11.Request(method=request.method, target=request.target, headers=headers))
        uploads = []
        if request.body:
            uploads.append(asyncio.create_task(self._upload(request.body, chunked=chunked)))
        else:
            self.write(h11.EndOfMessage())
        try:
            response = await self._response(request)
            yield response
        finally:
            await stop(*uploads)
        # A server that ignores a body reads it as the start of the next request, and that request's
        # secret could then land in a field of the client's choosing.
        consumed = request.method in (b"POST", b"PUT", b"PATCH") and response.status < 300
        if consumed or not request.body:
            self._reusable = self.next_cycle() and not self.take_unparsed()

    async def _upload(self, body: Body, *, chunked: bool) -> None:
        try:
            await self.send_body(body, chunked=chunked)
        except OSError:
            pass  # The server may have answered before it hung up.
        except (BrokerError, h11.LocalProtocolError):
            self._client_failure = BrokerError(400, "the request's body is malformed or cut short")
            self.wire.abort()

    async def _response(self, request: Request) -> Response:
        try:
            self._unfed = await self.wire.read()
        except OSError:
            self._unfed = b""
        if not self._unfed:
            raise self._client_failure or UnansweredError()
        while isinstance(event := await self.next_event(), h11.InformationalResponse):
            if event.status_code == 101:
                break
        if not isinstance(event, h11.Response | h11.InformationalResponse):
            raise self._failure(502)
        raw = event.headers.raw_items()
        ambiguous = values(raw, b"transfer-encoding") and values(raw, b"content-length")
        if ambiguous or not well_formed(raw):
            raise self._failure(502)
        response = Response(event.status_code, end_to_end(raw), self, event.reason)
        if event.status_code == 101:
            if tokens(raw, b"upgrade") != [b"websocket"]:
                raise BrokerError(502, "the server switched to a protocol other than WebSocket")
            response.body = None
            response.tunnel = WebSocketTunnel(self.switch_protocol(), self.wire)
        elif bodiless(request.method, event.status_code):
            response.body = None
            await self.read()
        return response

    def _failure(self, status: int) -> BrokerError:
        return self._client_failure or super()._failure(status)
