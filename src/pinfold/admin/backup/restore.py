"""Restores a backup into a home, which no server will use until the restore has finished."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

from pinfold.admin.backup import history
from pinfold.admin.backup.contents import CONTENTS, MAX_CONTENTS_BYTES, Contents
from pinfold.admin.backup.format import BackupReader, DamagedError, Manifest
from pinfold.admin.backup.small_files import (
    SET_ASIDE,
    original_settings,
    revoke_again,
    tokens_left_in,
    write_secrets,
    write_settings,
)
from pinfold.admin.home import restoring_path
from pinfold.admin.installation import LOCK_NAME, lock_home, own_mounts
from pinfold.admin.interruption import run_interruptibly
from pinfold.control.catalog import Catalog, Transaction
from pinfold.control.catalog.read_snapshot import FILE_NAME
from pinfold.control.settings import Settings, load_settings, settings_path
from pinfold.control.storage.memories import drop_memory
from pinfold.control.vault import Vault
from pinfold.host import leftovers
from pinfold.host.cancellation import uninterrupted
from pinfold.host.ids import release_id_range
from pinfold.host.storage.disk import sync_filesystem
from pinfold.host.stores import Stores
from pinfold.host.trees.remove import remove_tree
from pinfold.model.errors import ConflictError, PinfoldError, StorageFullError, UnavailableError
from pinfold.model.home import marker_path
from pinfold.model.io.durable import sync_directory
from pinfold.model.records import NEVER, Ending, Reason
from pinfold.model.units import format_size, now_ms

_RESTORED = Reason("restored", "It was running when the backup that was restored here was taken.")
_MADE = (
    "catalog",
    "keys",
    "tokens",
    "network.json",
    "images",
    "volumes.json",
    history.OUTPUT_DIRECTORY,
    history.AUDIT_PATH,
    SET_ASIDE,
)
"""The paths that a restore makes in a home, besides its volumes, its ids and its settings."""
_UPKEEP_S = 1

Show = Callable[[str], None]


async def check_backup(reader: BackupReader, show: Show) -> None:
    """Read the rest of a backup after its manifest and verify it, without restoring anything."""
    contents = await _read_contents(reader)
    names = [FILE_NAME]
    if contents.has_audit_log:
        names.append(history.AUDIT_STREAM)
    if contents.has_output:
        names.append(history.OUTPUT_STREAM)
    names += [each.stream for each in contents.images] + [each.stream for each in contents.volumes]
    for name in names:
        async for _ in reader.stream(name):
            show(f"Checked {format_size(reader.position)}")
    reader.verify()


def require_empty(home: Path) -> None:
    present = set(os.listdir(home)) if home.exists() else set()
    present -= {"lost+found", settings_path(home).name}
    if not marker_path(home).exists():
        if present:
            raise ConflictError(
                f"PINFOLD_HOME is {home}, which holds other things. Point it at an empty directory."
            )
    elif present - {marker_path(home).name, LOCK_NAME, "logs"} and not _is_unfinished(home):
        raise ConflictError(
            f"{home} already has data, which a restore never replaces. Set PINFOLD_HOME to a new "
            "directory, or remove this home first with `pinfold uninstall`."
        )


def restore_backup(home: Path, reader: BackupReader, manifest: Manifest, show: Show) -> list[str]:
    """Restore a backup, and return notes for the operator. Call it as root, before any thread."""
    require_empty(home)
    own_mounts()
    with _taken(home):
        return run_interruptibly(_restore(home, reader, manifest, show))


def _is_unfinished(home: Path) -> bool:
    return restoring_path(home).is_dir()


@contextlib.contextmanager
def _taken(home: Path) -> Iterator[None]:
    """Create, mark and lock the home. After a failure that left no data, remove what this made."""
    made = [each for each in (marker_path(home), home / LOCK_NAME) if not each.exists()]
    is_new = not home.exists()
    home.mkdir(parents=True, exist_ok=True)
    os.chown(home, 0, 0)
    home.chmod(0o755)
    marker_path(home).touch()
    with lock_home(home):
        require_empty(home)  # A server may have come and gone since the first look.
        try:
            yield
        except BaseException:
            if not _is_unfinished(home) and not (home / "catalog").exists():
                for path in reversed(made):
                    path.unlink()
                if is_new:
                    with contextlib.suppress(OSError):
                        home.rmdir()
            raise


async def _restore(home: Path, reader: BackupReader, manifest: Manifest, show: Show) -> list[str]:
    stage = restoring_path(home)
    await _clear(home)
    stage.mkdir(mode=0o700)
    sync_directory(home)
    try:
        contents = await _read_contents(reader)
        config, origin = contents.files.config, Path(manifest.home)
        notes = write_settings(stage, config, home=home, origin=origin)
        settings = load_settings(home if settings_path(home).exists() else stage)
        (home / "catalog").mkdir(mode=0o700)
        await _restore_file(home / "catalog" / FILE_NAME, reader.stream(FILE_NAME))
        if contents.has_audit_log:
            await _restore_file(stage / history.AUDIT_STREAM, reader.stream(history.AUDIT_STREAM))
        if contents.has_output:
            show("Restoring the commands' output")
            await history.unpack_output(home, reader.stream(history.OUTPUT_STREAM))
        await _restore_trees(home, settings, reader, contents, show)
        reader.verify()
        # Before the keys are written, or a home restored in place would be taken for the original.
        still_good = tokens_left_in(origin, contents.files)
        notes += write_secrets(home, contents.files)
        catalog = Catalog(home / "catalog", Vault(home), original_settings(stage))
        with contextlib.closing(catalog):
            await catalog.write(lambda tables: _bring_forward(tables, manifest.created_at))
            notes += await catalog.write(lambda tables: revoke_again(tables, still_good))
        show("Waiting for the disk")
        await asyncio.to_thread(sync_filesystem, home)
    except BaseException:
        await uninterrupted(_clear(home))
        raise
    if contents.has_audit_log:
        (logs := (home / history.AUDIT_PATH).parent).mkdir(mode=0o700, exist_ok=True)
        (stage / history.AUDIT_STREAM).rename(home / history.AUDIT_PATH)
        sync_directory(logs)
    for path in stage.iterdir():
        path.rename(home / path.name)
    sync_directory(home)
    stage.rmdir()
    sync_directory(home)
    return notes


async def _restore_file(path: Path, parts: AsyncIterator[bytes]) -> None:
    path.touch(mode=0o600, exist_ok=False)
    with path.open("wb") as file:
        async for part in parts:
            file.write(part)


async def _read_contents(reader: BackupReader) -> Contents:
    content = bytearray()
    async for part in reader.stream(CONTENTS):
        content += part
        if len(content) > MAX_CONTENTS_BYTES:
            raise DamagedError(f"{CONTENTS} is over {format_size(MAX_CONTENTS_BYTES)}")
    try:
        return Contents.model_validate_json(content)
    except ValueError:
        # pydantic's own words would quote it, and it holds the keys.
        raise DamagedError(f"{CONTENTS} cannot be read") from None


async def _restore_trees(
    home: Path, settings: Settings, reader: BackupReader, contents: Contents, show: Show
) -> None:
    storage = settings.storage
    async with (
        Stores.open(
            home, driver=storage.driver, reserve_bytes=storage.reserve, cache=settings.images.cache
        ) as stores,
        _kept_up(stores),
    ):

        async def parts(name: str, label: str) -> AsyncIterator[bytes]:
            async for part in reader.stream(name):
                if (room := stores.volumes.room()).level == "critical":
                    raise StorageFullError(
                        f"Only {format_size(room.free_bytes)} is free. Use a larger disk."
                    )
                show(f"Restoring {label} ({format_size(reader.position)} read)")
                yield part

        for image in contents.images:
            with _naming(image.label):
                tree = parts(image.stream, image.label)
                made = await stores.images.restore(
                    image.image(), image.layers, tree, earlier=image.earlier
                )
            if made.digest != image.digest:
                raise DamagedError(f"{image.label} has another digest")
        for each in contents.volumes:
            with _naming(each.label):
                tree = parts(each.stream, each.label)
                await stores.restore_volume(each.id, each.kind, tree, earlier=each.earlier)


@contextlib.asynccontextmanager
async def _kept_up(stores: Stores) -> AsyncIterator[None]:
    """Run the storage pool's maintenance during the block, since only that grows the pool."""

    async def maintain() -> None:
        while True:
            await stores.volumes.maintain()
            await asyncio.sleep(_UPKEEP_S)

    task = asyncio.create_task(maintain())
    try:
        yield
    finally:
        task.cancel()


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except DamagedError:
        raise
    except PinfoldError as error:
        raise UnavailableError(f"The restore stopped at {label}. {error.message}") from error


def _bring_forward(tables: Transaction, taken_at: int) -> None:
    """Mark running sessions as stopping, and postpone expiries by the age of the backup."""
    tables.build_cache.delete()  # No backup holds its volumes, nor those of memories.
    for (snapshot_id,) in tables.memories.values("id"):
        drop_memory(tables, snapshot_id)
    for session in tables.sessions.all(tables.sessions.c.volume.is_not(None)):
        if not session.ending:
            saves = tables.sandboxes.one(id=session.sandbox_id).config.persistent
            ending = Ending(_RESTORED, "automatic" if saves else None)
            tables.sessions.update(
                session.id, status="stopping", ending=ending, requested_stop_at=taken_at
            )
    # Otherwise an old backup's snapshots would count as unused, and expire in ten minutes.
    elapsed_ms = max(0, now_ms() - taken_at)
    snapshots, drives = tables.snapshots, tables.drives
    expiring = (snapshots.c.expiration_ms != NEVER) & snapshots.c.volume.is_not(None)
    for key, used_at in snapshots.values("id", "last_used_at", where=expiring):
        snapshots.update(key, last_used_at=used_at + elapsed_ms)
    may_idle = drives.c.idle_expiration_ms != NEVER
    for key, used_at in drives.values("id", "last_used_at", where=may_idle):
        drives.update(key, last_used_at=used_at + elapsed_ms)


async def _clear(home: Path) -> None:
    """Remove what an unfinished restore made, and last the directory that marks it unfinished."""
    if not _is_unfinished(home):
        return
    await leftovers.await_pool_release(home)
    await leftovers.remove_volumes(home)
    for name in _MADE:
        await remove_tree(home / name)
    release_id_range(home)
    await remove_tree(restoring_path(home))
