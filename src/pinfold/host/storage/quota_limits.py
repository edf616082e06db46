"""This module has btrfs enforce the size limits, with a quota group (qgroup) for each volume.

What a volume holds and what its qgroup is charged differ. Inherited data is held but not charged,
and deleted data that a clone keeps is charged but not held. That difference, `uncharged`, is
measured now and then, and the kernel is given the limit less the difference.
"""

import asyncio
import contextlib
import errno
import os
import time
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.confined.run import Job, Tree, run_job
from pinfold.host.linux import btrfs
from pinfold.host.storage.background import NamedTasks, StorageThreads
from pinfold.host.storage.disk import btrfs_sysfs
from pinfold.host.storage.volume_slots import VolumeSlots
from pinfold.model.units import KIB


class Qgroups:
    """Reads what each subvolume has written, and removes the qgroups of deleted ones.

    Simple quotas charge an extent to the subvolume that wrote it, until nothing refers to it.
    """

    def __init__(self, directory: Path, sysfs: Path) -> None:
        self._sysfs = sysfs
        self._notes = directory / "retired.qgroups"
        self._notes.mkdir(exist_ok=True)
        self._retired = set(map(int, os.listdir(self._notes)))

    def charged(self, qgroup: int) -> int:
        """Return the bytes that a qgroup is charged, which is exact after a commit."""
        return self._read(qgroup, "referenced")

    def pending(self, qgroup: int) -> int:
        """Return the bytes that are written but not yet charged."""
        return self._read(qgroup, "rsv_data")

    def retire(self, qgroup: int) -> None:
        """Mark a qgroup for `sweep` to remove, once its subvolume and shared extents are gone."""
        self._retired.add(qgroup)
        # The note is only for the next server, and must not keep a full disk from being emptied.
        with contextlib.suppress(OSError):
            (self._notes / str(qgroup)).touch()

    def sweep(self) -> None:
        """Remove the retired qgroups that are now empty. Blocks."""
        for qgroup in self._retired.copy():
            try:
                if self.charged(qgroup):
                    continue
                btrfs.destroy_qgroup(self._notes, qgroup)
            except OSError as error:
                if error.errno == errno.EBUSY:
                    continue
                # Newer kernels remove one that is empty when they free its subvolume.
                if error.errno not in (errno.ENOENT, errno.ENODEV):
                    raise
            (self._notes / str(qgroup)).unlink(missing_ok=True)
            self._retired.remove(qgroup)

    def _read(self, qgroup: int, counter: str) -> int:
        return int((self._sysfs / f"0_{qgroup}" / counter).read_bytes())


def find_simple_qgroups(directory: Path) -> Qgroups | None:
    """Return the filesystem's qgroups, or None unless it has simple quotas on."""
    if sysfs := btrfs_sysfs(directory):
        mode = sysfs / "qgroups/mode"
        if mode.exists() and mode.read_text().strip() == "squota":
            return Qgroups(directory, mode.parent)
    return None


# Even a volume that starts out full must take an overlay's work directory and whiteouts.
_GRACE_BYTES = 512 * KIB
_SMALL_METADATA_BYTES = 512 * KIB
_SCANS_AT_ONCE = 2
_RELAXED_SECONDS = 60
# Rests between scans, as multiples of a scan's duration.
_URGENT_REST = 4
_RELAXED_REST = 200


@dataclass(slots=True)
class _Usage:
    """Records a volume's qgroup, the bytes that it is not charged for, and when to scan again."""

    qgroup: int
    uncharged: int
    relaxed_at: float
    urgent_at: float = 0
    scanned_state: object = None


class QuotaLimits:
    """Keeps each qgroup's limit in step with what its volume really holds."""

    def __init__(self, slots: VolumeSlots, qgroups: Qgroups, threads: StorageThreads) -> None:
        self._slots = slots
        self._qgroups = qgroups
        self._threads = threads
        self._usages: dict[str, _Usage] = {}
        self._tasks = NamedTasks()
        self._turns = asyncio.Semaphore(_SCANS_AT_ONCE)

    def apply(self, volume: str) -> None:
        """Give the kernel the limit in the volume's record. Blocks."""
        limit = self._slots[volume].limit_bytes
        if limit is not None:
            limit = max(limit - self._usage(volume).uncharged, _GRACE_BYTES)
        btrfs.limit_qgroup(self._slots.tree(volume), limit)

    async def note_clone(self, source: str) -> None:
        """Record that a clone may keep what `source` wrote. The caller holds the source's lock."""
        if not (record := self._slots[source]).sealed:
            charged = self._qgroups.charged(self._usage(source).qgroup)
            await self._slots.update(source, lent_bytes=record.lent_bytes + charged)

    async def measure(self, volume: str) -> int:
        """Return a volume's size, without the pages that are still dirty."""
        size = await self._threads.run(self._measure_if_small, volume)
        if size is None:
            trees = {"/tree": Tree(self._slots.tree(volume))}
            size = int(await run_job(Job(btrfs.referenced_bytes, trees, {"subvolume": "/tree"})))
        return size

    async def estimate(self, volume: str) -> tuple[int | None, bool]:
        """Return the size if it is cheap to find or known, and whether it was measured."""
        return await self._threads.run(self._estimate, volume)

    def over_limit(self, volume: str) -> bool:
        record = self._slots[volume]
        if record.limit_bytes is None or volume in self._tasks:
            return False
        usage = self._usage(volume)
        now = time.monotonic()
        # The most that a scan could give back, or take away.
        doubt = max(usage.uncharged, 0) + record.lent_bytes
        urgent = (
            doubt
            and now >= usage.urgent_at
            and (doubt > record.limit_bytes // 16 or self._held(usage) > record.limit_bytes // 2)
        )
        if urgent or now >= usage.relaxed_at:
            if self._state(volume, usage) != usage.scanned_state:
                self._tasks.start(volume, lambda: self._rescan(volume, usage))
            elif not urgent:
                usage.relaxed_at = now + _RELAXED_SECONDS
        return False

    async def forget(self, volume: str) -> None:
        await self._tasks.stop(volume)
        self._usages.pop(volume, None)

    async def close(self) -> None:
        await self._tasks.close()

    def _usage(self, volume: str) -> _Usage:
        if volume not in self._usages:
            record = self._slots[volume]
            usage = _Usage(
                qgroup=btrfs.subvolume_info(self._slots.tree(volume)).id,
                uncharged=record.size_bytes or 0,
                relaxed_at=time.monotonic() + _RELAXED_SECONDS if record.exact else 0,
            )
            return self._usages.setdefault(volume, usage)
        return self._usages[volume]

    def _held(self, usage: _Usage) -> int:
        qgroup = usage.qgroup
        return usage.uncharged + self._qgroups.charged(qgroup) + self._qgroups.pending(qgroup)

    def _state(self, volume: str, usage: _Usage) -> object:
        """Return a value that changes whenever the volume, or what clones keep of it, does."""
        return btrfs.subvolume_info(self._slots.tree(volume)), self._qgroups.charged(usage.qgroup)

    def _measure_if_small(self, volume: str) -> int | None:
        tree = self._slots.tree(volume)
        if btrfs.metadata_bytes(tree) > _SMALL_METADATA_BYTES:
            return None
        return btrfs.referenced_bytes(str(tree))

    def _estimate(self, volume: str) -> tuple[int | None, bool]:
        record = self._slots[volume]
        size = self._measure_if_small(volume)
        if record.sealed:
            return (record.size_bytes, False) if size is None else (size, True)
        usage = self._usage(volume)
        if size is not None:
            return size + self._qgroups.pending(usage.qgroup), True
        known = record.size_bytes is not None or usage.scanned_state is not None
        return max(self._held(usage), 0) if known else None, False

    async def _rescan(self, volume: str, usage: _Usage) -> None:
        async with self._turns:
            began = time.monotonic()
            await self._threads.run(btrfs.commit, self._slots.directory)
            state = self._state(volume, usage)
            charges = [self._qgroups.charged(usage.qgroup)]
            held = await self.measure(volume)
            if self._state(volume, usage) != state:
                await self._threads.run(btrfs.commit, self._slots.directory)
                charges.append(self._qgroups.charged(usage.qgroup))
        # Under a writer the scan gives only bounds. A figure that is within them stays.
        uncharged = min(max(usage.uncharged, held - max(charges)), held - min(charges))
        async with self._slots.lock(volume):
            # A writer that hides data from the scan gains no more than clones could be keeping.
            usage.uncharged = max(uncharged, -self._slots[volume].lent_bytes)
            await self._threads.run(self.apply, volume)
        now = time.monotonic()
        usage.scanned_state = state
        usage.urgent_at = now + _URGENT_REST * (now - began)
        usage.relaxed_at = now + max(_RELAXED_SECONDS, _RELAXED_REST * (now - began))
