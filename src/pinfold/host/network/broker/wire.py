"""One connection's bytes, with or without TLS, and with back-pressure both ways."""

import asyncio
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, Self, cast

from pinfold.host.network.broker import limits

_READ_AHEAD = 256 * 1024


class Meter(Protocol):
    """The connection log's view of one client connection. Counts leave out TLS's own bytes."""

    def sent(self, count: int) -> None:
        """The sandbox sent this many bytes."""

    def received(self, count: int) -> None:
        """The sandbox was given this many bytes."""

    def note(self, text: str) -> None:
        """Something worth logging happened. The text holds no secret and no query string."""


class Pace:
    """Keeps work that never has to wait from starving the rest of the event loop."""

    def __init__(self) -> None:
        self._turn_ends = 0.0

    async def breathe(self) -> None:
        if time.monotonic() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = time.monotonic() + limits.TURN_TIME


class Wire(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, *, tls: bool, meter: Meter | None) -> None:
        self.pace = Pace()
        self.last_active = time.monotonic()
        self.on_lost: Callable[[], object] | None = None
        self._tls = tls
        self._meter = meter
        self._pieces: deque[bytes] = deque()
        self._buffered = 0
        self._paused = False
        self._ended = False
        self._broken = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._lost = asyncio.Event()

    @classmethod
    async def accept(cls, sock: socket.socket, tls: ssl.SSLContext | None, meter: Meter) -> Self:
        wire = cls(tls=tls is not None, meter=meter)
        _send_promptly(sock)
        async with asyncio.timeout(limits.HANDSHAKE_TIME):
            await asyncio.get_running_loop().connect_accepted_socket(lambda: wire, sock, ssl=tls)
        return wire

    @classmethod
    async def connect(cls, sock: socket.socket, tls: ssl.SSLContext | None, host: str) -> Self:
        wire = cls(tls=tls is not None, meter=None)
        _send_promptly(sock)
        async with asyncio.timeout(limits.HANDSHAKE_TIME):
            await asyncio.get_running_loop().create_connection(
                lambda: wire, sock=sock, ssl=tls, server_hostname=host if tls else None
            )
        return wire

    @property
    def speaks_http2(self) -> bool:
        session = self._transport.get_extra_info("ssl_object") if self._tls else None
        return session is not None and session.selected_alpn_protocol() == "h2"

    @property
    def quiet(self) -> bool:
        """Open, with nothing to read."""
        return not self._ended and not self._pieces

    @property
    def unsent(self) -> int:
        return 0 if self._closing else self._transport.get_write_buffer_size()

    @property
    def _closing(self) -> bool:
        return self._lost.is_set() or self._transport.is_closing()

    async def read(self) -> bytes:
        """Nothing at the end. Raises if the peer vanished, which may have cut a message short."""
        await self.pace.breathe()
        while not self._pieces:
            if self._broken:
                raise ConnectionResetError("the connection was reset")
            if self._ended:
                return b""
            self._readable.clear()
            await self._readable.wait()
        data = self._pieces.popleft()
        self._buffered -= len(data)
        if self._paused and not self._pieces and not self._closing:
            self._paused = False
            self._transport.resume_reading()
        return data

    def write(self, data: bytes) -> None:
        if data and not self._closing:
            self.last_active = time.monotonic()
            if self._meter:
                self._meter.received(len(data))
            self._transport.write(data)

    async def drain(self) -> None:
        while not self._writable.is_set():
            await self._writable.wait()
        if self._closing:
            raise BrokenPipeError("the connection is closed")

    async def send(self, data: bytes) -> None:
        self.write(data)
        await self.drain()

    def end_writing(self) -> None:
        if not self._closing and self._transport.can_write_eof():
            self._transport.write_eof()

    async def close(self) -> None:
        """Delivers what was written first."""
        if not self._closing:
            self._transport.close()
        await self._lost.wait()

    def abort(self) -> None:
        if not self._lost.is_set():
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._tls:
            # Left to read ahead while paused, the TLS layer may meet the end of the stream, and
            # then drops what it has not yet decrypted.
            transport.set_read_buffer_limits(high=1, low=0)  # type: ignore[attr-defined]

    def data_received(self, data: bytes) -> None:
        self.last_active = time.monotonic()
        if self._meter:
            self._meter.sent(len(data))
        self._pieces.append(data)
        self._buffered += len(data)
        self._readable.set()
        if not self._paused and (self._buffered > _READ_AHEAD or len(self._pieces) > 64):
            self._paused = True
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self._ended = True
        self._readable.set()
        return not self._tls  # Only plain TCP can stay half open.

    def connection_lost(self, exc: Exception | None) -> None:
        self._broken = exc is not None and not self._ended
        self._ended = True
        for event in (self._lost, self._readable, self._writable):
            event.set()
        if self.on_lost:
            self.on_lost()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()


def _send_promptly(sock: socket.socket) -> None:
    with suppress(OSError):  # Not every stream socket is TCP.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


async def stop(*tasks: asyncio.Task[None]) -> None:
    """Cancels the tasks and waits for them, then raises what any of them had failed with."""
    running = [task for task in tasks if task.cancel()]
    if running:
        await asyncio.wait(running)
    for task in tasks:
        if not task.cancelled():
            task.result()
