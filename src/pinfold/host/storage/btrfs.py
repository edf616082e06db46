"""In the btrfs driver a volume is a subvolume, and a clone is a snapshot."""

import contextlib
import dataclasses
from pathlib import Path

from pinfold.host.linux import btrfs
from pinfold.host.storage.ancestry import find_divergence, record_ancestry
from pinfold.host.storage.background import StorageThreads
from pinfold.host.storage.btrfs_file import Pool
from pinfold.host.storage.contract import HoldStill
from pinfold.host.storage.disk import Disk, sync_filesystem, used_bytes
from pinfold.host.storage.maintenance import Maintenance
from pinfold.host.storage.measured_limits import MeasuredLimits
from pinfold.host.storage.quota_limits import QuotaLimits, find_simple_qgroups
from pinfold.host.storage.volume_slots import VolumeRecord, VolumeSlots
from pinfold.model.errors import StorageFullError
from pinfold.model.machine.storage import Room, StorageReport
from pinfold.model.units import MIB

_FLUSH_FIRST_BYTES = 16 * MIB
_COST = "Snapshots, forks and drive versions take milliseconds and share their data"
_BY_KERNEL = "a write past a size limit is refused."
_BY_MEASURING = (
    "a session that passes a size limit is stopped soon after, not refused, because simple quotas "
    "are off (they need Linux 6.7 and, on your own filesystem, `btrfs quota enable --simple`)."
)
_FAILED = "A write error made the pool read-only: free disk space, stop all sandboxes, restart."


class BtrfsStorage:
    """Implements `Storage` on btrfs. On the user's own btrfs, it changes no filesystem setting."""

    clones_share_data = True

    def __init__(
        self, slots: VolumeSlots, disk: Disk, threads: StorageThreads, pool: Pool | None
    ) -> None:
        self._slots = slots
        self._threads = threads
        self._pool = pool
        self._space = pool or disk
        self._qgroups = qgroups = find_simple_qgroups(slots.directory)
        self._limits = QuotaLimits(slots, qgroups, threads) if qgroups else MeasuredLimits(slots)
        self._maintenance = Maintenance(slots.directory, pool, self._qgroups, threads)
        self._closed = False

    def path(self, volume: str) -> Path:
        return self._slots.tree(volume)

    def volumes(self) -> list[str]:
        return self._slots.volumes()

    async def create(self, volume: str, *, limit_bytes: int) -> None:
        record = VolumeRecord(limit_bytes=limit_bytes, size_bytes=0, exact=True)
        async with self._slots.adding(volume, record, undo=self._remove):
            await self._threads.run(self._create, volume, record)

    async def clone(
        self,
        source: str,
        volume: str,
        *,
        limit_bytes: int | None,
        hold_still: HoldStill | None = None,
    ) -> None:
        origin = self._slots.finished(source)
        if origin.sealed and limit_bytes and not origin.exact:
            # So near the limit, an estimate could refuse the first writes.
            await self.size(source, exact=await self.size(source) > limit_bytes * 3 // 4)
            origin = self._slots[source]
        record = VolumeRecord(sealed=limit_bytes is None, limit_bytes=limit_bytes)
        if origin.sealed:
            record = dataclasses.replace(record, size_bytes=origin.size_bytes, exact=origin.exact)
        async with self._slots.adding(volume, record, undo=self._remove):
            if origin.sealed:
                await self._threads.run(self._clone_sealed, source, volume, record)
                return
            await self._threads.run(self._prepare_clone, source, volume, record, bool(hold_still))
            async with (hold_still or contextlib.nullcontext)():
                await self._threads.run(self._snapshot, source, volume, record)
            await self._size_clone(source, volume)
            if not record.sealed:
                await self._threads.run(self._limits.apply, volume)

    async def seal(self, volume: str) -> None:
        async with self._slots.lock(volume):
            try:
                await self._seal(volume)
            except StorageFullError:
                if not self._pool:
                    raise
                await self._threads.run(self._pool.grow_into_margin)
                await self._seal(volume)

    async def is_untouched(self, volume: str, source: str) -> bool:
        clone = await self._threads.run(btrfs.subvolume_info, self.path(volume))
        origin = await self._threads.run(btrfs.subvolume_info, self.path(source))
        # Cloning commits, so the least change to the clone falls in a later transaction.
        unchanged = clone.changed_transaction == origin.changed_transaction
        return unchanged and clone.parent_uuid == origin.uuid

    async def divergence(self, first: str, second: str) -> int | None:
        # Until a volume is sealed, its latest changes may be only in memory.
        if not (self._slots[first].sealed and self._slots[second].sealed):
            return None
        return await self._threads.run(find_divergence, self.path(first), self.path(second))

    async def delete(self, volume: str) -> None:
        async with self._slots.lock(volume):
            await self._remove(volume)

    async def size(self, volume: str, *, exact: bool = False) -> int:
        record = self._slots.finished(volume)
        size = record.size_bytes
        if record.sealed:
            if size is None or (exact and not record.exact):
                size = await self._limits.measure(volume)
                async with self._slots.lock(volume):
                    await self._slots.update(volume, size_bytes=size, exact=True)
            return size
        if not exact and (size := (await self._limits.estimate(volume))[0]) is not None:
            return size
        await self._threads.run(sync_filesystem, self.path(volume))
        return await self._limits.measure(volume)

    async def set_limit(self, volume: str, limit_bytes: int) -> None:
        async with self._slots.lock(volume):
            await self._slots.set_limit(volume, limit_bytes)
            await self._threads.run(self._limits.apply, volume)

    async def over_limit(self, volume: str) -> bool:
        return volume in self._slots and self._limits.over_limit(volume)

    async def maintain(self) -> None:
        await self._maintenance.run(space_is_short=self.room().level != "ok")

    def room(self) -> Room:
        return self._space.room()

    def report(self) -> StorageReport:
        pool, by_kernel = self._pool, self._qgroups is not None
        cost = f"{_COST}; {_BY_KERNEL if by_kernel else _BY_MEASURING}"
        return StorageReport(
            driver="btrfs",
            location=str(pool.image if pool else self._slots.directory),
            used_bytes=used_bytes(pool.mount) if pool else self._slots.known_bytes(),
            free_bytes=self.room().free_bytes,
            kernel_limits=by_kernel,
            cost=_FAILED if pool and pool.has_failed() else cost,
        )

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        await self._limits.close()
        await self._maintenance.close()
        if self._pool:
            await self._threads.run(self._pool.close)
        self._threads.close()

    def _create(self, volume: str, record: VolumeRecord) -> None:
        self._slots.make_slot(volume, record)
        btrfs.create_subvolume(self.path(volume))
        self._limits.apply(volume)

    def _clone_sealed(self, source: str, volume: str, record: VolumeRecord) -> None:
        self._prepare_clone(source, volume, record, live=False)
        self._snapshot(source, volume, record)
        if not record.sealed:
            self._limits.apply(volume)

    def _prepare_clone(self, source: str, volume: str, record: VolumeRecord, live: bool) -> None:
        self._slots.make_slot(volume, record)
        record_ancestry(self.path(source), self.path(volume))
        # Flush dirty data now, to shorten the time for which the writer is frozen.
        if live and self._qgroups:
            dirty = self._qgroups.pending(btrfs.subvolume_info(self.path(source)).id)
            if dirty > _FLUSH_FIRST_BYTES:
                sync_filesystem(self.path(source))

    def _snapshot(self, source: str, volume: str, record: VolumeRecord) -> None:
        btrfs.snapshot(self.path(source), self.path(volume), read_only=record.sealed)

    async def _size_clone(self, source: str, volume: str) -> None:
        """Record the size of a clone of a writable volume, and that the two share data."""
        size, exact = await self._limits.estimate(volume)
        async with self._slots.lock(source):
            if source in self._slots:
                if not exact:
                    size, _ = await self._limits.estimate(source)
                await self._limits.note_clone(source)
        await self._limits.forget(volume)
        await self._slots.update(volume, size_bytes=size, exact=exact)

    async def _seal(self, volume: str) -> None:
        if not self._slots[volume].sealed:
            await self._threads.run(sync_filesystem, self.path(volume))
            size, exact = await self._limits.estimate(volume)
            await self._slots.update(
                volume, sealed=True, limit_bytes=None, size_bytes=size, exact=exact
            )
            await self._limits.forget(volume)
        await self._threads.run(self._make_read_only, volume)

    def _make_read_only(self, volume: str) -> None:
        # Lifts the limit, which would refuse even this change to a full volume.
        self._limits.apply(volume)
        btrfs.make_read_only(self.path(volume))

    async def _remove(self, volume: str) -> None:
        self._slots.drop(volume)
        await self._limits.forget(volume)
        await self._threads.run(self._destroy, volume)
        self._maintenance.note_deletion()

    def _destroy(self, volume: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self._qgroups:
                self._qgroups.retire(btrfs.subvolume_info(self.path(volume)).id)
            btrfs.destroy_subvolume(self.path(volume))
        with contextlib.suppress(FileNotFoundError):
            self._slots.slot(volume).rmdir()
