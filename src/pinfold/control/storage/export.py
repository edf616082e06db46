"""Exporting drives and snapshots, and importing them."""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator

from pinfold.control.capacity.quotas import require_storage
from pinfold.control.context import Context
from pinfold.control.monitoring import notices
from pinfold.control.network.policies import checked_policy
from pinfold.control.storage import archive_format
from pinfold.control.storage.archive_format import (
    ArchiveReader,
    DriveManifest,
    ImageManifest,
    SnapshotManifest,
)
from pinfold.control.storage.drives import DriveOptions, Drives
from pinfold.control.storage.images import Images
from pinfold.control.storage.snapshots import Snapshots
from pinfold.model.errors import CapacityError, InvalidRequestError
from pinfold.model.network import Policy, without_secret_rules
from pinfold.model.records import DEFAULT_REGION, Drive, Snapshot, new_id
from pinfold.model.units import now_ms

MAX_TRANSFERS = 8
"""At once, for the whole server. Each has a helper process and some megabytes of buffers."""


class Transfers:
    def __init__(
        self, context: Context, drives: Drives, snapshots: Snapshots, images: Images
    ) -> None:
        self._context = context
        self._host = context.host
        self._drives = drives
        self._snapshots = snapshots
        self._images = images
        self._running = 0

    async def export_drive(
        self, project: str, name: str, number: int | None
    ) -> AsyncGenerator[bytes]:
        drive = self._drives.get(project, name)
        volume = self._drives.version(drive, number).volume
        manifest = DriveManifest(name=drive.name, max_size_bytes=drive.max_size_bytes)
        files = functools.partial(self._host.export_volume, volume, "drive")
        with self._context.reclaimer.pinned(volume):
            async with (
                self._turn(),
                contextlib.aclosing(archive_format.write(manifest, {"files": files})) as chunks,
            ):
                async for chunk in chunks:
                    yield chunk

    async def export_snapshot(self, project: str, snapshot_id: str) -> AsyncGenerator[bytes]:
        snapshot = self._snapshots.usable(project, self._snapshots.get(project, snapshot_id).id)
        assert snapshot.volume
        image = self._host.images.get(snapshot.image_digest)
        described = ImageManifest(
            name=snapshot.image_name,
            digest=image.digest,
            user=image.user,
            env=dict(image.env),
            cwd=image.cwd,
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
        pinned = self._context.reclaimer.pinned
        with pinned(snapshot.volume), pinned(image.digest):
            async with (
                self._turn(),
                contextlib.aclosing(archive_format.write(manifest, trees)) as chunks,
            ):
                async for chunk in chunks:
                    yield chunk

    async def import_drive(self, project: str, name: str, source: AsyncIterable[bytes]) -> Drive:
        context, most = self._context, self._context.settings.limits.drive_size
        context.require_room()
        require_storage(context, project)
        self._drives.draft(project, name, DriveOptions())  # Refused now, not after the upload.
        archive = ArchiveReader(source, max_bytes=2 * most)
        async with self._turn(), context.reclaimer.new_volume() as volume:
            if not isinstance(manifest := await archive.manifest(), DriveManifest):
                raise InvalidRequestError(
                    "body: this is a snapshot. Use `pinfold snapshot import`."
                )
            limit = min(manifest.max_size_bytes, most)
            # A drive can be past its limit, as after that was lowered, and must still move whole.
            await self._host.import_volume(volume, "drive", self._guarded(archive, "files"), most)
            await archive.verify()
            await self._host.volumes.seal(volume)
            size = await self._host.volumes.size(volume)
            async with context.drive_locks.hold(project, name):
                drive = self._drives.draft(project, name, DriveOptions(max_size_bytes=limit))
                return await self._drives.add(drive, volume, size, "import", None)

    async def import_snapshot(self, project: str, source: AsyncIterable[bytes]) -> Snapshot:
        context, limits = self._context, self._context.settings.limits
        context.require_room()
        require_storage(context, project)
        archive = ArchiveReader(source, max_bytes=2 * (limits.image + limits.disk))
        async with (
            self._turn(),
            context.reclaimer.image_arriving(),
            context.reclaimer.new_volume() as volume,
        ):
            if not isinstance(manifest := await archive.manifest(), SnapshotManifest):
                raise InvalidRequestError("body: this is a drive. Use `pinfold drive import`.")
            network = self._imported_policy(manifest.network)
            digest = await self._import_image(project, manifest.image, archive)
            layer = self._guarded(archive, "layer")
            await self._host.import_volume(volume, "layer", layer, limits.disk)
            await archive.verify()
            await self._host.volumes.seal(volume)
            now = now_ms()
            snapshot = Snapshot(
                id=new_id("snap"),
                project=project,
                sandbox_id=None,
                sandbox_name=None,
                session_id="",
                parent_id=None,
                method="imported",
                region=DEFAULT_REGION,
                image_name=manifest.image.name,
                image_digest=digest,
                volume=volume,
                size_bytes=await self._host.volumes.size(volume),
                expiration_ms=context.settings.retention.snapshots,
                created_at=now,
                updated_at=now,
                last_used_at=now,
                engine=manifest.engine,
                network=network,
            )
            await context.catalog.write(lambda tables: tables.snapshots.insert(snapshot))
        context.events.publish(notices.of_snapshot("snapshot.created", snapshot))
        return snapshot

    def _imported_policy(self, policy: Policy | None) -> Policy | None:
        """Anyone may have written an archive, so its policy may only narrow the default one."""
        if policy is None or self._context.settings.network.default_policy != "allow-all":
            return None
        return checked_policy(without_secret_rules(policy))

    async def _import_image(
        self, project: str, image: ImageManifest, archive: ArchiveReader
    ) -> str:
        tree = self._guarded(archive, "image")
        # Only among those that the project may use: a digest is a claim, not proof of having it.
        if any(each.image.digest == image.digest for each in self._images.visible_to(project)):
            async for _ in tree:
                pass
            return image.digest
        added = await self._host.images.import_flat(
            tree, user=image.user, env=image.env, cwd=image.cwd
        )
        return added.digest

    async def _guarded(self, archive: ArchiveReader, name: str) -> AsyncIterator[bytes]:
        async for part in archive.tree(name):
            self._context.require_room()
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
