"""Backups and restores reach a home's images and volumes through this module."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.ids import IdRange, claim_id_range
from pinfold.host.images.scratch import scratch_directory
from pinfold.host.images.store import ImageStore
from pinfold.host.machine import TREES, Host, VolumeKind
from pinfold.host.storage import Storage
from pinfold.host.storage.drivers import open_storage
from pinfold.host.trees.archive import UNLIMITED_BYTES, export_tree, restore_tree
from pinfold.model.machine.storage import DriverSetting


@dataclass(frozen=True, slots=True)
class Stores:
    """Holds a home's images and volumes, which can be opened without its engines or network."""

    images: ImageStore
    volumes: Storage
    _ids: IdRange

    @classmethod
    def of(cls, home: Path, host: Host) -> "Stores":
        return cls(host.images, host.volumes, claim_id_range(home))

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, home: Path, *, driver: DriverSetting, reserve_bytes: int, cache: Path
    ) -> AsyncIterator["Stores"]:
        """Open the stores. The caller must hold the home's lock, in its own mount namespace."""
        ids = claim_id_range(home)
        images = ImageStore(home / "images", ids, cache=cache, max_bytes=UNLIMITED_BYTES)
        volumes = await open_storage(home / "volumes", driver=driver, reserve_bytes=reserve_bytes)
        try:
            yield cls(images, volumes, ids)
        finally:
            await volumes.close()

    def scratch(self) -> contextlib.AbstractAsyncContextManager[Path]:
        """Make a directory for root alone. The next start removes it if this process dies."""
        return scratch_directory(self.images.work)

    def has_files(self, volume: str, kind: VolumeKind) -> bool:
        """Say whether a volume has its tree. A crash can lose one that was never synced."""
        return self._tree(volume, kind).is_dir()

    def export_volume(
        self, volume: str, kind: VolumeKind, *, earlier: str | None
    ) -> AsyncGenerator[bytes]:
        behind = self._tree(earlier, kind) if earlier else None
        # A drive counts as a layer too, since a sandbox can keep an overlay's layers on one.
        return export_tree(
            self._tree(volume, kind), self._ids, layer=True, earlier=behind, brief=True
        )

    async def restore_volume(
        self, volume: str, kind: VolumeKind, source: AsyncIterable[bytes], *, earlier: str | None
    ) -> None:
        """Create a sealed volume from an archive that `export_volume` wrote."""
        await self.volumes.create(volume, limit_bytes=UNLIMITED_BYTES)
        (tree := self._tree(volume, kind)).mkdir()
        behind = self._tree(earlier, kind) if earlier else None
        await restore_tree(tree, self._ids, source, layer=True, earlier=behind)
        await self.volumes.seal(volume)
        # An estimate would miss shared data, and the next writer's limit starts from this size.
        await self.volumes.size(volume, exact=True)

    def _tree(self, volume: str, kind: VolumeKind) -> Path:
        return self.volumes.path(volume) / TREES[kind]
