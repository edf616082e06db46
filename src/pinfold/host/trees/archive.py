"""A tree as a stream of PAX tar that any installation can import, and GNU tar can read.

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
"""

from collections.abc import AsyncGenerator, AsyncIterable
from pathlib import Path

from pinfold.host.confined.run import Job, Tree, run_job, stream_job
from pinfold.host.ids import IdRange
from pinfold.host.trees.jobs.pack import pack
from pinfold.host.trees.jobs.unpack import unpack


def export_tree(path: Path, ids: IdRange, *, layer: bool) -> AsyncGenerator[bytes]:
    """The archive of a tree that has no writer. Close the generator to stop early."""
    return stream_job(Job(pack, {"/tree": Tree(path)}, _arguments(ids, layer)))


async def import_tree(
    path: Path, ids: IdRange, source: AsyncIterable[bytes], *, layer: bool, max_bytes: int
) -> None:
    """Fill the empty directory `path`. Nothing is synced, and a failure leaves part of the tree.

    Raises InvalidRequestError for a damaged or unsafe archive, and TooLargeError once its data
    and attributes, plus 512 bytes for each directory or empty entry, pass `max_bytes`.
    """
    arguments = _arguments(ids, layer) | {"max_bytes": max_bytes}
    await run_job(Job(unpack, {"/tree": Tree(path, writable=True)}, arguments), source)


def _arguments(ids: IdRange, layer: bool) -> dict[str, object]:
    # As host root, which shifts the ids itself: only it may touch an overlay's markers.
    return {"root": "/tree", "base": ids.base, "count": ids.size, "layer": layer}
