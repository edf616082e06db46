"""This module waits on bare sockets, and splices bytes between two without copying them.

The sockets get no asyncio transport, so they stay free to be peeked at, spliced or handed on.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass

from pinfold.host.network.buffers import LEAST_WINDOW, SocketBuffer
from pinfold.host.network.gateway.verdicts import Attempt
from pinfold.host.network.patterns import Address
from pinfold.host.network.wiring import RESET_ON_CLOSE, open_narrowly

_END_ON_CLOSE = bytes(len(RESET_ON_CLOSE))
_KEEPALIVE_S = 60


async def readable(*sockets: socket.socket) -> socket.socket:
    """Wait for the first of the sockets to have data, an end or an error, and return it."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[socket.socket] = loop.create_future()
    for each in sockets:
        loop.add_reader(each.fileno(), _set_once, ready, each)
    try:
        return await ready
    finally:
        for each in sockets:
            loop.remove_reader(each.fileno())


async def writable(stream: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[socket.socket] = loop.create_future()
    loop.add_writer(stream.fileno(), _set_once, ready, stream)
    try:
        await ready
    finally:
        loop.remove_writer(stream.fileno())


async def connect(address: Address, port: int) -> socket.socket:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    stream = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        stream.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        # The sandbox's own keepalives end at the gateway, and would not hold a NAT entry open.
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        stream.setsockopt(socket.SOL_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
        open_narrowly(stream, LEAST_WINDOW)
        code = stream.connect_ex((str(address), port))
        if code == errno.EINPROGRESS:
            await writable(stream)
            code = stream.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        stream.close()
        raise
    return stream


async def receive(stream: socket.socket, most: int) -> bytes:
    while True:
        try:
            return stream.recv(most)
        except BlockingIOError:
            await readable(stream)


async def send_all(stream: socket.socket, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[stream.send(rest) :]
        except BlockingIOError:
            await writable(stream)


async def peek_beyond(stream: socket.socket, seen: int, most: int) -> bytes:
    """Wait until over `seen` bytes are queued, and peek at up to `most` of them.

    A result of `seen` bytes or fewer means that the stream has ended, or `most` was reached.
    """
    try:
        data = stream.recv(most, socket.MSG_PEEK)
        if len(data) > seen or seen >= most or not data:
            return data
    except BlockingIOError:
        pass
    # What was peeked at keeps the socket readable, unless the mark is put past it.
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, seen + 1)
    try:
        await readable(stream)
    finally:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return stream.recv(most, socket.MSG_PEEK)


def reset_on_close(stream: socket.socket, reset: bool) -> None:
    linger = RESET_ON_CLOSE if reset else _END_ON_CLOSE
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


def _set_once(ready: asyncio.Future[socket.socket], stream: socket.socket) -> None:
    if not ready.done():
        ready.set_result(stream)


_PIPE_BYTES = 1 << 20
_INSPECTED_BYTES = 16 << 10
_FLAGS = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK


class Pipe:
    """All connections are spliced through this one pipe.

    A pipe each would double the descriptors, and stalled ones would use up the kernel's allowance
    for the gateway's uid, which then gives everyone tiny pipes.
    """

    def __init__(self) -> None:
        self._out, self._in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def move(self, source: int, sink: int, most: int) -> tuple[int, bytes]:
        """Splice up to `most` bytes, emptying the pipe. Return the count and any unsent bytes."""
        try:
            count = left = os.splice(source, self._in, most, flags=_FLAGS)
        except BlockingIOError:
            return 0, b""
        if count:
            with contextlib.suppress(OSError):  # If the sink has failed, its next write says so.
                left -= os.splice(self._out, sink, count, flags=_FLAGS)
        return count, os.read(self._out, left) if left else b""


async def relay(
    client: SocketBuffer,
    server: SocketBuffer,
    *,
    pipe: Pipe,
    meter: Attempt,
    idle_s: float,
    inspect: Callable[[bytes], bool] | None,
) -> bool:
    """Carry bytes, half-closes and resets both ways, and say whether both sides ended cleanly.

    Raises TimeoutError after `idle_s` without traffic. `inspect` is called with the client's bytes
    before they are forwarded, until it returns True or raises.
    """
    finished: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    def on_end(error: OSError | None) -> None:
        if finished.done():
            return
        if error:
            finished.set_exception(error)
        elif all(each.ended for each in directions):
            finished.set_result(not any(each.broken for each in directions))

    directions = (
        _Direction(client, server, pipe, meter.sent, on_end, inspect),
        _Direction(server, client, pipe, meter.received, on_end, None),
    )
    try:
        while True:
            before = meter.sent_bytes + meter.received_bytes
            await asyncio.wait([finished], timeout=idle_s)
            if finished.done():
                return finished.result()
            if before == meter.sent_bytes + meter.received_bytes:
                raise TimeoutError(f"Closed after {idle_s:g} s without traffic.")
    finally:
        for direction in directions:
            direction.stop()
        if not finished.cancel():
            finished.exception()


@dataclass(eq=False)
class _Direction:
    """Moves bytes one way through a relay, and stops reading while the sink is full."""

    _inflow: SocketBuffer
    _outflow: SocketBuffer
    _pipe: Pipe
    _count: Callable[[int], None]
    _on_end: Callable[[OSError | None], None]
    _inspect: Callable[[bytes], bool] | None

    def __post_init__(self) -> None:
        self.ended = False
        self.broken = False
        self._source, self._sink = self._inflow.socket, self._outflow.socket
        self._backlog = memoryview(b"")
        self._kept = 0
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._source.fileno(), self._read)
        self._inflow.also_count(lambda: self._kept)

    def stop(self) -> None:
        self.ended = True
        self._loop.remove_reader(self._source.fileno())
        self._loop.remove_writer(self._sink.fileno())

    def _read(self) -> None:
        step = self._inflow.step
        self._outflow.limit_unsent(self._inflow.slack)
        count, rest = 0, b""
        try:
            if not self._inspect:
                count, rest = self._pipe.move(self._source.fileno(), self._sink.fileno(), step)
            if not count:
                # Splicing also stops at urgent data, and only `recv` gets past it.
                rest = self._source.recv(_INSPECTED_BYTES)
                count = len(rest)
                if rest and self._inspect and self._inspect(rest):
                    self._inspect = None
        except BlockingIOError:
            return
        except OSError as error:
            self._end(error)
            return
        self._count(count)
        self._inflow.passed(count)
        if not count:
            with contextlib.suppress(OSError):
                self._sink.shutdown(socket.SHUT_WR)
            self._end(None)
        elif rest:
            self._backlog, self._kept = memoryview(rest), len(rest)
            self._loop.remove_reader(self._source.fileno())
            self._loop.add_writer(self._sink.fileno(), self._write)

    def _write(self) -> None:
        try:
            self._backlog = self._backlog[self._sink.send(self._backlog) :]
        except BlockingIOError:
            return
        except OSError:
            # The other direction still delivers what the sink said before it reset.
            self.broken = True
            self._end(None)
            return
        if not self._backlog:
            self._backlog, self._kept = memoryview(b""), 0
            self._loop.remove_writer(self._sink.fileno())
            self._loop.add_reader(self._source.fileno(), self._read)

    def _end(self, error: OSError | None) -> None:
        self.stop()
        self._on_end(error)
