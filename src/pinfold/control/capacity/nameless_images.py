"""Finds the images that a project keeps on disk without naming them."""

from typing import NamedTuple

import sqlalchemy as sa

from pinfold.control.catalog import Tables
from pinfold.host.images.store import ImageStore

_EVERYONE = ""


class NamelessImage(NamedTuple):
    """A nameless image stays because a project's sandbox or snapshot lies on it."""

    project: str
    digest: str
    size_bytes: int


def nameless_images(tables: Tables, store: ImageStore, project: str | None) -> list[NamelessImage]:
    """List those of one project or, with None, of all. Earlier built-in images are nobody's."""
    sandboxes, snapshots, names = tables.sandboxes.c, tables.snapshots.c, tables.images.c
    users = [
        sa.select(sandboxes.project, sandboxes.image_digest),
        sa.select(snapshots.project, snapshots.image_digest).where(snapshots.volume > ""),
    ]
    if project:
        users = [each.where(each.selected_columns.project == project) for each in users]
    used = sa.union(*users).subquery()
    is_named = sa.exists().where(
        names.digest == used.c.image_digest, names.project.in_([used.c.project, _EVERYONE])
    )
    return [
        NamelessImage(owner, digest, store.get(digest).size_bytes)
        for owner, digest in tables.connection.execute(sa.select(used).where(~is_named))
        if digest in store and not store.is_built_in(digest)
    ]
