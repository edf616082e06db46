"""Ends a request that is still running when its token expires or is revoked."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pinfold.model.tokens import Caller

T = TypeVar("T")


class TokenWatch:
    """Cancels one request's waits when its token expires or is revoked."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.ended = False
        self._waits: set[asyncio.Timeout] = set()

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            for wait in self._waits:
                wait.reschedule(0)

    async def unless_ended(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """Return the result of `work`, or cancel it and return None once the token has ended."""
        if self.ended:
            return None
        self._waits.add(wait := asyncio.timeout(None))
        try:
            async with wait:
                return await work()
        except TimeoutError:
            if not wait.expired():
                raise
            return None
        finally:
            self._waits.remove(wait)
            del wait  # It refers to the task, whose exception refers to this frame: a cycle.
