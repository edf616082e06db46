"""Drives, snapshots and images leave and enter the server as archives."""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from dataclasses import dataclass

from pinfold.control.capacity.quotas import Quotas, require_disk_space
from pinfold.control.catalog import Catalog, Transaction
from pinfold.control.events import notices
from pinfold.control.network.policies import checked_policy
from pinfold.control.settings import Settings
from pinfold.control.storage import archive_format
from pinfold.control.storage.archive_format import (
    ArchiveReader,
    DriveManifest,
    ImageManifest,
    SnapshotManifest,
)
from pinfold.control.storage.drives import DriveOptions, Drives
from pinfold.control.storage.images import Images
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.storage.snapshots import Snapshots
from pinfold.host.images.tools import Wiring
from pinfold.host.machine import Host
from pinfold.model.egress.policy import Policy, without_secret_rules
from pinfold.model.errors import CapacityError, InvalidRequestError
from pinfold.model.machine.images import Progress
from pinfold.model.records import DEFAULT_REGION, Drive, Snapshot, new_id
from pinfold.model.units import now_ms

MAX_TRANSFERS = 8
"""The most exports, pushes and imports at once. Each has a helper and megabytes of buffers."""


@dataclass(slots=True)
class Archives:
    """Exports drives, snapshots and images as archives, and imports the first two."""

    _settings: Settings
    _catalog: Catalog
    _host: Host
    _reclaimer: Reclaimer
    _quotas: Quotas
    _images: Images
    _snapshots: Snapshots
    _drives: Drives
    _running: int = 0

    async def export_drive(
        self, project: str, name: str, number: int | None
    ) -> AsyncGenerator[bytes]:
        drive = self._drives.get(project, name)
        manifest = DriveManifest(name=drive.name, max_size_bytes=drive.max_size_bytes)
        async with self._drives.pinned(drive, number) as version, self._turn():
            trees = {"files": functools.partial(self._host.export_volume, version.volume, "drive")}
            async with contextlib.aclosing(archive_format.write(manifest, trees)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def export_snapshot(self, project: str, snapshot_id: str) -> AsyncGenerator[bytes]:
        self._snapshots.get(project, snapshot_id)  # Raises 404 if it never existed.
        async with self._snapshots.pinned(project, snapshot_id) as snapshot, self._turn():
            assert snapshot.volume
            image = self._host.images.get(snapshot.image_digest)
            described = ImageManifest(
                name=snapshot.image_name,
                digest=image.digest,
                user=image.user,
                env=dict(image.env),
                cwd=image.cwd,
                config=image.config.to_oci(),
                author=image.config.author,
            )
            manifest = SnapshotManifest(
                id=snapshot.id,
                image=described,
                engine=snapshot.engine,
                network=snapshot.network and without_secret_rules(snapshot.network),
            )
            trees = {
                "image": functools.partial(self._host.images.export_flat, image.digest),
                "layer": functools.partial(self._host.export_volume, snapshot.volume, "layer"),
            }
            async with contextlib.aclosing(archive_format.write(manifest, trees)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def export_image(self, project: str, name: str) -> AsyncGenerator[bytes]:
        async with self._images.pinned(project, name) as image, self._turn():
            archive = self._host.images.export_archive(image.digest, image.name)
            async with contextlib.aclosing(archive) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def push_image(
        self,
        project: str,
        name: str,
        reference: str,
        progress: Progress,
        credentials: tuple[str, str] | None,
        wiring: Wiring | None,
    ) -> str:
        """Send an image to a registry, and return its digest there."""
        require_disk_space(self._host.volumes)
        async with self._images.pinned(project, name) as image, self._turn():
            store = self._host.images
            return await store.push(
                image.digest, reference, progress, credentials=credentials, wiring=wiring
            )

    async def import_drive(self, project: str, name: str, source: AsyncIterable[bytes]) -> Drive:
        most = self._settings.limits.drive_size
        require_disk_space(self._host.volumes)
        self._quotas.require_storage(project)
        self._drives.draft(project, name, DriveOptions())  # Refused now, not after the upload.
        archive = ArchiveReader(source, max_bytes=2 * most)
        async with self._turn(), self._reclaimer.new_volume() as volume:
            if not isinstance(manifest := await archive.manifest(), DriveManifest):
                raise InvalidRequestError(
                    "body: this is a snapshot. Use `pinfold snapshot import`."
                )
            options = DriveOptions(max_size_bytes=min(manifest.max_size_bytes, most))
            # A drive can be past its limit, as after that was lowered, and must still move whole.
            await self._host.import_volume(volume, "drive", self._guarded(archive, "files"), most)
            await archive.verify()
            await self._host.volumes.seal(volume)
            size = await self._host.volumes.size(volume)
            return await self._drives.add_imported(project, name, options, volume, size)

    async def import_snapshot(self, project: str, source: AsyncIterable[bytes]) -> Snapshot:
        limits = self._settings.limits
        require_disk_space(self._host.volumes)
        self._quotas.require_storage(project)
        archive = ArchiveReader(source, max_bytes=2 * (limits.image + limits.disk))
        async with self._turn(), self._images.arriving(), self._reclaimer.new_volume() as volume:
            if not isinstance(manifest := await archive.manifest(), SnapshotManifest):
                raise InvalidRequestError("body: this is a drive. Use `pinfold drive import`.")
            network = self._imported_policy(manifest.network)
            digest = await self._import_image(project, manifest.image, archive)
            layer = self._guarded(archive, "layer")
            await self._host.import_volume(volume, "layer", layer, limits.disk)
            await archive.verify()
            await self._host.volumes.seal(volume)
            snapshot_id, now = new_id("snap"), now_ms()
            snapshot = Snapshot(
                id=snapshot_id,
                project=project,
                sandbox_id=None,
                sandbox_name=None,
                session_id="",
                parent_id=None,
                root_id=snapshot_id,
                method="imported",
                region=DEFAULT_REGION,
                image_name=manifest.image.name,
                image_digest=digest,
                volume=volume,
                size_bytes=await self._host.volumes.size(volume),
                expiration_ms=self._settings.retention.snapshots,
                created_at=now,
                updated_at=now,
                last_used_at=now,
                engine=manifest.engine,
                network=network,
            )

            def insert(tables: Transaction) -> Snapshot:
                tables.notices.append(notices.of_snapshot("snapshot.created", snapshot))
                return tables.snapshots.insert(snapshot)

            return await self._catalog.write(insert)

    def _imported_policy(self, policy: Policy | None) -> Policy | None:
        """Return an archive's untrusted policy, or None unless the default policy is allow-all.

        Only under that default is the archive's policy sure to allow nothing more.
        """
        if policy is None or self._settings.network.default_policy != "allow-all":
            return None
        return checked_policy(without_secret_rules(policy))

    async def _import_image(
        self, project: str, image: ImageManifest, archive: ArchiveReader
    ) -> str:
        tree = self._guarded(archive, "image")
        # Only the project's own images are reused: a digest is a claim, not proof of having it.
        if any(each.image.digest == image.digest for each in self._images.visible_to(project)):
            async for _ in tree:
                pass
            return image.digest
        added = await self._host.images.import_flat(tree, image.stated())
        return added.digest

    async def _guarded(self, archive: ArchiveReader, name: str) -> AsyncIterator[bytes]:
        async for part in archive.tree(name):
            require_disk_space(self._host.volumes)
            yield part

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        if self._running >= MAX_TRANSFERS:
            raise CapacityError(
                f"{MAX_TRANSFERS} exports and imports are running. Try again later."
            )
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
