"""The drives and versions that sandboxes need in order to resume, and that therefore stay."""

import sqlalchemy as sa

from pinfold.control.catalog import Tables, schema
from pinfold.model.records import Drive


def sandboxes_mounting(tables: Tables, drive: Drive) -> list[str]:
    """Name the sandboxes that would mount a drive when they resume, and those now booting."""
    mounts, sessions = tables.mounts, tables.sessions.c
    is_booting = ~sa.exists().where(sessions.id == mounts.c.session_id)
    # Those first, so that one that is recorded between the two reads is not missed.
    booting = {mount.sandbox_name for mount in mounts.all(is_booting, drive_id=drive.id)}
    return sorted(booting | {name for name, _ in _resumable_mounts(tables, drive)})


def pinned_versions(tables: Tables, drive: Drive) -> set[int]:
    """Return the numbers of a drive's versions that some sandbox mounts by number."""
    mounts, versions = tables.mounts.c, tables.versions
    is_booting = ~sa.exists().where(tables.sessions.c.id == mounts.session_id)
    being_mounted = sa.exists().where(mounts.volume == versions.c.volume, is_booting)
    booting = versions.values("number", where=(versions.c.drive_id == drive.id) & being_mounted)
    named = {number for _, number in _resumable_mounts(tables, drive) if number}
    return named | {number for (number,) in booting}


def _resumable_mounts(tables: Tables, drive: Drive) -> list[tuple[str, int | None]]:
    """Return each sandbox's name and the version that it asks for, if it has files to resume."""
    mount, sandbox = schema.sandbox_mounts.c, tables.sandboxes.c
    snapshot = tables.snapshots.c
    has_snapshot = sa.exists().where(
        snapshot.id == sandbox.snapshot_id, snapshot.volume.is_not(None)
    )
    will_have_one = sandbox.status.not_in(("stopped", "failed")) & (
        sa.func.json_extract(sandbox.config, "$.persistent") == 1
    )
    query = sa.select(sandbox.name, mount.version).where(
        mount.project == drive.project,
        mount.drive.in_((drive.name, drive.id)),
        sandbox.id == mount.sandbox_id,
        has_snapshot | will_have_one,
    )
    return [(name, number) for name, number in tables.connection.execute(query)]
