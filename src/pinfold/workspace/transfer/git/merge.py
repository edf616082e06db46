"""Merging two versions of a file that come from one base."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from pinfold.model.units import MIB
from pinfold.workspace.transfer.git.objects import Objects
from pinfold.workspace.transfer.git.packs import PackWriter
from pinfold.workspace.transfer.records import Entry

MAX_MERGE_BYTES = 64 * MIB


class Merge(NamedTuple):
    entry: Entry | None
    conflict: str | None = None
    marked: bool = False
    """Whether `entry` shows the conflict with markers. If not, a conflict has no result."""


def merge(
    objects: Objects,
    writer: PackWriter,
    base: Entry | None,
    local: Entry | None,
    sandbox: Entry | None,
) -> Merge:
    if local in (base, sandbox):
        return Merge(sandbox)
    if sandbox == base:
        return Merge(local)
    if local is None:
        return Merge(None, "deleted here, and changed in the sandbox")
    if sandbox is None:
        return Merge(None, "changed here, and deleted in the sandbox")
    if base is None:
        return Merge(None, "it exists here, and the sandbox made another")
    if base.is_symlink or local.is_symlink or sandbox.is_symlink:
        return Merge(None, "both sides changed it, and a symlink cannot be merged")
    mode = sandbox.mode if local.mode == base.mode else local.mode
    if local.oid in (base.oid, sandbox.oid):
        return Merge(Entry(mode, sandbox.oid))
    if sandbox.oid == base.oid:
        return Merge(Entry(mode, local.oid))
    sides = {"local": local.oid, "base": base.oid, "sandbox": sandbox.oid}
    if max(objects.sizes(sides.values()).values()) > MAX_MERGE_BYTES:
        return Merge(None, "both sides changed it, and it is too large to merge")
    with tempfile.TemporaryDirectory(dir=objects.directory) as scratch:
        for name, oid in sides.items():
            if b"\0" in (content := objects.read(oid)):
                return Merge(None, "both sides changed it, and it is binary")
            Path(scratch, name).write_bytes(content)
        # Unlike `git merge`, this knows nothing of attributes or drivers.
        labels = [word for name in sides for word in ("-L", name)]
        files = [str(Path(scratch, name)) for name in sides]
        text, conflicts = objects.git.run_for_status(
            "merge-file", "-p", *labels, *files, accept=range(128)
        )
    entry = Entry(mode, writer.add(len(text), [text]))
    return Merge(entry, "both sides changed the same lines", True) if conflicts else Merge(entry)
