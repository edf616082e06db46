"""Keeping the temporary names of uploads out of every copy of a sandbox's files.

An upload has no name while it arrives. To replace a file it needs one for a moment, and whoever
freezes or kills the sandbox first has the uploads wait between two such moments.
"""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable

from pinfold.model.execution import SignalScope

PATIENCE_S = 30
"""For an upload to get there. One that does not is stuck or hostile, and is not waited for."""


class Uploads:
    """Those of one guest. guest/applets/draft.h is the other end."""

    def __init__(self, send_signal: Callable[[int, int, SignalScope], None]) -> None:
        self._signal = send_signal
        self._paused: dict[int, asyncio.Event] = {}
        self._turn = asyncio.Lock()
        self.can_pause = True
        """The applet of a guest of version 1 would die of the signal."""

    @contextlib.asynccontextmanager
    async def running(self, channel: int) -> AsyncIterator[Callable[[], None]]:
        """Send it nothing before this. Call what it yields when the applet says it has paused."""
        async with self._turn:
            paused = asyncio.Event()
            if self.can_pause:
                self._paused[channel] = paused
        try:
            yield paused.set
        finally:
            self._paused.pop(channel, paused).set()

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        async with self._turn:
            try:
                for channel, paused in self._paused.items():
                    paused.clear()
                    self._signal(channel, signal.SIGUSR1, "process")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PATIENCE_S):
                        for paused in list(self._paused.values()):
                            await paused.wait()
                yield
            finally:
                for channel in self._paused:
                    self._signal(channel, signal.SIGUSR2, "process")
