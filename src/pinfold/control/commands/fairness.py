"""This module keeps one sandbox's flood of output from slowing the others' requests.

A request takes a dozen turns of the event loop, and a flood would add a whole chunk to each turn.
So all floods together handle one chunk per turn, and pause while a new request is served.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from pinfold.model.units import KIB, MIB

_BURST_BYTES = 256 * KIB
_BYTES_PER_S = MIB
"""Output within this burst and this rate is no flood, and is never held back."""
_LEAST_CHUNK_BYTES = 4 * KIB
"""A smaller chunk counts as this much, since it costs the server as much."""
_NEW_FOR_S = 0.02
_MOST_ASIDE = 0.5
"""The largest share of the time for which floods wait, however many requests there are."""
_POLL_S = 0.001


class Fairness:
    """Knows which requests are new, and has floods of output wait for them."""

    def __init__(self) -> None:
        self._requests: dict[object, tuple[float, str]] = {}
        """The start time and the path of each request that is being served, oldest first."""
        self._turn = asyncio.Lock()
        self._repaid_at = 0.0
        """The time at which floods' past pauses will have averaged down to `_MOST_ASIDE`."""

    @contextlib.contextmanager
    def serving(self, path: str) -> Iterator[None]:
        self._requests[key := object()] = time.monotonic(), path
        try:
            yield
        finally:
            del self._requests[key]

    async def give_way(self, session_id: str) -> None:
        async with self._turn:
            await asyncio.sleep(0)
            while self._should_stand_aside(session_id, began := time.monotonic()):
                await asyncio.sleep(_POLL_S)
                aside = time.monotonic() - began
                self._repaid_at = max(self._repaid_at, began) + aside / _MOST_ASIDE

    def _should_stand_aside(self, session_id: str, now: float) -> bool:
        if self._repaid_at > now + 2 * _NEW_FOR_S:
            return False
        for began, path in reversed(self._requests.values()):
            if began < now - _NEW_FOR_S:
                return False
            # The session's own request may be waiting for this very output.
            if session_id not in path:
                return True
        return False


class Pace:
    """Measures one stream of a session's output, and throttles it once it is a flood."""

    def __init__(self, fairness: Fairness, session_id: str) -> None:
        self._fairness = fairness
        self._session_id = session_id
        self._excess = self._at = 0.0

    async def after_chunk(self, size: int) -> None:
        now = time.monotonic()
        earlier = max(0, min(self._excess, 2 * _BURST_BYTES) - (now - self._at) * _BYTES_PER_S)
        self._excess, self._at = earlier + max(size, _LEAST_CHUNK_BYTES), now
        if self._excess > _BURST_BYTES:
            await self._fairness.give_way(self._session_id)
