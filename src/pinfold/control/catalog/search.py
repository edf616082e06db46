"""This module finds a project's sandboxes by name and tag, quickly even among very many."""

from collections.abc import Sequence

import sqlalchemy as sa

from pinfold.control.catalog import schema
from pinfold.control.catalog.database import Tables
from pinfold.model.records import Page, PageRequest, Sandbox

_FEW = 500


def search_sandboxes(
    tables: Tables,
    project: str,
    page: PageRequest,
    prefix: str | None,
    tags: Sequence[tuple[str, str]],
) -> Page[Sandbox]:
    """Return a page of the sandboxes that have a prefix and tags.

    With few matches it is faster to fetch and sort them, and with many to scan in page order.
    SQLite cannot predict which case applies, so this counts each index's matches first.
    """
    rows, tag = tables.sandboxes, schema.sandbox_tags.c
    conditions, lookups = rows.starting_with("name", prefix), []
    if prefix:
        named = rows.c.name.between(prefix, prefix + "\U0010ffff")
        lookups.append(sa.select(rows.c.id).where(rows.c.project == project, named))
    for key, value in tags:
        tagged = (tag.project == project) & (tag.key == key) & (tag.value == value)
        lookups.append(sa.select(tag.sandbox_id).where(tagged))
        conditions.append(sa.exists().where(tagged, tag.sandbox_id == rows.c.id))
    for lookup in lookups:
        ids = tables.connection.execute(lookup.limit(_FEW + 1)).scalars().all()
        if len(ids) <= _FEW:
            # Filtering by project too would make SQLite scan the index of all its sandboxes.
            return rows.page(page, rows.c.id.in_(ids), *conditions)
    return rows.page(page, *conditions, project=project)
