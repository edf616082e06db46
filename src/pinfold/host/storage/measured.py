"""Limits kept by walking the volumes, where the kernel keeps none."""

import asyncio
import math
import time
from dataclasses import dataclass

from pinfold.host.storage.disk import unwritten_bytes, used_bytes
from pinfold.host.storage.volume_slots import Shelf
from pinfold.host.storage.work import Chores
from pinfold.host.trees.measure import measure_small_tree, measure_tree
from pinfold.model.units import KIB

# Mounting an overlay, and deleting through one, write a little.
_GRACE_BYTES = 256 * KIB
_WALKS_AT_ONCE = 2
_SAMPLE_SECONDS = 0.05
_IDLE_SECONDS = 30
# Rests between walks, as multiples of a walk's duration.
_BUSY_REST = 4
_IDLE_REST = 500


@dataclass(slots=True)
class _Watch:
    size: int | None
    smallest: int | None
    churn: int = 0
    """The disk's churn when the last walk began."""
    not_before: float = 0
    not_after: float = 0


class MeasuredLimits:
    """A volume cannot grow unless the disk's use changes, so idle ones are seldom walked."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._watches: dict[str, _Watch] = {}
        self._chores = Chores()
        self._turns = asyncio.Semaphore(_WALKS_AT_ONCE)
        self._churn = 0
        self._used = used_bytes(shelf.directory)
        self._sampled_at = -math.inf

    def apply(self, volume: str) -> None:
        """Nothing to do: each verdict reads the limit from the record."""

    async def note_clone(self, source: str) -> None:
        """Nothing to do: a walk does not care who else has the data."""

    async def measure(self, volume: str) -> int:
        return await measure_tree(self._shelf.tree(volume))

    async def estimate(self, volume: str) -> tuple[int | None, bool]:
        """The size if known, at a bounded cost, and whether it was measured."""
        if (size := await measure_small_tree(self._shelf.tree(volume))) is not None:
            return size, True
        return self._watch(volume).size, False

    def over_limit(self, volume: str) -> bool:
        limit = self._shelf[volume].limit_bytes
        if limit is None:
            return False
        watch = self._watch(volume)
        allowed = max(limit, (watch.smallest or 0) + _GRACE_BYTES)
        now = time.monotonic()
        size = watch.size or 0
        could_be_over = size + self._sample_churn(now) - watch.churn > allowed
        if now >= (watch.not_before if could_be_over else watch.not_after):
            self._chores.start(volume, lambda: self._walk(volume, watch))
        return watch.smallest is not None and size > allowed

    async def forget(self, volume: str) -> None:
        await self._chores.stop(volume)
        self._watches.pop(volume, None)

    async def close(self) -> None:
        await self._chores.close()

    def _watch(self, volume: str) -> _Watch:
        if volume not in self._watches:
            record = self._shelf[volume]
            start = record.size_bytes
            self._watches[volume] = _Watch(start, smallest=start if record.exact else None)
        return self._watches[volume]

    def _sample_churn(self, now: float) -> int:
        """The sum of all changes in the disk's use, up or down: a deletion may hide growth."""
        if now - self._sampled_at >= _SAMPLE_SECONDS:
            used = used_bytes(self._shelf.directory) + unwritten_bytes(self._shelf.directory)
            self._churn += abs(used - self._used)
            self._used, self._sampled_at = used, now
        return self._churn

    async def _walk(self, volume: str, watch: _Watch) -> None:
        async with self._turns:
            began = time.monotonic()
            churn = self._sample_churn(began)
            size = await self.measure(volume)
        now = time.monotonic()
        watch.size, watch.churn = size, churn
        watch.smallest = size if watch.smallest is None else min(size, watch.smallest)
        watch.not_before = now + _BUSY_REST * (now - began)
        watch.not_after = now + max(_IDLE_SECONDS, _IDLE_REST * (now - began))
