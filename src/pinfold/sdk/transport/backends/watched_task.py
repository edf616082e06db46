"""Ticks for a watchdog while a task waits, under asyncio or Trio."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import TypeVar

import anyio

from pinfold.sdk.transport.backends.contract import TICK_SECONDS, UnresponsiveError, Watch

T = TypeVar("T")


class WatchedTask:
    """For one request.

    httpx cannot go on after a timeout, and a task beside each read would slow a download by more
    than a timer that lapses when it finds nobody waiting.
    """

    def __init__(self, watch: Watch | None) -> None:
        self._watch = watch
        self._waiting: anyio.CancelScope | None = None
        self._is_armed = False
        self._verdict: UnresponsiveError | None = None

    async def wait_for(self, answer: Awaitable[T]) -> T:
        """Cancels `answer` if the watchdog gives up."""
        try:
            with anyio.CancelScope() as self._waiting:
                self._arm()
                result = await answer
                self.note_progress(answered=True)
                return result
        finally:
            self._waiting = None
        assert self._verdict
        raise self._verdict

    def note_progress(self, *, answered: bool) -> None:
        if self._watch:
            self._watch.note_progress(answered=answered)

    def _arm(self) -> None:
        if self._watch and not self._is_armed:
            self._is_armed = True
            _call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._is_armed = False
        if self._watch and self._waiting:
            try:
                self._watch.tick()
            except UnresponsiveError as verdict:
                self._verdict = verdict
                self._waiting.cancel()
            else:
                self._arm()


def _call_later(seconds: float, callback: Callable[[], None]) -> None:
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        asyncio.get_running_loop().call_later(seconds, callback)
        return

    async def later() -> None:
        await anyio.sleep(seconds)
        callback()

    import_module("trio").lowlevel.spawn_system_task(later)
