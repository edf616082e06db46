"""This module measures what takes up the disk. Data that several things share counts in each."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal, get_args

import sqlalchemy as sa

from pinfold.control.capacity.nameless_images import nameless_images
from pinfold.control.catalog import Catalog, Tables
from pinfold.control.catalog.rows import Rows
from pinfold.control.catalog.search import R, with_files
from pinfold.control.commands.history import CommandHistory
from pinfold.host.machine import Host
from pinfold.model.errors import NotFoundError
from pinfold.model.machine.storage import Room, StorageReport
from pinfold.model.records import SessionStatus

_SHOWN_DIGEST = len("sha256:") + 12
Kind = Literal["drive", "snapshot", "sandbox", "output", "image", "build-cache"]
"""The kinds of use. Output counts in a running sandbox's size, and by itself for a stopped one."""


@dataclass(frozen=True, slots=True)
class Use:
    """A use is the room that one drive, snapshot, sandbox or image takes."""

    kind: Kind
    project: str
    """The project that owns it, which is empty for a built-in or a shared image."""
    name: str
    size_bytes: int
    limit_bytes: int | None = None
    sandbox: str | None = None
    """The name of the sandbox that made a snapshot, or holds a drive."""
    versions: int | None = None
    output_bytes: int | None = None
    """The part of a sandbox's size that is its commands' output."""


@dataclass(frozen=True, slots=True)
class Usage:
    """The usage is the disk's state and what is on it, as `pinfold df` shows it."""

    storage: StorageReport
    room: Room
    uses: list[Use]
    """The things on the disk, largest first."""

    def by_project(self) -> dict[str, Counter[Kind]]:
        totals: dict[str, Counter[Kind]] = defaultdict(Counter)
        for use in self.uses:
            totals[use.project][use.kind] += use.size_bytes
        return dict(sorted(totals.items()))


@dataclass(frozen=True, slots=True)
class ObjectCounts:
    """This record counts the server's sandboxes (by status), drives and snapshots."""

    sandboxes: dict[str, int]
    drives: int
    snapshots: int
    paused: int
    """The number of the stopped sandboxes that are paused."""
    memory_bytes: int
    """The size of all saved processes."""


def count_objects(tables: Tables) -> ObjectCounts:
    """Count what all projects have. It reads whole tables."""
    status, kept = tables.sandboxes.c.status, tables.snapshots.c.volume.is_not(None)
    counts = tables.connection.execute(sa.select(status, sa.func.count()).group_by(status))
    sandboxes = dict.fromkeys(get_args(SessionStatus), 0) | dict(counts.tuples().all())
    sandbox, session, memory = tables.sandboxes.c, tables.sessions.c, tables.memories.c
    pauses = sa.func.json_extract(session.ending, "$.pauses") == 1
    paused = tables.sandboxes.count(
        sandbox.snapshot_id.in_(sa.select(memory.id)),
        sa.exists().where(session.id == sandbox.session_id, pauses),
    )
    saved = tables.connection.execute(sa.select(sa.func.total(memory.size_bytes))).scalar_one()
    drives, snapshots = tables.drives.count(), tables.snapshots.count(kept)
    return ObjectCounts(sandboxes, drives, snapshots, paused, int(saved))


async def measure_usage(
    catalog: Catalog, host: Host, history: CommandHistory, project: str | None
) -> Usage:
    """Measure what one project stores or, with None, what all do."""
    read, volumes = catalog.read, host.volumes
    scope = {"project": project} if project else {}
    uses = [
        Use("image", each.project, each.name, host.images.get(each.digest).size_bytes)
        for each in read.images.all(**scope)
    ]
    for image in await catalog.scan(lambda t: nameless_images(t, host.images, project)):
        uses.append(Use("image", image.project, image.digest[:_SHOWN_DIGEST], image.size_bytes))
    for each in await catalog.scan(lambda t: _with_files(t.snapshots, project)):
        uses.append(
            Use("snapshot", each.project, each.id, each.size_bytes, None, each.sandbox_name)
        )
    cached: Counter[str] = Counter()
    for entry in read.build_cache.all(**scope):
        cached[entry.project] += entry.size_bytes
    uses += [Use("build-cache", owner, "builds", size) for owner, size in cached.items() if size]

    async def size_now(volume: str | None, otherwise: int) -> int:
        with contextlib.suppress(NotFoundError):  # Its writer has just ended.
            return await volumes.size(volume) if volume else otherwise
        return otherwise

    for drive in read.drives.all(**scope):
        versions, holder = read.versions.all(drive_id=drive.id), read.mounts.first(lease=drive.id)
        size = next((each.size_bytes for each in versions if each.number == drive.head), 0)
        size = await size_now(holder.volume if holder else None, size)
        writer, limit = holder.sandbox_name if holder else None, drive.max_size_bytes
        uses.append(Use("drive", drive.project, drive.name, size, limit, writer, len(versions)))
    output = await history.output_bytes()
    for session in await catalog.scan(lambda t: _with_files(t.sessions, project)):
        printed, limit = output.pop(session.sandbox_id, 0), session.resources.disk_bytes
        size = await size_now(session.volume, 0) + printed
        uses.append(
            Use("sandbox", session.project, session.sandbox_name, size, limit, output_bytes=printed)
        )
    names = await catalog.scan(lambda t: t.sandboxes.values("id", "project", "name"))
    for sandbox_id, owner, name in names:
        if (printed := output.get(sandbox_id, 0)) and project in (None, owner):
            uses.append(Use("output", owner, name, printed, sandbox=name, output_bytes=printed))
    uses.sort(key=lambda use: -use.size_bytes)
    return Usage(volumes.report(), volumes.room(), uses)


def _with_files(rows: Rows[R], project: str | None) -> list[R]:
    return with_files(rows, rows.c.project == project) if project else with_files(rows)
