"""What has outlived its time, and removing it."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from pinfold.control.catalog import Tables
from pinfold.control.catalog.rows import Condition, Rows
from pinfold.control.context import Context
from pinfold.control.drives import Drives
from pinfold.control.monitoring.notices import News
from pinfold.control.sandboxes import Sandboxes
from pinfold.control.snapshots import mark_deleted
from pinfold.model.errors import ConflictError, NotFoundError, PinfoldError
from pinfold.model.records import NEVER, Snapshot
from pinfold.model.units import format_duration, now_ms

log = logging.getLogger(__name__)

_INTERVAL_S = 600
_FORGOTTEN_AT_ONCE = 200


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
        self._scan = context.catalog.scan
        self._sandboxes = sandboxes
        self._drives = drives
        self._turn = asyncio.Lock()

    async def collect(self, project: str | None, *, dry_run: bool) -> list[Garbage]:
        """One project's garbage or, with None, all, including what belongs to no project."""
        collected = []
        async with self._turn:
            # In this order, since each kind may free more of the later ones.
            for find in (self._snapshots, self._idle_drives, self._dead_sandboxes, self._orphans):
                for garbage, remove in [each async for each in find()]:
                    if project not in (None, garbage.project):
                        continue
                    # It has just been used, or removed by someone else.
                    with contextlib.suppress(ConflictError, NotFoundError):
                        if not dry_run:
                            await remove()
                            log.info("removed %s %s: %s", garbage.kind, garbage.name, garbage.why)
                        collected.append(garbage)
            if project is None and not dry_run:
                await self._forget_history()
        return collected

    async def collect_regularly(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            try:
                await self.collect(None, dry_run=False)
            except (OSError, PinfoldError):
                log.exception("garbage could not be collected")

    async def _snapshots(self) -> AsyncIterator[_Found]:
        c = self._read.snapshots.c
        expired = (c.expiration_ms != NEVER) & (c.last_used_at + c.expiration_ms <= now_ms())
        for each in await self._scan(lambda t: t.snapshots.all(expired, c.volume.is_not(None))):
            why = f"unused for {format_duration(each.expiration_ms)}"
            garbage = Garbage("snapshot", each.id, each.project, each.size_bytes, why)
            yield garbage, functools.partial(self._expire, each)

    async def _expire(self, snapshot: Snapshot) -> None:
        def expire(tables: Tables, news: News) -> None:
            if tables.snapshots.first(id=snapshot.id) != snapshot:
                raise ConflictError("The snapshot has just been used.")
            mark_deleted(tables, news, snapshot)

        await self._context.commit(expire)
        await self._context.reclaimer.release([snapshot.volume])

    async def _idle_drives(self) -> AsyncIterator[_Found]:
        c = self._read.drives.c
        idle = (c.idle_expiration_ms != NEVER) & (c.last_used_at + c.idle_expiration_ms <= now_ms())
        for drive in await self._scan(lambda t: t.drives.all(idle)):
            status = self._drives.status(drive)
            if not status.holder and not status.readers:
                why = f"unused for {format_duration(drive.idle_expiration_ms)}"
                garbage = Garbage("drive", drive.name, drive.project, status.size_bytes, why)
                delete = functools.partial(self._drives.delete, drive.project, drive.id)
                yield garbage, functools.partial(delete, unless_used_since=drive.last_used_at)

    async def _dead_sandboxes(self) -> AsyncIterator[_Found]:
        patience = self._context.settings.retention.unresumable_sandboxes
        if patience == NEVER:
            return
        c, snapshot = self._read.sandboxes.c, self._read.snapshots.c
        dead = (
            c.status.in_(("stopped", "failed"))
            & (c.updated_at <= now_ms() - patience)
            & ~sa.exists().where(snapshot.id == c.snapshot_id, snapshot.volume.is_not(None))
        )
        why = f"stopped for {format_duration(patience)}, with no snapshot to resume from"
        found = await self._scan(lambda t: t.sandboxes.values("id", "name", "project", where=dead))
        for key, name, project in sorted(found):
            garbage = Garbage("sandbox", name, project, 0, why)
            yield garbage, functools.partial(self._delete_if, dead, key)

    async def _delete_if(self, dead: Condition, sandbox_id: str) -> None:
        if not (found := self._read.sandboxes.all(dead, id=sandbox_id)):
            raise ConflictError("The sandbox has just been used.")
        (sandbox,) = found
        await self._sandboxes.delete(
            sandbox.project, sandbox.name, snapshots=False, only_if=sandbox
        )

    async def _orphans(self) -> AsyncIterator[_Found]:
        reclaimer, why = self._context.reclaimer, "nothing refers to it"
        await self._context.teardown.drain()  # What it has yet to delete is no garbage.
        for volume in reclaimer.orphan_volumes():
            release = functools.partial(reclaimer.release, [volume])
            yield Garbage("volume", volume, None, 0, why), release
        for digest in reclaimer.orphan_images():
            size = self._context.host.images.get(digest).size_bytes
            yield Garbage("image", digest, None, size, why), reclaimer.sweep_images

    async def _forget_history(self) -> None:
        """The rows of long-ended sessions and long-deleted snapshots."""
        if (kept := self._context.settings.retention.history) == NEVER:
            return
        c, before = self._read.sandboxes.c, now_ms() - kept
        await self._forget(
            lambda tables: tables.sessions,
            lambda session: (c.id == session.sandbox_id) & (c.session_id == session.id),
            before,
        )
        await self._forget(
            lambda tables: tables.snapshots, lambda snapshot: c.snapshot_id == snapshot.id, before
        )

    async def _forget(
        self, table: Callable[[Tables], Rows[Any]], uses: Callable[[Any], Condition], before: int
    ) -> None:
        """In short transactions, since every command waits for the same writer."""
        c = table(self._read).c
        old = c.volume.is_(None) & (c.updated_at < before) & ~sa.exists().where(uses(c))

        def delete(ids: list[str], tables: Tables) -> None:
            table(tables).delete(c.id.in_(ids))

        found = [key for (key,) in await self._scan(lambda t: table(t).values("id", where=old))]
        for start in range(0, len(found), _FORGOTTEN_AT_ONCE):
            batch = functools.partial(delete, found[start : start + _FORGOTTEN_AT_ONCE])
            await self._context.catalog.write(batch, sync=False)
