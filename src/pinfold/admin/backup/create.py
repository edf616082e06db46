"""Takes a backup: snapshots the catalog, copies the volumes in use, then streams everything."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

from pinfold.admin.backup import history
from pinfold.admin.backup.contents import CONTENTS, Contents, list_images, list_volumes
from pinfold.admin.backup.format import BackupWriter, Manifest
from pinfold.admin.backup.small_files import read_small_files
from pinfold.control.catalog import Catalog
from pinfold.control.catalog.migrate import require_known_format
from pinfold.control.catalog.read_snapshot import FILE_NAME, ReadSnapshot
from pinfold.control.settings import Settings
from pinfold.control.storage.archive_parts import PART_BYTES
from pinfold.control.vault import Vault
from pinfold.host import leftovers
from pinfold.host.cancellation import uninterrupted
from pinfold.host.stores import Stores
from pinfold.model.errors import PinfoldError, StorageFullError, UnavailableError
from pinfold.model.records import Session, new_id
from pinfold.model.units import now_ms

_CATALOG = Path("catalog", FILE_NAME)


class BackupSource(Protocol):
    """A source is a home that is being backed up, by its server or by the backup command."""

    home: Path
    settings: Settings
    stores: Stores

    def pinned(self, key: str) -> contextlib.AbstractContextManager[None]:
        """Keep a volume or an image during the block, even if the catalog drops it."""

    def new_volume(self) -> contextlib.AbstractAsyncContextManager[str]:
        """Give an id for a volume that is deleted after the block."""

    def paused(self, session: Session) -> contextlib.AbstractAsyncContextManager[bool]:
        """Freeze a session during the block, and yield whether it will go on running."""


class UnservedSource:
    """This is a locked home with no server. Nothing gets deleted, but sandboxes may be running."""

    def __init__(self, home: Path, settings: Settings, stores: Stores) -> None:
        self.home = home
        self.settings = settings
        self.stores = stores
        self._cgroups = leftovers.sessions(home)

    def pinned(self, key: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def new_volume(self) -> AsyncIterator[str]:
        try:
            yield (volume := new_id("vol"))
        finally:
            await self.stores.volumes.delete(volume)

    @contextlib.asynccontextmanager
    async def paused(self, session: Session) -> AsyncIterator[bool]:
        cgroup = self._cgroups.get(session.id)
        is_microvm = session.engine == "microvm"
        async with cgroup.frozen(may_run_kvm=is_microvm) if cgroup else contextlib.nullcontext():
            yield cgroup is not None


class Sink(Protocol):
    """Receives the bytes of a backup, and a line about each step."""

    async def write(self, data: bytes) -> None: ...

    async def report(self, step: str) -> None: ...


@dataclass(frozen=True, slots=True)
class _Inventory:
    """The inventory lists what the home held at the instant that the backup was taken."""

    manifest: Manifest
    contents: Contents
    sessions: list[Session]
    commands: list[tuple[str, str]]


async def take_backup(source: BackupSource, sink: Sink) -> Manifest:
    """Write a backup to `sink`. The checksum comes last, so a failed backup never verifies."""
    stores = source.stores
    async with contextlib.AsyncExitStack() as held:
        scratch = await held.enter_async_context(stores.scratch())
        await sink.report("Copying the catalog")
        with _fixed_instant(source) as instant:
            inventory = await uninterrupted(
                asyncio.to_thread(_take_inventory, source, instant, scratch)
            )
            contents = inventory.contents
            for each in contents.volumes:
                held.enter_context(source.pinned(each.id))
            for image in contents.images:
                held.enter_context(source.pinned(image.digest))
        copies = await _copy_running(source, inventory, sink, held)

        writer = BackupWriter(sink.write)
        await writer.begin(inventory.manifest)
        await writer.add(CONTENTS, _once(contents.model_dump_json().encode()))
        await writer.add(FILE_NAME, _read(scratch / FILE_NAME))
        if contents.has_audit_log:
            await writer.add(history.AUDIT_STREAM, _read(scratch / history.AUDIT_STREAM))
        await sink.report("Saving the commands' output")
        output = history.pack_output(source.home, inventory.commands)
        await writer.add(history.OUTPUT_STREAM, output)
        for image in contents.images:
            await sink.report(f"Saving {image.label}")
            with _naming(image.label):
                tree = stores.images.export_flat(image.digest, earlier=image.earlier)
                await writer.add(image.stream, tree)
        for each in contents.volumes:
            await sink.report(f"Saving {each.label}")
            with _naming(each.label):
                volume = copies.get(each.id, each.id)
                tree = stores.export_volume(volume, each.kind, earlier=each.earlier)
                await writer.add(each.stream, tree)
        await writer.finish()
    return inventory.manifest


@contextlib.contextmanager
def _fixed_instant(source: BackupSource) -> Iterator[ReadSnapshot]:
    """Give a snapshot of the catalog, and keep every volume and image until the block ends.

    This must stay synchronous: no deletion can then be decided between the snapshot and the pins.
    """
    with (
        contextlib.closing(ReadSnapshot(source.home / _CATALOG)) as instant,
        contextlib.ExitStack() as pins,
    ):
        for key in (*source.stores.volumes.volumes(), *source.stores.images.digests()):
            pins.enter_context(source.pinned(key))
        yield instant


def _take_inventory(source: BackupSource, instant: ReadSnapshot, scratch: Path) -> _Inventory:
    now, stores = now_ms(), source.stores
    require_known_format(instant.format, f"The catalog {source.home / _CATALOG}")
    instant.save(scratch / FILE_NAME)
    # Opening migrates the copy, if no server has run since an upgrade.
    with contextlib.closing(Catalog(scratch, Vault(source.home), source.settings)) as catalog:
        read = catalog.read
        volumes = []
        for each in list_volumes(read):
            if stores.has_files(each.id, each.kind):
                volumes.append(each)
            elif not each.session:
                raise UnavailableError(
                    f"The files of {each.label} are missing from {source.home}, so no backup "
                    "would be whole. Delete it, or restore an earlier backup."
                )
        contents = Contents(
            files=read_small_files(source.home),
            has_audit_log=history.copy_audit_log(source.home, scratch / history.AUDIT_STREAM),
            has_output=True,
            images=list_images(read, stores.images),
            volumes=volumes,
        )
        sessions = read.sessions.all(read.sessions.c.volume.is_not(None))
        manifest = Manifest(
            pinfold=version("pinfold"),
            catalog_format=catalog.format,
            created_at=now,
            home=str(source.home),
            drives=read.drives.count(),
            drive_versions=read.versions.count(),
            snapshots=read.snapshots.count(read.snapshots.c.volume.is_not(None)),
            images=read.images.count(),
            running_sandboxes=len(sessions),
        )
        commands = read.commands.values("sandbox_id", "id")
    return _Inventory(manifest, contents, sessions, commands)


async def _copy_running(
    source: BackupSource, inventory: _Inventory, sink: Sink, held: contextlib.AsyncExitStack
) -> dict[str, str]:
    """Copy each volume that is being written, and map each original's id to its copy's.

    Each sandbox is frozen while its volumes are copied, so that the copies are consistent.
    """
    written: dict[str | None, list[str]] = {}
    for each in inventory.contents.volumes:
        written.setdefault(each.session, []).append(each.id)
    copies = {}
    for session in inventory.sessions:
        if session.id not in written:
            continue
        label = f"the running sandbox {session.project}/{session.sandbox_name}"
        await sink.report(f"Copying {label}")
        with _naming(label, if_full=" A stopped sandbox needs no room for a copy."):
            async with source.paused(session) as goes_on:
                for volume in written[session.id] if goes_on else ():
                    copies[volume] = await held.enter_async_context(source.new_volume())
                    await source.stores.volumes.clone(volume, copies[volume], limit_bytes=None)
    return copies


@contextlib.contextmanager
def _naming(label: str, *, if_full: str = "") -> Iterator[None]:
    try:
        yield
    except PinfoldError as error:
        advice = if_full if isinstance(error, StorageFullError) else ""
        raise UnavailableError(f"The backup stopped at {label}. {error.message}{advice}") from error


async def _once(content: bytes) -> AsyncGenerator[bytes]:
    yield content


async def _read(path: Path) -> AsyncGenerator[bytes]:
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, PART_BYTES):
            yield chunk
