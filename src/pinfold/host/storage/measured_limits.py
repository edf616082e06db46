"""Where the kernel enforces no size limits, this module checks them by walking the volumes."""

import asyncio
import math
import time
from dataclasses import dataclass

from pinfold.host.storage.background import NamedTasks
from pinfold.host.storage.disk import btrfs_sysfs, unwritten_bytes, used_bytes
from pinfold.host.storage.volume_slots import VolumeSlots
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
class _Measurement:
    """Records a volume's last measured size, and when to walk it again."""

    size: int | None
    smallest: int | None
    churn: int = 0
    """The sum of all changes in the disk's use when the last walk began."""
    not_before: float = 0
    not_after: float = 0


class MeasuredLimits:
    """Finds volumes that are over their limit. It seldom walks while the disk's use is steady."""

    def __init__(self, slots: VolumeSlots) -> None:
        self._slots = slots
        self._sysfs = btrfs_sysfs(slots.directory)
        self._measurements: dict[str, _Measurement] = {}
        self._tasks = NamedTasks()
        self._turns = asyncio.Semaphore(_WALKS_AT_ONCE)
        self._churn = 0
        self._used = used_bytes(slots.directory)
        self._sampled_at = -math.inf

    def apply(self, volume: str) -> None:
        """Do nothing, since `over_limit` reads the limit from the record each time."""

    async def note_clone(self, source: str) -> None:
        """Do nothing, since a walk counts data whoever else shares it."""

    async def measure(self, volume: str) -> int:
        return await measure_tree(self._slots.tree(volume))

    async def estimate(self, volume: str) -> tuple[int | None, bool]:
        """Return the size if it is cheap to find or known, and whether it was measured."""
        if (size := await measure_small_tree(self._slots.tree(volume))) is not None:
            return size, True
        return self._measurement(volume).size, False

    def over_limit(self, volume: str) -> bool:
        limit = self._slots[volume].limit_bytes
        if limit is None:
            return False
        last = self._measurement(volume)
        allowed = max(limit, (last.smallest or 0) + _GRACE_BYTES)
        now = time.monotonic()
        size = last.size or 0
        could_be_over = size + self._sample_churn(now) - last.churn > allowed
        if now >= (last.not_before if could_be_over else last.not_after):
            self._tasks.start(volume, lambda: self._walk(volume, last))
        return last.smallest is not None and size > allowed

    async def forget(self, volume: str) -> None:
        await self._tasks.stop(volume)
        self._measurements.pop(volume, None)

    async def close(self) -> None:
        await self._tasks.close()

    def _measurement(self, volume: str) -> _Measurement:
        if volume not in self._measurements:
            record = self._slots[volume]
            start = record.size_bytes
            self._measurements[volume] = _Measurement(
                start, smallest=start if record.exact else None
            )
        return self._measurements[volume]

    def _sample_churn(self, now: float) -> int:
        """Add up all changes in the disk's use, up or down, since a deletion may hide growth."""
        if now - self._sampled_at >= _SAMPLE_SECONDS:
            used = used_bytes(self._slots.directory) + unwritten_bytes(self._sysfs)
            self._churn += abs(used - self._used)
            self._used, self._sampled_at = used, now
        return self._churn

    async def _walk(self, volume: str, last: _Measurement) -> None:
        async with self._turns:
            began = time.monotonic()
            churn = self._sample_churn(began)
            size = await self.measure(volume)
        now = time.monotonic()
        last.size, last.churn = size, churn
        last.smallest = size if last.smallest is None else min(size, last.smallest)
        last.not_before = now + _BUSY_REST * (now - began)
        last.not_after = now + max(_IDLE_SECONDS, _IDLE_REST * (now - began))
