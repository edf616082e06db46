"""The proxy carries HTTP from visitors to a port in a sandbox.

Each request is read and checked by itself, and gets a connection of its own inside. Were the first
merely to open a tunnel, a reverse proxy that reuses its connections would send one sandbox the
requests that are meant for others.
"""

import asyncio
import contextlib
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import h11

from pinfold.control.network.previews import Preview
from pinfold.control.plane import ControlPlane
from pinfold.control.services.waking import Visit
from pinfold.control.sessions.live import LiveSession, Tunnel
from pinfold.model.errors import CapacityError, PinfoldError, SandboxStoppedError, UnavailableError
from pinfold.model.records import Sandbox
from pinfold.model.units import KIB
from pinfold.server.previews.admission import Headers, PageError, admit
from pinfold.server.previews.links import Links
from pinfold.server.previews.localhost import Localhost
from pinfold.server.previews.sent_urls import SentUrls
from pinfold.server.routing.streaming import first_of

MAX_REQUESTS = 512
"""The most open requests to a sandbox: half its channels, so visitors cannot lock its owner out."""
MAX_HEAD_BYTES = 64 * KIB
IDLE_S = 75
_CHUNK_BYTES = 256 * KIB
_SHORT_BYTES = 64 * KIB
_RECHECK_PRIVATE_S = 1
_RECHECK_PUBLIC_S = 10
_RETRY = [(b"retry-after", b"5")]

Find = Callable[[str], tuple[Preview, str] | None]
"""Gives the preview that a Host header names, and the origin at which the visitor sees it."""


@dataclass(eq=False)
class _Side:
    """A side is the visitor's or the sandbox's HTTP connection, over any way to read and write."""

    http: h11.Connection
    read: Callable[[], Awaitable[bytes]]
    write: Callable[[bytes], Awaitable[None]]
    address: str | None = None

    async def receive(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.read())
        return event

    async def send(self, event: h11.Event) -> None:
        await self.write(self.http.send(event) or b"")

    async def stay(self) -> None:
        """Raise once the peer leaves. What it sends meanwhile is kept, and past a limit, unread."""
        kept = 0
        while kept < _SHORT_BYTES:
            if not (data := await self.read()):
                raise ConnectionResetError
            self.http.receive_data(data)
            kept += len(data)
        await asyncio.Event().wait()

    async def body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.receive(), h11.Data):
            yield event.data

    async def pass_body_to(
        self, other: "_Side", note: Callable[[bytes], None] | None = None
    ) -> None:
        """Pass on a body. `note` sees each piece first, and a newline at the end."""
        async for piece in self.body():
            if note:
                note(piece)
            await other.send(h11.Data(piece))
        if note:
            note(b"\n")
        await other.send(h11.EndOfMessage())

    async def pass_bytes_to(self, other: "_Side") -> None:
        await other.write(self.http.trailing_data[0])
        while data := await self.read():
            await other.write(data)


class _NotReadyError(PageError):
    """This page says that a sandbox has stopped or its port is closed, which a wait may change."""


class Proxy:
    """The proxy checks each of a visitor's requests, and relays it to its sandbox."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._secure = (plane.settings.previews.url or "").startswith("https:")
        self._ends_tls = plane.settings.previews.certificate is not None
        self._keeps_host = plane.settings.previews.keep_host
        self._sent = SentUrls()
        self._requests: Counter[str] = Counter()
        self._idle: dict[asyncio.StreamWriter, None] = {}
        """The connections that have yet to send a request's head, longest waiting first."""

    def drop_idlest(self) -> bool:
        """Close the connection that has been idle longest, and return whether there was one."""
        if writer := next(iter(self._idle), None):
            del self._idle[writer]
            writer.transport.abort()
        return writer is not None

    async def serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, find: Find
    ) -> None:
        async def write(data: bytes) -> None:
            if writer.is_closing():
                raise ConnectionResetError
            writer.write(data)
            await writer.drain()

        http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        peer = writer.get_extra_info("peername")
        visitor = _Side(http, lambda: reader.read(_CHUNK_BYTES), write, peer and peer[0])
        with contextlib.suppress(OSError, h11.ProtocolError):
            try:
                while request := await self._next_request(visitor, writer):
                    if not await self._exchange(request, visitor, find):
                        return
                    visitor.http.start_next_cycle()
            except PageError as page:
                status, reason = page.status, page.status.phrase
                await visitor.send(
                    h11.Response(status_code=status, reason=reason, headers=page.headers)
                )
                await visitor.send(h11.Data(page.body))

    async def _next_request(
        self, visitor: _Side, writer: asyncio.StreamWriter
    ) -> h11.Request | None:
        self._idle[writer] = None
        try:
            event = await asyncio.wait_for(visitor.receive(), IDLE_S)
        except h11.RemoteProtocolError as error:
            raise PageError(error.error_status_hint, "Bad request", "That is not HTTP/1.") from None
        finally:
            self._idle.pop(writer, None)
        return event if isinstance(event, h11.Request) else None

    async def _exchange(self, request: h11.Request, visitor: _Side, find: Find) -> bool:
        """Serve one request, and return whether the connection can take another."""
        preview, origin, sandbox = self._look_up(request, find)
        try:
            await self._pass_on(request, visitor, preview, origin, sandbox)
        except _NotReadyError:
            sandbox = self._plane.sandboxes.by_id(sandbox.id) or sandbox
            if not self._plane.waker.would_serve(sandbox, preview.port):
                raise
            visit = Visit(preview, visitor.address, partial(self._is_admitted, request))
            await first_of(self._hold(visit, sandbox), visitor.stay())
            # The preview may have been closed or made private meanwhile, so all is checked again.
            await self._pass_on(request, visitor, *self._look_up(request, find))
        return visitor.http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}

    def _look_up(self, request: h11.Request, find: Find) -> tuple[Preview, str, Sandbox]:
        host = dict(request.headers).get(b"host", b"").decode("latin-1").lower()
        found = find(host) if request.target.startswith(b"/") else None
        sandbox = found and self._plane.sandboxes.by_id(found[0].sandbox_id)
        if not found or not sandbox:
            raise PageError(404, "No such preview", "Its sandbox may have been deleted.")
        return *found, sandbox

    async def _hold(self, visit: Visit, sandbox: Sandbox) -> None:
        """Wait for a service. No page quotes an error, which is for the sandbox's owner alone."""
        try:
            await self._plane.waker.hold(visit)
        except CapacityError:
            advice = "They are waiting for a service to start. Reload this page in a moment."
            raise PageError(429, "Too many visits", advice, _RETRY) from None
        except TimeoutError:
            port = visit.preview.port
            advice = f"Reload this page in a moment. It has yet to listen on port {port}."
            raise PageError(503, "The service is still starting", advice, _RETRY) from None
        except UnavailableError as error:
            if error.code == "service_failed":
                advice = f"`pinfold service ls {sandbox.name}` shows its owner why."
                raise PageError(502, "The service has failed", advice, _RETRY) from None
            advice = f"Try again in a minute. `pinfold resume {sandbox.name}` shows its owner why."
            raise PageError(503, "This sandbox could not be woken", advice, _RETRY) from None

    async def _pass_on(
        self, request: h11.Request, visitor: _Side, preview: Preview, origin: str, sandbox: Sandbox
    ) -> None:
        """Admit and relay a request. `_NotReadyError` means that none of it has been passed on."""
        target, headers = self._admit(sandbox, request)
        localhost = (
            None if self._keeps_host else Localhost(origin, preview.port, headers, self._sent)
        )
        if localhost:
            headers = localhost.request_headers()
            localhost.note_sent(target + b"\n")
        elif self._ends_tls:
            # Set the header as a TLS proxy would, so that the site's own links come out as https.
            headers = [each for each in headers if each[0].lower() != b"x-forwarded-proto"]
            headers.append((b"X-Forwarded-Proto", b"https"))
        if (live := self._plane.sessions.serving(sandbox)) is None:
            advice = (
                f"`pinfold resume {sandbox.name}` starts it. Then start its server again, or add "
                "that with `pinfold service add`, after which a visit wakes it."
            )
            raise _NotReadyError(503, "This sandbox has stopped", advice)
        onward = h11.Request(method=request.method, target=target, headers=headers)
        async with self._connected(live, preview.port) as inside:
            try:
                relay = _relay(onward, visitor, inside, localhost)
                await first_of(relay, self._recheck(sandbox, request))
            except (PinfoldError, h11.ProtocolError, zlib.error):
                trouble = f"What listens on port {preview.port} hung up, or does not speak HTTP."
                raise PageError(502, "No answer", trouble) from None

    async def _recheck(self, sandbox: Sandbox, request: h11.Request) -> None:
        """Raise once the visitor would be refused, so that a stream ends with its token."""
        while True:
            is_private = sandbox.config.private_previews
            await asyncio.sleep(_RECHECK_PRIVATE_S if is_private else _RECHECK_PUBLIC_S)
            # Reread the sandbox only if it was public, or the token has stopped working.
            with contextlib.suppress(PageError):
                if is_private:
                    self._admit(sandbox, request)
                    continue
            sandbox = self._plane.sandboxes.by_id(sandbox.id) or sandbox
            self._admit(sandbox, request)

    def _is_admitted(self, request: h11.Request, sandbox: Sandbox) -> bool:
        try:
            self._admit(sandbox, request)
        except PageError:
            return False
        return True

    def _admit(self, sandbox: Sandbox, request: h11.Request) -> tuple[bytes, Headers]:
        raw = request.headers.raw_items()
        return admit(self._plane, sandbox, request.target, raw, secure=self._secure)

    @contextlib.asynccontextmanager
    async def _connected(self, live: LiveSession, port: int) -> AsyncIterator[_Side]:
        session_id = live.record.id
        if self._requests[session_id] >= MAX_REQUESTS:
            raise PageError(429, "Too many requests", f"{MAX_REQUESTS} are open to this sandbox.")
        self._requests[session_id] += 1
        try:
            with live.keep_alive.in_use(), contextlib.closing(await _dial(live, port)) as tunnel:
                yield _Side(h11.Connection(h11.CLIENT, MAX_HEAD_BYTES), tunnel.read, tunnel.write)
        finally:
            self._requests -= Counter([session_id])


async def _dial(live: LiveSession, port: int) -> Tunnel:
    try:
        return await live.dial(port)
    except PinfoldError as error:
        if isinstance(error, SandboxStoppedError):
            raise _NotReadyError(503, "The sandbox cannot answer", error.message) from None
        if error.code != "port_closed":
            raise PageError(503, "The sandbox cannot answer", error.message) from None
        advice = "Start a server on that port in the sandbox, then reload this page."
        raise _NotReadyError(502, f"Nothing is listening on port {port}", advice) from None


async def _relay(
    request: h11.Request, visitor: _Side, inside: _Side, localhost: Localhost | None
) -> None:
    await inside.send(request)
    response = _response(request, inside, visitor, localhost)
    # The answer may begin before the request has ended, and the visitor may leave at any time.
    if await first_of(_request_body(visitor, inside, localhost), response):
        await first_of(visitor.pass_bytes_to(inside), inside.pass_bytes_to(visitor))


async def _request_body(visitor: _Side, inside: _Side, localhost: Localhost | None) -> bool:
    """Pass on the request's body, and then return only if the visitor leaves."""
    # A server may answer and hang up without reading the body.
    with contextlib.suppress(PinfoldError):
        await visitor.pass_body_to(inside, localhost.note_sent if localhost else None)
        if not (early := await visitor.read()):
            return False
        visitor.http.receive_data(early)
    return await asyncio.Event().wait()


async def _response(
    request: h11.Request, inside: _Side, visitor: _Side, localhost: Localhost | None
) -> bool:
    """Pass on the response, and return whether the two have switched to another protocol."""
    while isinstance(event := await inside.receive(), h11.InformationalResponse | h11.Response):
        status, fields = event.status_code, event.headers.raw_items()
        if localhost:
            fields = localhost.response_headers(fields)
            has_body = request.method != b"HEAD" and status not in (204, 304)
            if isinstance(event, h11.Response) and has_body and (links := localhost.links(fields)):
                await _response_with_links(event, fields, links, inside, visitor)
                return False
        await visitor.send(type(event)(status_code=status, reason=event.reason, headers=fields))
        if status == 101:
            return True
        if isinstance(event, h11.Response):
            await inside.pass_body_to(visitor)
            return False
    raise h11.RemoteProtocolError("no response")


async def _response_with_links(
    head: h11.Response, fields: Headers, links: Links, inside: _Side, visitor: _Side
) -> None:
    """Pass on a response whose length may change, uncompressed. A short one says its length."""
    framing = dict(head.headers)
    is_gzip = framing.get(b"content-encoding", b"").lower() == b"gzip"

    async def pieces() -> AsyncIterator[bytes]:
        async for piece in _gunzipped(inside.body()) if is_gzip else inside.body():
            yield links.feed(piece)
        yield links.finish()

    length = None if is_gzip or b"transfer-encoding" in framing else framing.get(b"content-length")
    outdated = (b"content-length", b"content-encoding")
    fields = [each for each in fields if each[0].lower() not in outdated]
    whole = None
    if length and int(length) <= _SHORT_BYTES:
        whole = b"".join([piece async for piece in pieces()])
        fields.append((b"Content-Length", b"%d" % len(whole)))
    await visitor.send(
        h11.Response(status_code=head.status_code, reason=head.reason, headers=fields)
    )
    if whole is not None:
        await visitor.send(h11.Data(whole))
    else:
        async for piece in pieces():
            if piece:  # An empty chunk would end the body.
                await visitor.send(h11.Data(piece))
    await visitor.send(h11.EndOfMessage())


async def _gunzipped(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Unpack a body in bounded steps with a pause after each, since it may grow a thousandfold."""
    gzip = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    async for piece in pieces:
        # As in browsers, whatever follows the end of the first member is ignored.
        while not gzip.eof and (unpacked := gzip.decompress(piece, _CHUNK_BYTES)):
            yield unpacked
            piece = gzip.unconsumed_tail
            await asyncio.sleep(0)
