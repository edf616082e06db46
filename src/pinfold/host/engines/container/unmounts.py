"""Unmounts the roots of killed containers in groups, so that they share one sync of the volumes.

As an overlay goes, the kernel syncs the whole filesystem under it, with all that other sessions
have written. Only the `volatile` option would skip that, and it would also disable their fsync.
"""

import asyncio
import os

from pinfold.host.threads import in_thread

GROUP = 8
"""The most roots that wait for each other. The reclaimer runs twice as many deletions at once."""
PAUSE_S = 0.2
"""The time from one group to the next, unless that fills up. A lone root does not wait."""


class Unmounts:
    """Closes the last descriptors of roots, which is what unmounts them."""

    def __init__(self) -> None:
        self._waiting = 0
        self._turn = asyncio.Event()
        self._pause: asyncio.TimerHandle | None = None

    async def close(self, root: int) -> None:
        """Close `root` along with others. A cancellation only cuts the wait short."""
        turn = self._turn
        self._waiting += 1
        if not self._pause or self._waiting == GROUP:
            self._release_group()
        try:
            await turn.wait()
        finally:
            await in_thread(os.close, root)

    def _release_group(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
        if self._waiting:
            self._turn.set()
            self._turn, self._waiting = asyncio.Event(), 0
            self._pause = asyncio.get_running_loop().call_later(PAUSE_S, self._release_group)
