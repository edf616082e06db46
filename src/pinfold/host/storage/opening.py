"""Set up a home's storage on first use, and open it."""

import asyncio
import logging
from pathlib import Path

from pinfold.host.linux.files import locked
from pinfold.host.storage.btrfs import BtrfsStorage
from pinfold.host.storage.choice import Format, plan_format, read_format, write_format
from pinfold.host.storage.contract import Storage
from pinfold.host.storage.directory import DirectoryStorage
from pinfold.host.storage.disk import Disk
from pinfold.host.storage.pool import Pool
from pinfold.host.storage.volume_slots import Shelf
from pinfold.host.storage.work import Threads, explaining_full_disk
from pinfold.model.errors import UnavailableError
from pinfold.model.storage import DriverSetting

_log = logging.getLogger(__name__)
_SLOTS = "slots"


async def open_storage(root: Path, *, driver: DriverSetting, reserve_bytes: int) -> Storage:
    """The volumes in `root`, which only one process may have open at a time.

    The first use fixes the driver. `auto` takes btrfs where it works: directly if `root` is on
    btrfs, else in a pool file. Below `reserve_bytes` of free space, `room` says `low`.
    """
    disk = Disk(root, reserve_bytes)
    chosen, pool = await asyncio.to_thread(_prepare, disk, driver)
    threads = Threads()
    try:
        shelf = Shelf((pool.mount if pool else root) / _SLOTS, threads)
        await shelf.load()
        if chosen.driver == "directory":
            return DirectoryStorage(shelf, disk, threads)
        return BtrfsStorage(shelf, disk, threads, pool)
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
        chosen = read_format(root) or _set_up(disk, driver)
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
    write_format(disk.path, chosen)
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
        _log.warning("%s Using the directory driver.", problem)
        return Format("directory", problem=problem, fix=fix)
    return Format("btrfs", pool_file=True)
