"""This module keeps the temporary names of uploads out of every copy of a sandbox's files.

An upload is written to an unnamed file, but needs a temporary name briefly to replace another file.
So before a sandbox is frozen or killed, each upload is paused at a point where it has no such name.
"""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable

from pinfold.model.machine.execution import SignalScope

PATIENCE_S = 30
"""How long an upload has to pause. One that takes longer is stuck or hostile."""


class Uploads:
    """Pauses and resumes one guest's uploads. guest/applets/draft.h is the other end."""

    def __init__(self, send_signal: Callable[[int, int, SignalScope], None]) -> None:
        self._signal = send_signal
        self._paused: dict[int, asyncio.Event] = {}
        self._turn = asyncio.Lock()
        self.can_pause = True
        """Whether uploads can pause. A version 1 guest's applet would die of the signal."""

    @contextlib.asynccontextmanager
    async def running(self, channel: int) -> AsyncIterator[Callable[[], None]]:
        """Register an upload before its data is sent. Call the yielded function when it pauses."""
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
