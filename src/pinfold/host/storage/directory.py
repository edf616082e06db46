"""In the directory driver a volume is a plain directory, and a clone is a copy."""

import contextlib
from pathlib import Path

from pinfold.host.storage.background import StorageThreads
from pinfold.host.storage.contract import HoldStill
from pinfold.host.storage.disk import Disk, sync_filesystem
from pinfold.host.storage.measured_limits import MeasuredLimits
from pinfold.host.storage.volume_slots import VolumeRecord, VolumeSlots
from pinfold.host.trees.copy import copy_tree
from pinfold.host.trees.measure import measure_tree
from pinfold.host.trees.remove import remove_tree
from pinfold.model.errors import NotFoundError
from pinfold.model.io.durable import sync_directory
from pinfold.model.machine.storage import Room, StorageReport

_COST = (
    "Each resume, fork and drive version copies every file, a running sandbox is frozen while it "
    "is copied, and a session that passes a size limit is stopped soon after, not refused."
)


class DirectoryStorage:
    """Implements `Storage` on any filesystem, at the cost of copying every file for a clone."""

    clones_share_data = False

    def __init__(self, slots: VolumeSlots, disk: Disk, threads: StorageThreads) -> None:
        self._slots = slots
        self._disk = disk
        self._threads = threads
        self._limits = MeasuredLimits(slots)

    def path(self, volume: str) -> Path:
        return self._slots.tree(volume)

    def volumes(self) -> list[str]:
        return self._slots.volumes()

    async def create(self, volume: str, *, limit_bytes: int) -> None:
        record = VolumeRecord(limit_bytes=limit_bytes, size_bytes=0, exact=True)
        async with self._slots.adding(volume, record, undo=self._remove):
            await self._threads.run(self._make, volume, record, self.path(volume))

    async def clone(
        self,
        source: str,
        volume: str,
        *,
        limit_bytes: int | None,
        hold_still: HoldStill | None = None,
    ) -> None:
        origin = self._slots.finished(source)
        record = VolumeRecord(sealed=limit_bytes is None, limit_bytes=limit_bytes)
        draft = self._aside(volume)
        async with self._slots.adding(volume, record, undo=self._remove):
            await self._threads.run(self._make, volume, record, draft)
            async with (hold_still or contextlib.nullcontext)():
                await copy_tree(self.path(source), draft, spare_bytes=self._disk.critical_bytes)
            if source not in self._slots:
                raise NotFoundError(f"The volume {source!r} was deleted while it was copied.")
            size = origin.size_bytes if origin.sealed else await measure_tree(draft)
            await self._slots.update(volume, size_bytes=size, exact=size is not None)
            await self._threads.run(self._publish, volume)

    async def seal(self, volume: str) -> None:
        async with self._slots.lock(volume):
            if not self._slots[volume].sealed:
                await self._threads.run(sync_filesystem, self.path(volume))
                size = await measure_tree(self.path(volume))
                await self._slots.update(
                    volume, sealed=True, limit_bytes=None, size_bytes=size, exact=True
                )
                await self._limits.forget(volume)
            await self._threads.run(sync_directory, self._slots.slot(volume))

    async def is_untouched(self, volume: str, source: str) -> None:
        """Return None, since a directory keeps no record of changes below it."""

    async def divergence(self, first: str, second: str) -> None:
        """Return None, since a copy shares no history with its source."""

    async def delete(self, volume: str) -> None:
        async with self._slots.lock(volume):
            await self._remove(volume)

    async def size(self, volume: str, *, exact: bool = False) -> int:
        record = self._slots[volume]
        if record.sealed and record.size_bytes is not None:
            return record.size_bytes
        return await measure_tree(self.path(volume))

    async def set_limit(self, volume: str, limit_bytes: int) -> None:
        async with self._slots.lock(volume):
            await self._slots.set_limit(volume, limit_bytes)

    async def over_limit(self, volume: str) -> bool:
        return volume in self._slots and self._limits.over_limit(volume)

    async def maintain(self) -> None:
        """Do nothing, since the filesystem takes freed space back by itself."""

    def room(self) -> Room:
        return self._disk.room()

    def report(self) -> StorageReport:
        return StorageReport(
            driver="directory",
            location=str(self._slots.directory),
            used_bytes=self._slots.known_bytes(),
            free_bytes=self.room().free_bytes,
            kernel_limits=False,
            cost=_COST,
        )

    async def close(self) -> None:
        await self._limits.close()
        self._threads.close()

    def _aside(self, volume: str) -> Path:
        """Return where a volume's tree is while it is being copied or removed."""
        return self._slots.slot(volume) / "partial"

    def _make(self, volume: str, record: VolumeRecord, tree: Path) -> None:
        self._slots.make_slot(volume, record)
        tree.mkdir(0o755)

    def _publish(self, volume: str) -> None:
        sync_filesystem(self._aside(volume))
        self._aside(volume).rename(self.path(volume))
        sync_directory(self._slots.slot(volume))

    async def _remove(self, volume: str) -> None:
        sealed = volume in self._slots and self._slots[volume].sealed
        self._slots.drop(volume)
        await self._limits.forget(volume)
        await self._threads.run(self._withdraw, volume, sealed)
        await remove_tree(self._slots.slot(volume))

    def _withdraw(self, volume: str, sealed: bool) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.path(volume).rename(self._aside(volume))
            # Journals keep the rename ahead of the removals. Saved work does not rely on that.
            if sealed:
                sync_directory(self._slots.slot(volume))
