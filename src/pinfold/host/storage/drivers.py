"""This module chooses a home's storage driver, records the choice, and opens it."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.linux import loop
from pinfold.host.linux.distribution import how_to_install
from pinfold.host.linux.features import has_filesystem
from pinfold.host.storage.background import StorageThreads, explaining_full_disk
from pinfold.host.storage.btrfs import BtrfsStorage
from pinfold.host.storage.btrfs_file import Pool, find_mkfs
from pinfold.host.storage.contract import Storage
from pinfold.host.storage.directory import DirectoryStorage
from pinfold.host.storage.disk import Disk
from pinfold.host.storage.volume_slots import VolumeSlots
from pinfold.model.errors import UnavailableError
from pinfold.model.io.durable import locked, write_durably
from pinfold.model.machine.storage import Driver, DriverChoice, DriverSetting

_log = logging.getLogger(__name__)
_SLOTS = "slots"
FORMAT_VERSION = 1
_FORMAT_FILE = "format.json"


@dataclass(frozen=True, slots=True)
class Format:
    """A format records how a home keeps its volumes. It is fixed once the home has any."""

    driver: Driver
    pool_file: bool = False
    problem: str | None = None
    """Why the driver is not btrfs."""
    fix: str | None = None
    version: int = FORMAT_VERSION


async def open_storage(root: Path, *, driver: DriverSetting, reserve_bytes: int) -> Storage:
    """Open the volumes in `root`, which only one process may have open at a time.

    `auto` takes btrfs where it works: directly if `root` is on btrfs, else in a pool file. Failing
    that it takes directories, and tries again whenever it finds no volumes. Below `reserve_bytes`
    of free space, `room` says `low`.
    """
    disk = Disk(root, reserve_bytes)
    chosen, pool = await asyncio.to_thread(_prepare, disk, driver)
    threads = StorageThreads()
    try:
        slots = VolumeSlots((pool.mount if pool else root) / _SLOTS, threads)
        await slots.load()
        if chosen.driver == "directory":
            return DirectoryStorage(slots, disk, threads)
        return BtrfsStorage(slots, disk, threads, pool)
    except BaseException:
        if pool:
            await threads.run(pool.close)
        threads.close()
        raise


def _prepare(disk: Disk, driver: DriverSetting) -> tuple[Format, Pool | None]:
    root = disk.path
    root.mkdir(0o700, parents=True, exist_ok=True)
    root.chmod(0o700)
    with locked(root):
        chosen = _read_format(root / _FORMAT_FILE)
        if not chosen or (_is_fallback(chosen, driver) and _clear_if_unused(root)):
            chosen = _set_up(disk, driver)
        if _is_fallback(chosen, driver):
            _log.warning("Using the slower directory driver. %s %s", chosen.problem, chosen.fix)
        if driver not in ("auto", chosen.driver):
            raise UnavailableError(
                f"The volumes in {root} use the {chosen.driver} driver, but the settings ask for "
                f"{driver}. Set the driver to 'auto', or export them and import into a new home."
            )
        if not chosen.pool_file:
            return chosen, None
        pool = Pool(disk)
        try:
            pool.open()
        except OSError as error:
            raise UnavailableError(
                f"Cannot mount {pool.image}: {error}. `dmesg` has the kernel's reason. Check that "
                "the disk has free space and, before Linux 6.7, that no copy of it is mounted."
            ) from error
        return chosen, pool


def _is_fallback(chosen: Format, driver: DriverSetting) -> bool:
    return chosen.driver == "directory" and driver != "directory"


def _clear_if_unused(root: Path) -> bool:
    """Remove the directory driver's slots if it has none, and say whether they are gone."""
    with contextlib.suppress(OSError):
        (root / _SLOTS).rmdir()
    return not (root / _SLOTS).exists()


def _set_up(disk: Disk, driver: DriverSetting) -> Format:
    pool = Pool(disk)
    # What is there was made before a crash, or has lost its format file. It is never replaced.
    if pool.image.exists():
        chosen = Format("btrfs", pool_file=True)
    elif (disk.path / _SLOTS).exists():
        raise UnavailableError(
            f"{disk.path} holds volumes but no format.json. Copy {disk.path}.json to that name."
        )
    else:
        chosen = plan_format(disk.path, driver)
        if chosen.driver == "btrfs" and chosen.problem:
            raise UnavailableError(f"The btrfs driver cannot start. {chosen.problem} {chosen.fix}")
        if chosen.pool_file:
            chosen = _make_pool(pool, driver)
        _require_usable(disk.path, chosen)
    content = json.dumps(dataclasses.asdict(chosen), indent=2).encode() + b"\n"
    write_durably(disk.path / _FORMAT_FILE, content)
    write_durably(_public_copy(disk.path), content, mode=0o644)
    return chosen


def _make_pool(pool: Pool, driver: DriverSetting) -> Format:
    try:
        with explaining_full_disk():
            pool.make()
    except OSError as error:
        problem = f"A btrfs pool could not be made: {error}."
        fix = "Allow loop devices and btrfs mounts, or put PINFOLD_HOME on a btrfs filesystem."
        if driver == "btrfs":
            raise UnavailableError(f"{problem} {fix}") from error
        return Format("directory", problem=problem, fix=fix)
    return Format("btrfs", pool_file=True)


def choose_driver(root: Path, driver: DriverSetting = "auto") -> DriverChoice:
    """Say which driver `open_storage` would use. This changes nothing, and needs no root."""
    try:
        recorded = _read_format(root / _FORMAT_FILE)
    except PermissionError:
        recorded = _read_format(_public_copy(root))
    chosen = recorded or plan_format(root, driver)
    _require_usable(root, chosen)
    return DriverChoice(chosen.driver, recorded is not None, chosen.problem, chosen.fix)


def plan_format(root: Path, driver: DriverSetting) -> Format:
    if driver == "directory":
        fix = "Set storage.driver to 'auto'."
        return Format("directory", problem="The directory driver was asked for.", fix=fix)
    if _filesystem_type(root) == "btrfs":
        return Format("btrfs")
    if obstacle := _pool_obstacle():
        return Format("btrfs" if driver == "btrfs" else "directory", driver == "btrfs", *obstacle)
    return Format("btrfs", pool_file=True)


def _require_usable(root: Path, chosen: Format) -> None:
    if chosen.driver == "directory" and _filesystem_type(root) == "overlay":
        raise UnavailableError(
            f"{chosen.problem} The directory driver cannot work on an overlay, such as a "
            f"container's own files. Mount a volume at {root.parent}."
        )


def _public_copy(root: Path) -> Path:
    """Return the path of format.json's copy, for a `pinfold doctor` that cannot enter `root`."""
    return root.with_name(f"{root.name}.json")


def _read_format(path: Path) -> Format | None:
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] > FORMAT_VERSION:
            raise UnavailableError(
                f"{path} says that the volumes have format {fields['version']}, and this Pinfold "
                f"knows only up to {FORMAT_VERSION}. Upgrade Pinfold."
            )
        return Format(**fields)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise UnavailableError(f"{path} is damaged ({error}). Restore it from a backup.") from None


def _pool_obstacle() -> tuple[str, str] | None:
    if not has_filesystem("btrfs"):
        return "This kernel has no btrfs.", "Boot one that has: RHEL's own do not."
    if not loop.is_available():
        return "This kernel has no loop devices.", "Put PINFOLD_HOME on a btrfs filesystem."
    if not find_mkfs():
        return "mkfs.btrfs is not installed.", how_to_install("btrfs-progs")
    return None


def _filesystem_type(path: Path) -> str:
    """Look a path up in the mount table, which works even if it is missing or closed to us."""
    path = Path(os.path.realpath(path))
    kinds = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped, kind, *_ = line.split(b" ")
        kinds[Path(os.fsdecode(escaped.decode("unicode_escape").encode("latin-1")))] = kind.decode()
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), "")
