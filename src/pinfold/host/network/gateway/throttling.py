"""This module limits each session's rates, and its share of descriptors and ports.

Traffic over a rate waits in the kernel's bounded queues, where it costs the gateway no CPU.
"""

import asyncio
import contextlib
import math
import os
import resource
import socket
import time
from collections.abc import Awaitable, Callable

from pinfold.host.network.buffers import SessionBudget
from pinfold.host.network.gateway.verdicts import RefusedError

_BURST_S = 2
_SHORTEST_PAUSE_S = 0.01
_PAUSE_AFTER_ERROR_S = 0.1


class Rate:
    """Spaces events out to a rate, after allowing a burst."""

    def __init__(self, per_second: Callable[[], float], burst_s: float = _BURST_S) -> None:
        self._per_second = per_second
        self._burst_s = burst_s
        self._paid_until = -math.inf

    def spend(self) -> float:
        """Count one event, and return how long to wait before the next."""
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now - self._burst_s) + 1 / self._per_second()
        return max(0, self._paid_until - now)


class PacedReader:
    """Calls `read` for one item in each turn of the loop, so that sessions take turns."""

    def __init__(
        self, source: socket.socket, rate: Rate, read: Callable[[socket.socket], None]
    ) -> None:
        self._source = source
        self._rate = rate
        self._read = read
        self._pause: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        source.setblocking(False)
        self._resume()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._source.fileno())
        self._source.close()

    def _resume(self) -> None:
        self._loop.add_reader(self._source.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        delay = self._rate.spend()
        try:
            self._read(self._source)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError:
            # Out of descriptors or memory, with the socket still readable.
            delay = _PAUSE_AFTER_ERROR_S
        if delay:
            self._loop.remove_reader(self._source.fileno())
            self._pause = self._loop.call_later(max(delay, _SHORTEST_PAUSE_S), self._resume)


_MODEST = 32
_SHARE_FOR_ALL, _SHARE_FOR_MODEST = 0.6, 0.85
"""The shares of the descriptor limit past which a session is refused. Sessions with many
connections get the lower share. The remainder is kept for DNS and the server."""
_RECOUNT_S = 0.1
_DIAL_BURST_S = 30
_DESTINATION_GROUPS = 64


class SocketLimiter:
    """Limits one session's share of the gateway's descriptors, and of the host's ports."""

    def __init__(self, budget: SessionBudget) -> None:
        self.connections = 0
        """How many connections from the sandbox are open."""
        self._limits = budget.total.limits
        self._budget = budget
        self._dial_rate = Rate(lambda: self._limits().connections_per_second)
        self._destinations: dict[int, Rate] = {}
        self._dialling = 0
        self._broker_fds: dict[int, int] = {}
        self._counted_at = 0.0

    def check_connection(self) -> None:
        """Raise unless one more connection may be accepted."""
        self._check_count(self.connections + self._budget.lingering)
        self.check_descriptor()

    def check_descriptor(self) -> None:
        # The kernel hands out the lowest free number, so all below it are in use.
        os.close(lowest_free := os.dup(0))
        modest = self.connections + self._budget.lingering + self._held_by_broker() < _MODEST
        share = _SHARE_FOR_MODEST if modest else _SHARE_FOR_ALL
        if lowest_free >= share * resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            reason = "The gateway is short of file descriptors. Close some connections first."
            raise RefusedError("blocked", "connection limit", reason)

    async def await_port(self, destination: object) -> None:
        """Wait until a destination may be dialled again, so that the host keeps free ports.

        A closed connection keeps its port for a minute, and the host has 28,000 or so for each
        destination. Destinations hash to a few rate limiters, so dialling many resets no limiter.
        """
        group = hash(destination) % _DESTINATION_GROUPS
        if group not in self._destinations:
            self._destinations[group] = Rate(lambda: self._limits().dials_per_second, _DIAL_BURST_S)
        if delay := self._destinations[group].spend():
            await asyncio.sleep(delay)

    async def dial_for_broker(self, dial: Callable[[], Awaitable[socket.socket]]) -> socket.socket:
        """Dial for the broker, which may want a connection for each of a client's streams."""
        if delay := self._dial_rate.spend():
            await asyncio.sleep(delay)
        self._check_count(self._held_by_broker())
        self._dialling += 1
        try:
            server = await dial()
        finally:
            self._dialling -= 1
        self._broker_fds[server.fileno()] = os.fstat(server.fileno()).st_ino
        return server

    def _check_count(self, held: int) -> None:
        if held >= (most := self._limits().connections):
            reason = f"The sandbox has {most} connections open. Close some first."
            raise RefusedError("blocked", "connection limit", reason)

    def _held_by_broker(self) -> int:
        # The event loop takes a descriptor out of its socket object, so only the kernel can tell
        # whether it is still open.
        if self._broker_fds and (now := time.monotonic()) > self._counted_at + _RECOUNT_S:
            self._counted_at = now
            self._broker_fds = {
                fd: inode for fd, inode in self._broker_fds.items() if _inode(fd) == inode
            }
        return self._dialling + len(self._broker_fds)


def _inode(fd: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.fstat(fd).st_ino
    return None
