"""Converts a tree to and from PAX tar that any installation can import, and GNU tar can read.

- Paths are relative and raw bytes, parents first; the top is `./`. Times are mtimes, in ns.
- Ids are the sandbox's own, in ACLs and file capabilities too. One outside its range is 65534.
- `user.*`, ACLs and `security.capability` are `SCHILY.xattr.*` records, with raw values.
- A file with holes is in GNU sparse format 1.0.
- A socket is a FIFO with the record `PINFOLD.kind=socket`. Devices are left out.

A layer, the upper directory of an overlay, has OCI's whiteouts as well:

- An empty `.wh.NAME` removes NAME, and `.wh..wh..opq` makes its directory opaque.
- `PINFOLD.kind=literal` marks a real entry whose name starts with `.wh.`, and
  `PINFOLD.kind=whiteout` the removal of a file named `.wh..opq`.
- `PINFOLD.redirect` on a renamed directory gives its place in the image: an absolute path, or
  its old name in the same parent.

An archive made against an earlier tree omits data that the earlier file at the same path has:

- `PINFOLD.shared=START-END,...` on a sparse file lists the holes to fill from that file.
- `PINFOLD.shared=inode` makes the entry a hard link to it.

A brief archive, which only `restore_tree` reads, does not grow with the square of a tree's depth:

- `PINFOLD.same=N` says that a path goes on from the first N bytes of the one before.
"""

import os
from collections.abc import AsyncGenerator, AsyncIterable
from pathlib import Path

from pinfold.host.confined.run import Job, Tree, run_job, stream_job
from pinfold.host.ids import IdRange
from pinfold.host.trees.jobs.pack import pack, pack_for_oci
from pinfold.host.trees.jobs.unpack import unpack
from pinfold.model.units import GIB, TIB

UNLIMITED_BYTES = 1024 * TIB
_MOST_RESTORED_HEADER_BYTES = GIB
"""The header limit in a restore. It fits any file's xattrs, so no sandbox can break a backup."""


def export_tree(
    path: Path, ids: IdRange, *, layer: bool, earlier: Path | None = None, brief: bool = False
) -> AsyncGenerator[bytes]:
    """Stream the archive of a tree that has no writer. Close the generator to stop early."""
    trees, arguments = {"/tree": Tree(path)}, _arguments(ids, layer) | {"brief": brief}
    if earlier:
        trees["/earlier"], arguments["earlier"] = Tree(earlier), "/earlier"
    return stream_job(Job(pack, trees, arguments))


def export_oci_layer(path: Path, ids: IdRange) -> AsyncGenerator[bytes]:
    """Stream a tree as a layer that other container tools read. It is the same each time."""
    arguments = {"root": "/tree", "bases": [ids.base, ids.high_base]}
    return stream_job(Job(pack_for_oci, {"/tree": Tree(path)}, arguments))


async def import_tree(
    path: Path, ids: IdRange, source: AsyncIterable[bytes], *, layer: bool, max_bytes: int
) -> None:
    """Unpack an archive into the empty `path`, without syncing. A failure leaves part of the tree.

    Raises InvalidRequestError for a damaged or unsafe archive, and TooLargeError once its data
    and attributes, plus 512 bytes for each directory or empty entry, pass `max_bytes`.
    """
    arguments = _arguments(ids, layer) | {"max_bytes": max_bytes}
    await run_job(Job(unpack, {"/tree": Tree(path, writable=True)}, arguments), source)


async def restore_tree(
    path: Path,
    ids: IdRange,
    source: AsyncIterable[bytes],
    *,
    layer: bool,
    earlier: Path | None,
    may_link: bool = False,
) -> None:
    """Import a backup's tree, of any size, given the earlier tree that it was made against.

    With `may_link` the helper sees all below the two trees' common parent, since no hard link can
    cross from one mount to another.
    """
    trees = {"/tree": Tree(path, writable=True)}
    arguments = _arguments(ids, layer) | {"brief": True}
    arguments |= {"max_bytes": UNLIMITED_BYTES, "max_header_bytes": _MOST_RESTORED_HEADER_BYTES}
    if earlier and may_link:
        common = Path(os.path.commonpath([path, earlier]))
        trees["/tree"] = Tree(common, writable=True)
        arguments["root"] = f"/tree/{path.relative_to(common)}"
        arguments["earlier"] = f"/tree/{earlier.relative_to(common)}"
    elif earlier:
        trees["/earlier"], arguments["earlier"] = Tree(earlier), "/earlier"
    await run_job(Job(unpack, trees, arguments), source)


def _arguments(ids: IdRange, layer: bool) -> dict[str, object]:
    # As host root, which shifts the ids itself: only it may touch an overlay's markers.
    return {"root": "/tree", "bases": [ids.base, ids.high_base], "layer": layer}
