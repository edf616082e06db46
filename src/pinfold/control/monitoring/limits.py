"""This module warns of drives, sandboxes, projects and the disk as they near their limits."""

import dataclasses
import functools
import logging
import math
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from pinfold.control.capacity.quotas import Allowance, Quotas
from pinfold.control.catalog import Catalog, Tables, schema
from pinfold.control.events.feed import Events
from pinfold.control.events.notices import Audience, LimitKind, NearLimit, of_limit
from pinfold.control.sessions.live import LiveSession
from pinfold.control.settings import Settings
from pinfold.control.storage.volume_sizes import VolumeSizes
from pinfold.host.storage import Storage
from pinfold.model.tokens import Caller
from pinfold.model.units import format_size, now_ms

log = logging.getLogger(__name__)

NEAR = 0.9
CLEAR = 0.85
"""The share of a limit below which a warning ends, so that hovering at `NEAR` warns only once."""
_RECOUNT_S = 30
"""The catalog is counted this often even with no event, since images change without one."""
_RECOUNT_REST = 100
"""The pause between counts is at least this many times as long as one takes."""


class _Key(NamedTuple):
    """A key identifies one warning from one review to the next."""

    kind: LimitKind
    project: str | None
    name: str
    quota: str | None = None


class _Drive(NamedTuple):
    """This row describes a drive to watch: one that has a writer, or is nearly full."""

    project: str
    name: str
    limit: int
    committed: int
    session_id: str | None
    volume: str | None
    """The volume of the drive's writer, if it has one."""


@dataclasses.dataclass(eq=False)
class LimitWarnings:
    """Keeps the list of what is near a limit, and publishes an event when the list changes."""

    _home: Path
    _settings: Settings
    _catalog: Catalog
    _events: Events
    _volumes: Storage
    _sizes: VolumeSizes
    _quotas: Quotas
    _live: Mapping[str, LiveSession]

    def __post_init__(self) -> None:
        self.warnings: dict[_Key, NearLimit] = {}
        self._watched: list[_Drive] = []
        self._stored: dict[tuple[str, str], Allowance] = {}
        self._counted_after = 0
        self._not_before = self._not_after = -math.inf

    def visible_to(self, caller: Caller) -> list[NearLimit]:
        """List the warnings that a caller may see, the fullest first."""
        found = [each for each in self.warnings.values() if each.audience.includes(caller)]
        return sorted(found, key=lambda each: -each.used / max(each.limit, 1))

    async def update(self) -> None:
        """Compare everything with its limit, and announce what has come near or moved clear."""
        latest, began = self._events.latest, time.monotonic()
        if began >= (self._not_after if latest == self._counted_after else self._not_before):
            self._watched, self._stored, cost = await self._catalog.scan(self._count)
            self._counted_after = latest
            self._not_before = began + _RECOUNT_REST * cost
            self._not_after = max(began + _RECOUNT_S, self._not_before)
        self._review()

    def _count(
        self, tables: Tables
    ) -> tuple[list[_Drive], dict[tuple[str, str], Allowance], float]:
        began = time.thread_time()
        drives = [_Drive._make(row) for row in tables.connection.execute(_drives_to_watch())]
        return drives, self._quotas.stored(tables), time.thread_time() - began

    def _review(self) -> None:
        free = self._volumes.room().free_bytes
        marks: dict[str, int] = {}
        found = (
            *self._disk(free),
            *self._projects(),
            *self._sandboxes(marks),
            *self._drives(marks),
        )
        self._sizes.watch(marks, free)
        before, self.warnings = self.warnings, {}
        for warning in found:
            key = _Key(warning.kind, warning.project, warning.name, warning.quota)
            earlier = before.pop(key, None)
            since = earlier.since if earlier else now_ms()
            self.warnings[key] = warning = dataclasses.replace(warning, since=since)
            if not earlier:
                log.warning("%s", warning.message)
                self._events.publish(of_limit("limit.near", warning, warning.message))
        for key, warning in before.items():
            what = "The server's disk" if key.kind == "disk" else f"The {key.kind} {key.name!r}"
            limit = f"quota of {key.quota}" if key.quota else "limit"
            message = f"{what} is no longer near its {limit}."
            self._events.publish(of_limit("limit.cleared", warning, message))

    def _mark(self, key: _Key, limit: int) -> int:
        return math.ceil(limit * (CLEAR if key in self.warnings else NEAR))

    def _disk(self, free: int) -> Iterator[NearLimit]:
        """Warn operators alone of the disk, whose use would show how much other projects hold."""
        key, reserve = _Key("disk", None, "disk"), self._settings.storage.reserve
        used = shutil.disk_usage(self._home / "volumes").used
        limit = max(0, used + free - reserve)
        # A small disk's last tenth fills in a moment, so warn at least one reserve before the end.
        scale = max(limit, round(reserve / (1 - NEAR)))
        if limit - used <= scale - self._mark(key, scale):
            message = (
                f"The server's disk has {format_size(free)} free, and takes no new work with under "
                f"{format_size(reserve)}. Delete what `pinfold df` shows, or enlarge the disk."
            )
            yield _warning(key, used, limit, message, Audience())

    def _projects(self) -> Iterator[NearLimit]:
        for (project, quota), (used, limit) in (self._stored | self._quotas.running()).items():
            key = _Key("project", project, project, quota)
            if limit and used >= self._mark(key, limit):
                message = self._quotas.describe_use(project, quota, used)
                yield _warning(key, used, limit, message, Audience(project))

    def _sandboxes(self, marks: dict[str, int]) -> Iterator[NearLimit]:
        for live in self._live.values():
            session = live.record
            if not session.volume or session.ending:
                continue
            key = _Key("sandbox", session.project, session.sandbox_name)
            limit = session.resources.disk_bytes
            marks[session.volume] = mark = self._mark(key, limit)
            if (used := self._sizes.size(session.volume) or 0) >= mark:
                message = (
                    f"The sandbox {key.name!r} has written {_share(used, limit)}. Delete files "
                    "in it, or raise its resources.diskBytes and start it again."
                )
                audience = Audience(session.project, session.sandbox_id)
                yield _warning(key, used, limit, message, audience)

    def _drives(self, marks: dict[str, int]) -> Iterator[NearLimit]:
        for drive in self._watched:
            key = _Key("drive", drive.project, drive.name)
            mark, used = self._mark(key, drive.limit), drive.committed
            if drive.volume:
                marks[drive.volume] = mark
                used = used if (size := self._sizes.size(drive.volume)) is None else size
            if used >= mark:
                message = (
                    f"The drive {key.name!r} holds {_share(used, drive.limit)}. Delete files in "
                    f"it, or raise the limit: `pinfold drive set {key.name} --max-size SIZE`."
                )
                writer = self._live.get(drive.session_id or "")
                audience = Audience(drive.project, writer.record.sandbox_id if writer else None)
                yield _warning(key, used, drive.limit, message, audience)


@functools.cache
def _drives_to_watch() -> sa.Select[Any]:
    """Select the drives that have a writer, or are nearly full without one."""
    drive, version, mount = schema.drives.c, schema.drive_versions.c, schema.mounts.c
    head = (version.drive_id == drive.id) & (version.number == drive.head)
    size = sa.func.coalesce(version.size_bytes, 0)
    return (
        sa.select(drive.project, drive.name, drive.max_size_bytes, size)
        .add_columns(mount.session_id, mount.volume)
        .outerjoin_from(schema.drives, schema.drive_versions, head)
        .outerjoin(schema.mounts, mount.lease == drive.id)
        .where(mount.lease.is_not(None) | (size >= drive.max_size_bytes * CLEAR))
    )


def _warning(key: _Key, used: int, limit: int, message: str, audience: Audience) -> NearLimit:
    return NearLimit(**key._asdict(), used=used, limit=limit, message=message, audience=audience)


def _share(used: int, limit: int) -> str:
    return f"{format_size(used)} of its {format_size(limit)}"
