"""Removes a home from the machine, with everything in it."""

import contextlib
import os
import sqlite3
import stat
from dataclasses import dataclass
from pathlib import Path

from pinfold.admin.installation import LOCK_NAME
from pinfold.control.catalog.read_snapshot import FILE_NAME
from pinfold.control.settings import load_settings
from pinfold.host import leftovers
from pinfold.host.engines.container.staging import STAGING
from pinfold.host.ids import as_last_home, other_homes, release_id_range
from pinfold.host.trees.remove import remove_tree
from pinfold.model.errors import ConflictError, NotFoundError, PinfoldError
from pinfold.model.home import marker_path

_CACHED = ("layers", "microvm", "criu")
"""The entries of `images.cache` that are Pinfold's. That directory may hold other things too."""
_COUNTS = """SELECT
    (SELECT count(*) FROM drives),
    (SELECT count(*) FROM drive_versions),
    (SELECT count(*) FROM snapshots WHERE volume NOT NULL),
    (SELECT count(*) FROM sandboxes),
    (SELECT count(*) FROM sessions WHERE volume NOT NULL),
    (SELECT count(*) FROM images)"""


@dataclass(frozen=True, slots=True)
class Counts:
    """The counts say how many things of each kind a home holds."""

    drives: int = 0
    drive_versions: int = 0
    snapshots: int = 0
    sandboxes: int = 0
    running_sandboxes: int = 0
    images: int = 0


@dataclass(frozen=True, slots=True)
class UninstallPlan:
    """The plan lists what an uninstall will remove, so that the user can confirm it."""

    home: Path
    counts: Counts | None
    """What the home holds, or None if the catalog cannot be read."""
    entries: list[str]
    links: dict[str, str]
    """The entries that are symlinks, with their targets. The targets are not removed."""
    cache: Path | None
    """The image cache's directory, or None if the settings cannot be read."""
    other_homes: list[Path]


def plan_removal(home: Path) -> UninstallPlan:
    """List what would be removed. Raises for a non-home, a hard-linked copy, or a home that
    contains a mount or another home."""
    marker = marker_path(home)
    if not (os.path.lexists(marker) and stat.S_ISREG(marker.lstat().st_mode)):
        found = f"has no file {marker.name}" if home.exists() else "does not exist"
        raise NotFoundError(
            f"{home} is not a Pinfold home: it {found}. Nothing was removed. Check PINFOLD_HOME."
        )
    if (lock := home / LOCK_NAME).exists() and lock.stat().st_nlink > 1:
        raise ConflictError(
            f"{lock} is hard-linked with a copy of this home, so their servers cannot be told "
            "apart. Delete the copy with rm; nothing was removed."
        )
    if mounts := leftovers.mounts_below(home):
        raise ConflictError(f"{mounts[0]} is a mount in the home. Unmount it; nothing was removed.")
    others = other_homes(home)
    if inside := [each for each in others if each.is_relative_to(home)]:
        raise ConflictError(
            f"Another home, {inside[0]}, lies inside this one. Uninstall it first; nothing was "
            "removed."
        )
    entries = sorted(home.iterdir())
    links = {each.name: os.readlink(each) for each in entries if each.is_symlink()}
    try:
        cache = load_settings(home).images.cache
    except PinfoldError:
        cache = None
    return UninstallPlan(home, _count(home), [each.name for each in entries], links, cache, others)


async def remove_home(plan: UninstallPlan) -> bool:
    """Kill the home's processes and delete all its data. The caller must hold its lock.

    Return whether it was the last home, in which case the files that homes share are deleted too.
    If it is cut short, what is left is still a home, and this can be called again.
    """
    home = plan.home
    await leftovers.end_processes(home)
    await leftovers.await_pool_release(home)
    # The catalog goes first, so that no server finds names whose data is gone.
    await remove_tree(home / "catalog")
    await leftovers.remove_volumes(home)
    # The images go before the id range is released, since those ids own their files.
    await remove_tree(home / "images")
    release_id_range(home)
    last = not plan.other_homes and await _remove_shared(plan.cache)
    final = (LOCK_NAME, marker_path(home).name)
    is_mount = home in leftovers.mounts_below(home.parent)
    for name in set(os.listdir(home)) - {*final, *(["lost+found"] if is_mount else [])}:
        await remove_tree(home / name)
    for name in final:
        (home / name).unlink()
    if not is_mount:
        home.rmdir()
    return last


async def _remove_shared(cache: Path | None) -> bool:
    with as_last_home() as last:
        if last:
            if cache:
                for name in _CACHED:
                    await remove_tree(cache / name)
            for directory in filter(None, (cache, STAGING)):
                with contextlib.suppress(OSError):
                    directory.rmdir()
        return last


def _count(home: Path) -> Counts | None:
    """Count what a home holds, with plain SQL so that any release's catalog can be read."""
    if not (path := home / "catalog" / FILE_NAME).exists():
        return Counts()
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as catalog:
            return Counts(*catalog.execute(_COUNTS).fetchone())
    except sqlite3.Error:
        return None
