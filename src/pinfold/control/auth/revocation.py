"""Ties a request to its token, so that one which lasts ends when the token does."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pinfold.model.tokens import Caller

T = TypeVar("T")


class TokenWatch:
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
        """None, with `work` cancelled or never begun, once the lease has ended."""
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
