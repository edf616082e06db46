"""One session's share of the gateway's descriptors, and of the host's ports."""

import asyncio
import contextlib
import os
import resource
import socket
import time
from collections.abc import Awaitable, Callable

from pinfold.host.network.buffers import Budget
from pinfold.host.network.gateway.pacing import Rate
from pinfold.host.network.gateway.refusal import RefusedError
from pinfold.host.network.settings import Limits

_MODEST = 32
_SHARE_FOR_ALL, _SHARE_FOR_MODEST = 0.6, 0.85
"""As descriptors run short the greedy are refused first. The last are for DNS and the server."""
_RECOUNT_S = 0.1
_DIAL_BURST_S = 30
_DESTINATION_GROUPS = 64


class Allowance:
    def __init__(self, limits: Callable[[], Limits], budget: Budget) -> None:
        self.connections = 0
        """From the sandbox."""
        self._limits = limits
        self._budget = budget
        self._dial_rate = Rate(lambda: limits().connections_per_second)
        self._destinations: dict[int, Rate] = {}
        self._dialling = 0
        self._lent: dict[int, int] = {}
        self._counted_at = 0.0

    def check_connection(self) -> None:
        """Raises unless one more may be accepted."""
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
        """A closed connection keeps its port for a minute, and the host has 28,000 or so for each
        destination. Destinations share a few rates, so that no number of them makes it forget."""
        group = hash(destination) % _DESTINATION_GROUPS
        if group not in self._destinations:
            self._destinations[group] = Rate(lambda: self._limits().dials_per_second, _DIAL_BURST_S)
        if delay := self._destinations[group].spend():
            await asyncio.sleep(delay)

    async def lend(self, dial: Callable[[], Awaitable[socket.socket]]) -> socket.socket:
        """Dial for the broker, which may want a connection for each of a client's streams."""
        if delay := self._dial_rate.spend():
            await asyncio.sleep(delay)
        self._check_count(self._held_by_broker())
        self._dialling += 1
        try:
            server = await dial()
        finally:
            self._dialling -= 1
        self._lent[server.fileno()] = os.fstat(server.fileno()).st_ino
        return server

    def _check_count(self, held: int) -> None:
        if held >= (most := self._limits().connections):
            reason = f"The sandbox has {most} connections open. Close some first."
            raise RefusedError("blocked", "connection limit", reason)

    def _held_by_broker(self) -> int:
        # The event loop takes a descriptor out of its socket object, so only the kernel can tell
        # whether it is still open.
        if self._lent and (now := time.monotonic()) > self._counted_at + _RECOUNT_S:
            self._counted_at = now
            self._lent = {fd: inode for fd, inode in self._lent.items() if _inode(fd) == inode}
        return self._dialling + len(self._lent)


def _inode(fd: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.fstat(fd).st_ino
    return None
