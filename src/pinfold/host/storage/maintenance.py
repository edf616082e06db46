"""Reclaims the space of deleted btrfs volumes, and resizes the pool to fit the disk."""

import time
from pathlib import Path

from pinfold.host.linux import btrfs
from pinfold.host.storage.background import NamedTasks, StorageThreads
from pinfold.host.storage.btrfs_file import Pool
from pinfold.host.storage.quota_limits import Qgroups
from pinfold.model.units import MIB

_CLEAN_SECONDS = 3
_SWEEP_SECONDS = 10
_TRIM_BYTES = 64 * MIB
_URGENT_TRIM_BYTES = 4 * MIB
# Freed space shows only after the kernel's cleaner has run and a further commit.
_CLEANS_PER_DELETION = 3


class Maintenance:
    """Runs the btrfs driver's periodic work in the background."""

    def __init__(
        self, directory: Path, pool: Pool | None, qgroups: Qgroups | None, threads: StorageThreads
    ) -> None:
        self._directory = directory
        self._pool = pool
        self._qgroups = qgroups
        self._threads = threads
        self._tasks = NamedTasks()
        self._cleans_due = 0
        self._clean_at = self._sweep_at = 0.0
        self._untrimmable_bytes = 0

    def note_deletion(self) -> None:
        self._cleans_due = _CLEANS_PER_DELETION

    async def run(self, *, space_is_short: bool) -> None:
        """Start the work that is due, and wait for none of it."""
        if pool := self._pool:
            if pool.has_failed():
                return
            # This is a task of its own, so that a long trim never delays growth.
            self._tasks.start("the pool's size", lambda: self._threads.run(pool.fit))
        self._tasks.start("freed space", lambda: self._threads.run(self._reclaim, space_is_short))

    async def close(self) -> None:
        await self._tasks.close()

    def _reclaim(self, space_is_short: bool) -> None:
        now = time.monotonic()
        cleaning = self._cleans_due > 0 and (space_is_short or now >= self._clean_at)
        if cleaning:
            self._cleans_due -= 1
            self._clean_at = now + _CLEAN_SECONDS
            btrfs.sync_and_clean(self._directory)
        if self._qgroups and (cleaning or now >= self._sweep_at):
            self._qgroups.sweep()
            self._sweep_at = now + _SWEEP_SECONDS
        if self._pool:
            self._trim(self._pool, _URGENT_TRIM_BYTES if space_is_short else _TRIM_BYTES)

    def _trim(self, pool: Pool, worthwhile_bytes: int) -> None:
        slack = pool.slack_bytes()
        self._untrimmable_bytes = min(self._untrimmable_bytes, max(slack, 0))
        if slack - self._untrimmable_bytes > worthwhile_bytes:
            # Space that the open transaction freed cannot be trimmed yet.
            btrfs.commit(self._directory)
            pool.trim()
            self._untrimmable_bytes = max(pool.slack_bytes(), 0)
