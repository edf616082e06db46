"""Deletes expired snapshots, drives, sandboxes and history, and unused volumes and images."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from pinfold.control.catalog import Catalog, Tables, Transaction, schema
from pinfold.control.catalog.rows import Condition, Rows
from pinfold.control.catalog.search import with_files
from pinfold.control.events import notices
from pinfold.control.events.feed import Events
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.sessions.clock import Clock
from pinfold.control.settings import Settings
from pinfold.control.storage.build_cache import BuildCache
from pinfold.control.storage.drives import Drives, sandboxes_mounting
from pinfold.control.storage.images import Images
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.storage.snapshots import IS_DISPOSABLE, Snapshots, mark_deleted
from pinfold.model.errors import ConflictError, NotFoundError, PinfoldError
from pinfold.model.records import NEVER, Drive, Snapshot
from pinfold.model.units import DAY_MS, format_duration, now_ms

log = logging.getLogger(__name__)

_NOTICE_MS = 7 * DAY_MS
_FORGOTTEN_AT_ONCE = 200


@dataclass(frozen=True, slots=True)
class Garbage:
    """Garbage is one thing that a collection removes, with the reason why."""

    kind: Literal["snapshot", "drive", "sandbox", "volume", "image", "build-cache"]
    name: str
    project: str | None
    size_bytes: int
    why: str


_UNUSED = ~sa.exists().where(schema.sandboxes.c.snapshot_id == schema.snapshots.c.id)
_Found = tuple[Garbage, Callable[[], Awaitable[object]]]


@dataclass(slots=True)
class Retention:
    """Finds and removes garbage, and warns of the expiries that users asked for."""

    _settings: Settings
    _catalog: Catalog
    _events: Events
    _clock: Clock
    _reclaimer: Reclaimer
    _images: Images
    _snapshots: Snapshots
    _drives: Drives
    _sandboxes: Sandboxes
    _build_cache: BuildCache
    _announced: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    """The expiries that events have already announced, each as the thing's id and the time."""
    _turn: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)

    async def collect(
        self, project: str | None = None, *, dry_run: bool = False, build_cache: bool = False
    ) -> list[Garbage]:
        """Delete and list a project's garbage or, with None, all garbage and old history.

        With `build_cache`, every entry of that cache counts as garbage.
        """
        collected = []
        await self._clock.follow()
        if not dry_run:
            await self.announce_expiries()
        async with self._turn:
            # The order matters, since each kind may free more of the later ones.
            finders = self._old_snapshots, self._idle_drives, self._dead_sandboxes, self._orphans
            for find in (functools.partial(self._cached_builds, everything=build_cache), *finders):
                for garbage, remove in [each async for each in find()]:
                    if project not in (None, garbage.project):
                        continue
                    # It may just have been used, or removed by someone else.
                    with contextlib.suppress(ConflictError, NotFoundError):
                        if not dry_run:
                            await remove()
                            log.info("removed %s %s: %s", garbage.kind, garbage.name, garbage.why)
                        collected.append(garbage)
            if project is None and not dry_run:
                await self._forget_history()
        return collected

    async def drop_unfinished_forks(self) -> None:
        """Delete the snapshots of forks that the last server's death cut short."""
        made_for_forks = IS_DISPOSABLE & (schema.snapshots.c.method == "fork") & _UNUSED
        for each in await self._catalog.scan(lambda t: with_files(t.snapshots, made_for_forks)):
            # On a full disk this can wait for the next collection.
            with contextlib.suppress(PinfoldError):
                await self._expire(each)

    async def announce_expiries(self) -> None:
        """Publish an event, once, for each expiry that was asked for and is drawing near."""
        snapshot, drive = schema.snapshots.c, schema.drives.c
        near = _expires_soon(snapshot.last_used_at, snapshot.expiration_ms)
        idle = _expires_soon(drive.last_used_at, drive.idle_expiration_ms)
        async with self._turn:
            found = await self._catalog.scan(lambda t: with_files(t.snapshots, near))
            due = {(s.id, s.expires_at or 0): notices.of_expiring_snapshot(s) for s in found}
            for each in await self._catalog.scan(lambda t: t.drives.all(idle)):
                if not self._is_mounted(each):
                    expires_at = each.last_used_at + each.idle_expiration_ms
                    due[each.id, expires_at] = notices.of_expiring_drive(each)
            self._events.publish(*(due[key] for key in due if key not in self._announced))
            self._announced = set(due)

    async def _cached_builds(self, *, everything: bool) -> AsyncIterator[_Found]:
        for each in self._build_cache.surplus(None, everything=everything):
            size = sum(entry.size_bytes for entry in each.entries)
            garbage = Garbage("build-cache", "builds", each.project, size, each.why)
            yield garbage, functools.partial(self._build_cache.remove, each.entries)

    async def _old_snapshots(self) -> AsyncIterator[_Found]:
        c = schema.snapshots.c
        overdue = (c.expiration_ms != NEVER) & (c.last_used_at + c.expiration_ms <= now_ms())
        disposable = IS_DISPOSABLE & _UNUSED
        for each in await self._catalog.scan(
            lambda t: with_files(t.snapshots, overdue | disposable)
        ):
            if why := self._why_expired(self._catalog.read, each):
                garbage = Garbage("snapshot", each.id, each.project, each.size_bytes, why)
                yield garbage, functools.partial(self._expire, each)

    def _why_expired(self, tables: Tables, snapshot: Snapshot) -> str | None:
        age_ms = self._clock.age_ms(snapshot.last_used_at)
        if NEVER < snapshot.expiration_ms <= age_ms:
            return f"unused for {format_duration(snapshot.expiration_ms)}"
        most_ms = self._settings.retention.superseded_snapshot_age
        is_due = snapshot.method == "fork" or NEVER < most_ms <= age_ms
        if not (snapshot.disposable and is_due) or self._snapshots.is_needed(tables, snapshot):
            return None
        if snapshot.method == "fork":
            return "made for a fork that no longer needs it"
        return f"no sandbox has needed it for {format_duration(most_ms)}"

    async def _expire(self, snapshot: Snapshot) -> None:
        def expire(tables: Transaction) -> None:
            is_unchanged = tables.snapshots.first(id=snapshot.id) == snapshot
            if not (is_unchanged and self._why_expired(tables, snapshot)):
                raise ConflictError("The snapshot has just been used.")
            mark_deleted(tables, snapshot)

        await self._reclaimer.commit(expire)

    async def _idle_drives(self) -> AsyncIterator[_Found]:
        c = schema.drives.c
        idle = (c.idle_expiration_ms != NEVER) & (c.last_used_at + c.idle_expiration_ms <= now_ms())
        for drive in await self._catalog.scan(lambda t: t.drives.all(idle)):
            is_due = self._clock.age_ms(drive.last_used_at) >= drive.idle_expiration_ms
            if is_due and not self._is_mounted(drive):
                why = f"unused for {format_duration(drive.idle_expiration_ms)}"
                size = self._drives.status(drive).size_bytes
                garbage = Garbage("drive", drive.name, drive.project, size, why)
                delete = functools.partial(self._drives.delete, drive.project, drive.id)
                yield garbage, functools.partial(delete, unless_used_since=drive.last_used_at)

    def _is_mounted(self, drive: Drive) -> bool:
        in_a_session = self._catalog.read.mounts.first(drive_id=drive.id)
        return bool(in_a_session or sandboxes_mounting(self._catalog.read, drive))

    async def _dead_sandboxes(self) -> AsyncIterator[_Found]:
        patience = self._settings.retention.unresumable_sandboxes
        if patience == NEVER:
            return
        c, snapshot = schema.sandboxes.c, schema.snapshots.c
        dead = (
            c.status.in_(("stopped", "failed"))
            & (c.updated_at <= self._clock.surely_before(patience))
            & ~sa.exists().where(snapshot.id == c.snapshot_id, snapshot.volume.is_not(None))
        )
        why = f"stopped for {format_duration(patience)}, with no snapshot to resume from"
        found = await self._catalog.scan(
            lambda t: t.sandboxes.values("id", "name", "project", where=dead)
        )
        for key, name, project in sorted(found):
            garbage = Garbage("sandbox", name, project, 0, why)
            yield garbage, functools.partial(self._delete_if, dead, key)

    async def _delete_if(self, dead: Condition, sandbox_id: str) -> None:
        if not (found := self._catalog.read.sandboxes.all(dead, id=sandbox_id)):
            raise ConflictError("The sandbox has just been used.")
        await self._sandboxes.delete_if_unchanged(found[0])

    async def _orphans(self) -> AsyncIterator[_Found]:
        reclaimer, why = self._reclaimer, "nothing refers to it"
        await reclaimer.drain()  # Volumes already queued for deletion are not orphans.
        for volume in await reclaimer.orphan_volumes():
            release = functools.partial(reclaimer.release, [volume])
            yield Garbage("volume", volume, None, 0, why), release
        for digest in await self._images.orphans():
            size = self._images.get(digest).size_bytes
            yield Garbage("image", digest, None, size, why), self._images.sweep

    async def _forget_history(self) -> None:
        """Delete the rows of long-ended sessions and long-deleted snapshots."""
        if (kept := self._settings.retention.history) == NEVER:
            return
        c, before = schema.sandboxes.c, self._clock.surely_before(kept)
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
        """Delete old rows in short transactions, since every command waits for the same writer."""
        c = table(self._catalog.read).c
        old = c.volume.is_(None) & (c.updated_at < before) & ~sa.exists().where(uses(c))

        def delete(ids: list[str], tables: Tables) -> None:
            table(tables).delete(c.id.in_(ids))

        rows = await self._catalog.scan(lambda t: table(t).values("id", where=old))
        found = [key for (key,) in rows]
        for start in range(0, len(found), _FORGOTTEN_AT_ONCE):
            batch = functools.partial(delete, found[start : start + _FORGOTTEN_AT_ONCE])
            await self._catalog.write(batch, sync=False)


def _expires_soon(
    last_used_at: sa.ColumnElement[int], after_ms: sa.ColumnElement[int]
) -> Condition:
    """Select what expires within a week, or within the second half of a shorter life."""
    left_ms = last_used_at + after_ms - now_ms()
    return (after_ms != NEVER) & (left_ms <= _NOTICE_MS) & (left_ms * 2 <= after_ms)
