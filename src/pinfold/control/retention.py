"""What has outlived its time, and removing it."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from pinfold.control.catalog import Tables
from pinfold.control.context import Context
from pinfold.control.drives import Drives
from pinfold.control.sandboxes import Sandboxes
from pinfold.control.snapshots import mark_deleted
from pinfold.model.errors import ConflictError, NotFoundError, PinfoldError
from pinfold.model.records import NEVER, Snapshot
from pinfold.model.units import format_duration, now_ms

log = logging.getLogger(__name__)

_INTERVAL_S = 600


@dataclass(frozen=True, slots=True)
class Garbage:
    kind: Literal["snapshot", "drive", "sandbox", "volume", "image"]
    name: str
    project: str | None
    size_bytes: int
    why: str


_Found = tuple[Garbage, Callable[[], Awaitable[object]]]


class Retention:
    def __init__(self, context: Context, sandboxes: Sandboxes, drives: Drives) -> None:
        self._context = context
        self._read = context.catalog.read
        self._sandboxes = sandboxes
        self._drives = drives
        self._turn = asyncio.Lock()

    async def collect(self, project: str | None, *, dry_run: bool) -> list[Garbage]:
        """One project's garbage or, with None, all, including what belongs to no project."""
        collected = []
        async with self._turn:
            # In this order, since each kind may free more of the later ones.
            for find in (self._snapshots, self._idle_drives, self._dead_sandboxes, self._orphans):
                for garbage, remove in list(find()):
                    if project not in (None, garbage.project):
                        continue
                    # It has just been used, or removed by someone else.
                    with contextlib.suppress(ConflictError, NotFoundError):
                        if not dry_run:
                            await remove()
                            log.info("removed %s %s: %s", garbage.kind, garbage.name, garbage.why)
                        collected.append(garbage)
            if project is None and not dry_run:
                await self._context.catalog.write(self._forget_history, sync=False)
        return collected

    async def collect_regularly(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            try:
                await self.collect(None, dry_run=False)
            except (OSError, PinfoldError):
                log.exception("garbage could not be collected")

    def _snapshots(self) -> Iterator[_Found]:
        rows, c = self._read.snapshots, self._read.snapshots.c
        expired = (c.expiration_ms != NEVER) & (c.last_used_at + c.expiration_ms <= now_ms())
        for each in rows.all(expired, c.volume.is_not(None)):
            why = f"unused for {format_duration(each.expiration_ms)}"
            garbage = Garbage("snapshot", each.id, each.project, each.size_bytes, why)
            yield garbage, functools.partial(self._expire, each)

    async def _expire(self, snapshot: Snapshot) -> None:
        def expire(tables: Tables) -> None:
            if tables.snapshots.first(id=snapshot.id) != snapshot:
                raise ConflictError("The snapshot has just been used.")
            mark_deleted(tables, snapshot)

        await self._context.catalog.write(expire)
        await self._context.reclaimer.release([snapshot.volume])

    def _idle_drives(self) -> Iterator[_Found]:
        rows, c = self._read.drives, self._read.drives.c
        idle = (c.idle_expiration_ms != NEVER) & (c.last_used_at + c.idle_expiration_ms <= now_ms())
        for drive in rows.all(idle):
            status = self._drives.status(drive)
            if not status.holder and not status.readers:
                why = f"unused for {format_duration(drive.idle_expiration_ms)}"
                garbage = Garbage("drive", drive.name, drive.project, status.size_bytes, why)
                delete = functools.partial(self._drives.delete, drive.project, drive.id)
                yield garbage, functools.partial(delete, unless_used_since=drive.last_used_at)

    def _dead_sandboxes(self) -> Iterator[_Found]:
        patience = self._context.settings.retention.unresumable_sandboxes
        if patience == NEVER:
            return
        rows = self._read.sandboxes
        stopped = rows.c.status.in_(("stopped", "failed"))
        for each in rows.all(stopped, rows.c.updated_at <= now_ms() - patience):
            snapshot = self._read.snapshots.first(id=each.snapshot_id or "")
            if snapshot is None or snapshot.volume is None:
                why = f"stopped for {format_duration(patience)}, with no snapshot to resume from"
                delete = functools.partial(self._sandboxes.delete, each.project, each.name)
                garbage = Garbage("sandbox", each.name, each.project, 0, why)
                yield garbage, functools.partial(delete, snapshots=False, only_if=each)

    def _orphans(self) -> Iterator[_Found]:
        reclaimer, why = self._context.reclaimer, "nothing refers to it"
        for volume in reclaimer.orphan_volumes():
            release = functools.partial(reclaimer.release, [volume])
            yield Garbage("volume", volume, None, 0, why), release
        for digest in reclaimer.orphan_images():
            size = self._context.host.images.get(digest).size_bytes
            yield Garbage("image", digest, None, size, why), reclaimer.sweep_images

    def _forget_history(self, tables: Tables) -> None:
        """The rows of long-ended sessions and long-deleted snapshots."""
        if (kept := self._context.settings.retention.history) == NEVER:
            return
        sandboxes = tables.sandboxes
        for rows, current in (
            (tables.sessions, sandboxes.c.session_id),
            (tables.snapshots, sandboxes.c.snapshot_id),
        ):
            in_use = sa.select(current).where(current.is_not(None))
            rows.delete(
                rows.c.volume.is_(None),
                rows.c.updated_at < now_ms() - kept,
                rows.c.id.not_in(in_use),
            )
