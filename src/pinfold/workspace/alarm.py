"""A warning ahead of a deadline that may move."""

import asyncio
import time
from collections.abc import Awaitable, Callable

_WARNING_SECONDS = 30


class Alarm:
    """Rings once for each deadline, however often that is set."""

    def __init__(self, ring: Callable[[], Awaitable[None]]) -> None:
        self._ring = ring
        self._waiting: asyncio.Task[None] | None = None
        self._rung_for: float | None = None

    def set(self, deadline: float | None) -> None:
        if self._waiting:
            self._waiting.cancel()
            self._waiting = None
        if deadline and deadline != self._rung_for:
            self._waiting = asyncio.create_task(self._wait(deadline))

    async def _wait(self, deadline: float) -> None:
        await asyncio.sleep(deadline - _WARNING_SECONDS - time.time())
        # No longer waiting, so that a ring that moves the deadline does not cancel itself.
        self._rung_for, self._waiting = deadline, None
        await self._ring()
