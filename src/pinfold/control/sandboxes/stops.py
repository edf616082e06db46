"""This module finds why sandboxes have stopped and how long their files last, for many at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from pinfold.control.catalog import Tables, schema
from pinfold.control.catalog.columns import Json
from pinfold.model.records import NEVER, Reason, Sandbox

_session, _snapshot = schema.sessions.c, schema.snapshots.c
_IDS = sa.select(sa.func.json_each(sa.bindparam("ids", type_=Json())).table_valued("value"))
"""A list of ids as one parameter, so that a statement is prepared once for lists of any length."""
_ENDINGS = sa.select(_session.id, _session.ending).where(_session.id.in_(_IDS))
_EXPIRING = schema.snapshots.select().where(
    _snapshot.id.in_(_IDS), _snapshot.expiration_ms != NEVER
)


@dataclass(frozen=True, slots=True)
class Stop:
    """A stop is what the session and the snapshot of a sandbox that is not running say of it."""

    reason: Reason | None
    files_expire_at: int | None


def stops_of(tables: Tables, sandboxes: Sequence[Sandbox]) -> list[Stop]:
    """Return each sandbox's stop, in at most two queries. That of a running one is empty."""
    session_ids = [s.session_id for s in sandboxes if s.status not in ("pending", "running")]
    snapshot_ids = [s.snapshot_id for s in sandboxes if _rests_on_snapshot(s)]
    endings = tables.sessions.query(_ENDINGS, ids=session_ids) if session_ids else ()
    expiring = tables.snapshots.selected(_EXPIRING, ids=snapshot_ids) if snapshot_ids else ()
    reasons = {session_id: ending.reason for session_id, ending in endings if ending}
    expiries = {each.id: each.expires_at for each in expiring if each.volume}
    return [
        Stop(
            reasons.get(each.session_id),
            expiries.get(each.snapshot_id or "") if _rests_on_snapshot(each) else None,
        )
        for each in sandboxes
    ]


def _rests_on_snapshot(sandbox: Sandbox) -> bool:
    return sandbox.snapshot_id is not None and sandbox.status in ("stopped", "failed")
