"""This module finds sandboxes and snapshots, and what still has files, among very many."""

from dataclasses import dataclass
from typing import TypeVar

import sqlalchemy as sa

from pinfold.control.catalog import schema
from pinfold.control.catalog.rows import Condition, Rows
from pinfold.control.catalog.tables import Tables
from pinfold.model.records import Page, PageRequest, Sandbox, Session, Snapshot

R = TypeVar("R", Session, Snapshot)

_FEW = 500


@dataclass(frozen=True, slots=True)
class SandboxFilter:
    """Says which sandboxes to list. A part that is empty admits all."""

    prefix: str = ""
    tags: tuple[tuple[str, str], ...] = ()
    snapshot_ids: tuple[str, ...] = ()
    """A sandbox's current snapshot must be one of these."""

    def matches(self, sandbox: Sandbox) -> bool:
        return (
            sandbox.name.startswith(self.prefix)
            and set(self.tags) <= sandbox.config.tags.items()
            and (not self.snapshot_ids or sandbox.snapshot_id in self.snapshot_ids)
        )


@dataclass(frozen=True, slots=True)
class SnapshotFilter:
    """Says which snapshots to list. A part that is None admits all."""

    sandbox_name: str | None = None
    is_deleted: bool | None = None
    family_of: str | None = None
    """The id of a snapshot, with which they must share an ancestor."""


def search_sandboxes(
    tables: Tables, project: str, page: PageRequest, wanted: SandboxFilter
) -> Page[Sandbox]:
    """Return a page of the sandboxes that pass a filter.

    With few matches it is faster to fetch and sort them, and with many to scan in page order.
    SQLite cannot predict which case applies, so this counts each index's matches first.
    """
    rows, tag, prefix = tables.sandboxes, schema.sandbox_tags.c, wanted.prefix
    conditions, lookups = rows.starting_with("name", prefix), []
    if wanted.snapshot_ids:
        resumes = rows.c.snapshot_id.in_(wanted.snapshot_ids)
        lookups.append(sa.select(rows.c.id).where(resumes))
        conditions += [resumes, _unindexed(rows.c.project) == project]
    if prefix:
        named = rows.c.name.between(prefix, prefix + "\U0010ffff")
        lookups.append(sa.select(rows.c.id).where(rows.c.project == project, named))
    for key, value in wanted.tags:
        tagged = (tag.project == project) & (tag.key == key) & (tag.value == value)
        lookups.append(sa.select(tag.sandbox_id).where(tagged))
        conditions.append(sa.exists().where(tagged, tag.sandbox_id == rows.c.id))
    for lookup in lookups:
        ids = tables.connection.execute(lookup.limit(_FEW + 1)).scalars().all()
        if len(ids) <= _FEW:
            # Filtering by project too would make SQLite scan the index of all its sandboxes.
            return rows.page(page, rows.c.id.in_(ids), *conditions)
    return rows.page(page, *conditions, project=project)


def search_snapshots(
    tables: Tables, project: str, page: PageRequest, wanted: SnapshotFilter
) -> Page[Snapshot]:
    """Return a page of the snapshots that pass a filter."""
    rows = tables.snapshots
    conditions: list[Condition] = []
    named = {"sandbox_name": wanted.sandbox_name} if wanted.sandbox_name else {}
    if wanted.is_deleted is not None:
        volume = _unindexed(rows.c.volume)
        conditions.append(volume.is_(None) if wanted.is_deleted else volume.is_not(None))
    if wanted.family_of is not None:
        if not (member := rows.first(id=wanted.family_of, project=project)):
            return Page([], None)
        conditions.append(rows.c.root_id == member.root_id)
    return rows.page(page, *conditions, project=project, **named)


def with_files(rows: Rows[R], *conditions: Condition) -> list[R]:
    """Return the sessions that have not ended, or the snapshots that are not deleted, oldest first.

    Most rows are history. SQLite would read them all for IS NOT NULL, or to save itself the sort.
    """
    ids = sa.select(rows.c.id).where(rows.c.volume > "", *conditions).correlate(None)
    return rows.all(rows.c.id.in_(ids))


def _unindexed(column: sa.ColumnElement[str]) -> sa.ColumnElement[str]:
    """Keep SQLite from choosing a column's index, where another one narrows the search more."""
    return column.concat("")
