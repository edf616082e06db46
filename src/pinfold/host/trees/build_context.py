"""Keeps the copy of a build's context in a volume, with a listing that no sandbox sees."""

import json
from collections.abc import AsyncIterable
from pathlib import Path
from typing import NamedTuple

from pinfold.host.confined.run import Job, Tree, run_job
from pinfold.host.ids import IdRange
from pinfold.host.trees.jobs.build_context import apply_changes
from pinfold.model.build_context import MAX_ENTRIES

_LISTING = "listing.json"


class ContextEntry(NamedTuple):
    """An entry describes one path of a context. The server worked out all but its stamp."""

    mode: int
    size: int
    checksum: str
    target: str
    stamp: str


async def update_context(
    tree: Path, ids: IdRange, changes: AsyncIterable[bytes], *, max_bytes: int
) -> None:
    """Apply a tar of changes to a tree and to its listing. A failure leaves part of the work."""
    arguments = {
        "root": f"/volume/{tree.name}",
        "listing": f"/volume/{_LISTING}",
        "owner": ids.base,
        "max_bytes": max_bytes,
        "max_entries": MAX_ENTRIES,
    }
    job = Job(apply_changes, {"/volume": Tree(tree.parent, writable=True)}, arguments)
    await run_job(job, changes)


def read_listing(tree: Path) -> dict[str, ContextEntry]:
    """Return the entries of a tree that `update_context` has filled, by path."""
    listed = json.loads(tree.with_name(_LISTING).read_bytes())
    return {path: ContextEntry(*fields) for path, fields in listed.items()}
