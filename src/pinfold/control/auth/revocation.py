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
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    return await work()
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            if not wait.expired():
                raise
            return None
