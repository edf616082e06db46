"""A wire carries one connection's bytes, with or without TLS, and with back-pressure."""

import asyncio
import socket
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol, Self, cast

from pinfold.host.network.broker import limits
from pinfold.host.network.buffers import SocketBuffer

_READ_AHEAD = 256 * 1024
_COPIES = 3
"""The copies kept of the largest read: OpenSSL's buffers never shrink, and the reader has one."""


class Meter(Protocol):
    """A meter logs one client connection's traffic. Counts leave out TLS's own bytes."""

    def sent(self, count: int) -> None:
        """Count bytes that the sandbox sent."""

    def received(self, count: int) -> None:
        """Count bytes that the sandbox was given."""

    def note(self, text: str) -> None:
        """Log a remark, which must hold no secret and no query string."""


class TimeSlice:
    """Keeps work that never has to wait from starving the rest of the event loop."""

    def __init__(self, busy_connections: Callable[[], int] = lambda: 1) -> None:
        """Split the slice among a session's busy connections, so that more get no more time."""
        self._busy_connections = busy_connections
        self._turn_ends = 0.0

    async def yield_if_spent(self) -> None:
        if time.monotonic() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = time.monotonic() + limits.TURN_TIME / self._busy_connections()


class Wire(asyncio.Protocol):
    """Reads and writes one of the broker's connections, and charges its memory to the session."""

    _transport: asyncio.Transport

    def __init__(self, buffer: SocketBuffer, *, tls: bool, meter: Meter | None) -> None:
        self._parsed: Callable[[], int] = lambda: 0
        self.time_slice = TimeSlice(buffer.busy_connections)
        self.speaks_http2 = False
        self.last_active = time.monotonic()
        self._buffer = buffer
        self._owns_buffer = self._connected = False
        self._largest_read = self._largest_write = 0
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
        self.lost = asyncio.Event()
        buffer.also_count(self._held)

    @classmethod
    async def accept(cls, buffer: SocketBuffer, tls: ssl.SSLContext | None, meter: Meter) -> Self:
        """Wrap a client's socket. The wire never closes it, so its owner can still reset it."""
        wire = cls(buffer, tls=tls is not None, meter=meter)
        async with asyncio.timeout(limits.HANDSHAKE_TIME):
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: wire, _copy_for_loop(buffer), ssl=tls
            )
        return wire

    @classmethod
    async def connect(cls, buffer: SocketBuffer, tls: ssl.SSLContext | None, host: str) -> Self:
        """Wrap a socket to a server, which is then closed with the wire."""
        wire = cls(buffer, tls=tls is not None, meter=None)
        try:
            async with asyncio.timeout(limits.HANDSHAKE_TIME):
                await asyncio.get_running_loop().create_connection(
                    lambda: wire,
                    sock=_copy_for_loop(buffer),
                    ssl=tls,
                    server_hostname=host if tls else None,
                )
        except BaseException:
            buffer.close()
            raise
        wire._owns_buffer = True
        if wire.lost.is_set():
            buffer.close()
        return wire

    @property
    def quiet(self) -> bool:
        """Say whether the connection is open, with nothing to read."""
        return not self._ended and not self._pieces

    @property
    def unsent(self) -> int:
        return 0 if self._closing else self._transport.get_write_buffer_size()

    @property
    def _closing(self) -> bool:
        return self.lost.is_set() or self._transport.is_closing()

    def also_count(self, held: Callable[[], int]) -> None:
        """Charge `held()`, the HTTP parser's memory, to this connection until it closes."""
        self._parsed = held

    async def read(self) -> bytes:
        """Return the next bytes, or b"" at the end. Raise if the peer vanished midway."""
        await self.time_slice.yield_if_spent()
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
            if len(data) > self._largest_write:
                self._largest_write = len(data)
                self._buffer.limit_unsent(max(len(data), limits.WIRE_MEMORY))
            self._buffer.mark_busy()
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
        """Close the connection after delivering what was written."""
        if not self._closing:
            self._transport.close()
        await self.lost.wait()

    def abort(self) -> None:
        """Cut the connection at once, and discard what is unread."""
        self._broken |= bool(self._pieces)
        self._pieces.clear()
        self._buffered = 0
        if not self.lost.is_set():
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connected = True
        self._transport.set_write_buffer_limits(high=limits.WIRE_MEMORY)
        if self._tls:
            session = transport.get_extra_info("ssl_object")
            self.speaks_http2 = session.selected_alpn_protocol() == "h2"
            # Left to read ahead while paused, the TLS layer may meet the end of the stream, and
            # then drops what it has not yet decrypted.
            transport.set_read_buffer_limits(high=1, low=0)  # type: ignore[attr-defined]

    def data_received(self, data: bytes) -> None:
        self.last_active = time.monotonic()
        if self._meter:
            self._meter.sent(len(data))
        self._pieces.append(data)
        self._buffered += len(data)
        self._largest_read = max(self._largest_read, len(data))
        self._buffer.passed(len(data))
        self._readable.set()
        enough = min(self._buffer.step, _READ_AHEAD)
        if not self._paused and (self._buffered >= enough or len(self._pieces) > 64):
            self._paused = True
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self._ended = True
        self._readable.set()
        return not self._tls  # Only plain TCP can stay half open.

    def connection_lost(self, exc: Exception | None) -> None:
        self._broken = exc is not None and not self._ended
        self._ended = True
        for event in (self.lost, self._readable, self._writable):
            event.set()
        # Its reader may be in a cycle, which would keep these buffers until a collection.
        self._parsed = lambda: 0
        del self._transport
        if self._owns_buffer:
            self._buffer.close()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def _held(self) -> int:
        fixed = limits.TLS_MEMORY if self._tls else limits.WIRE_MEMORY
        unsent = self.unsent if self._connected else 0
        copies = _COPIES * self._largest_read + self._largest_write
        return fixed + self._buffered + unsent + copies + self._parsed()


def _copy_for_loop(buffer: SocketBuffer) -> socket.socket:
    """Duplicate a socket for the event loop, which may close it while data still waits."""
    with suppress(OSError):  # Not every stream socket is TCP.
        buffer.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    buffer.start()
    return buffer.socket.dup()


def cut_front(buffer: bytearray, most: int) -> bytes:
    """Remove up to `most` bytes from the start of a buffer, and return them."""
    data = bytes(buffer[:most])
    del buffer[:most]
    return data


async def stop(*tasks: asyncio.Task[None]) -> None:
    """Cancel the tasks and wait for them, then raise what any of them had failed with."""
    running = [task for task in tasks if task.cancel()]
    if running:
        await asyncio.wait(running)
    for task in tasks:
        if not task.cancelled():
            task.result()


async def discard(read: Callable[[], Awaitable[bytes]]) -> None:
    """Drain the rest of a request for up to LINGER_TIME, so that no reset destroys the answer."""
    with suppress(TimeoutError):
        async with asyncio.timeout(limits.LINGER_TIME):
            while await read():
                pass
