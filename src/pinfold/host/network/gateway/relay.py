"""Moving bytes between two sockets without copying them, with half-closes and resets passed on."""

import asyncio
import contextlib
import fcntl
import os
import socket
from collections.abc import Callable

from pinfold.host.network.buffers import Buffer
from pinfold.host.network.gateway.journal import Entry

_PIPE_BYTES = 1 << 20
_INSPECTED_BYTES = 16 << 10
_FLAGS = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK


class Pipe:
    """All connections share one, which is empty again before each step ends.

    A pipe each would double the descriptors, and stalled ones would use up the kernel's allowance
    for the gateway's uid, which then gives everyone tiny pipes.
    """

    def __init__(self) -> None:
        self._out, self._in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def fill(self, source: int, most: int) -> int:
        try:
            return os.splice(source, self._in, most, flags=_FLAGS)
        except BlockingIOError:
            return 0

    def empty(self, sink: int, count: int) -> bytes:
        """Returns what the sink did not take. If it has failed, its next write says so."""
        with contextlib.suppress(OSError):
            count -= os.splice(self._out, sink, count, flags=_FLAGS)
        return os.read(self._out, count) if count else b""


async def relay(
    client: Buffer,
    server: Buffer,
    *,
    pipe: Pipe,
    meter: Entry,
    idle_s: float,
    inspect: Callable[[bytes], bool] | None,
) -> bool:
    """Returns whether both sides ended cleanly, and raises TimeoutError after a silence.

    `inspect` sees the client's bytes before they pass, until it returns True or raises.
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


class _Direction:
    def __init__(
        self,
        source: Buffer,
        sink: Buffer,
        pipe: Pipe,
        count: Callable[[int], None],
        on_end: Callable[[OSError | None], None],
        inspect: Callable[[bytes], bool] | None,
    ) -> None:
        self.ended = False
        self.broken = False
        self._inflow, self._source = source, source.socket
        self._outflow, self._sink = sink, sink.socket
        self._pipe = pipe
        self._count = count
        self._on_end = on_end
        self._inspect = inspect
        self._backlog = memoryview(b"")
        self._kept = 0
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._source.fileno(), self._read)
        source.outside_kernel = lambda: self._kept

    def stop(self) -> None:
        self.ended = True
        self._loop.remove_reader(self._source.fileno())
        self._loop.remove_writer(self._sink.fileno())

    def _read(self) -> None:
        step = self._inflow.step
        self._outflow.limit_unsent(self._inflow.slack)
        try:
            if not self._inspect and (count := self._pipe.fill(self._source.fileno(), step)):
                rest = self._pipe.empty(self._sink.fileno(), count)
            else:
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
