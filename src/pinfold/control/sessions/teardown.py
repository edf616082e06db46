"""Clearing up after a request has been answered. What a crash leaves of it is only garbage."""

import asyncio
from collections.abc import Awaitable, Callable

from pinfold.control.concurrency import Background

MAX_BACKLOG = 128
_AT_ONCE = 16
"""Several, since they mostly wait for the kernel, which serves all that wait at one time."""


class Teardown:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._places = asyncio.Semaphore(MAX_BACKLOG)
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._backlog: set[asyncio.Task[None]] = set()

    async def defer(self, work: Callable[[], Awaitable[None]]) -> None:
        """Waits only while the backlog is full, which holds callers to the machine's pace."""
        await self._places.acquire()
        task = self._background.start(self._carry_out(work))
        self._backlog.add(task)
        task.add_done_callback(self._finished)

    async def drain(self) -> None:
        """Wait for all that has been deferred so far."""
        if self._backlog:
            await asyncio.wait([*self._backlog])

    async def _carry_out(self, work: Callable[[], Awaitable[None]]) -> None:
        async with self._turns:
            await work()

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._backlog.remove(task)
        self._places.release()
