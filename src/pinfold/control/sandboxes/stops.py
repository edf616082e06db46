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
_EXPIRIES = sa.select(_snapshot.id, _snapshot.last_used_at + _snapshot.expiration_ms).where(
    _snapshot.id.in_(_IDS), _snapshot.expiration_ms != NEVER, _snapshot.volume.is_not(None)
)
_MEMORIES = sa.select(schema.memories.c.id).where(schema.memories.c.id.in_(_IDS))


@dataclass(frozen=True, slots=True)
class Stop:
    """A stop is what the session and the snapshot of a sandbox that is not running say of it."""

    reason: Reason | None
    files_expire_at: int | None
    is_paused: bool = False


def stops_of(tables: Tables, sandboxes: Sequence[Sandbox]) -> list[Stop]:
    """Return each sandbox's stop, in at most three queries. That of a running one is empty."""
    session_ids = [s.session_id for s in sandboxes if s.status not in ("pending", "running")]
    snapshot_ids = [s.snapshot_id for s in sandboxes if _rests_on_snapshot(s)]
    endings = tables.sessions.query(_ENDINGS, ids=session_ids) if session_ids else ()
    expiring = tables.snapshots.query(_EXPIRIES, ids=snapshot_ids) if snapshot_ids else ()
    reasons = {session_id: ending.reason for session_id, ending in endings if ending}
    pauses = {session_id for session_id, ending in endings if ending and ending.pauses}
    saved = [s.snapshot_id for s in sandboxes if s.session_id in pauses and _rests_on_snapshot(s)]
    memories = {key for (key,) in tables.memories.query(_MEMORIES, ids=saved)} if saved else ()
    expiries = {row[0]: row[1] for row in expiring}
    return [
        Stop(
            reasons.get(each.session_id),
            expiries.get(each.snapshot_id or "") if _rests_on_snapshot(each) else None,
            each.session_id in pauses and each.snapshot_id in memories,
        )
        for each in sandboxes
    ]


def _rests_on_snapshot(sandbox: Sandbox) -> bool:
    return sandbox.snapshot_id is not None and sandbox.status in ("stopped", "failed")
