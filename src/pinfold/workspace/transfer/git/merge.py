"""This module merges the local and the sandbox's version of a file, given their common base."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from pinfold.model.units import MIB
from pinfold.workspace.transfer.git.objects import ObjectStore
from pinfold.workspace.transfer.git.packs import PackWriter
from pinfold.workspace.transfer.records import FileVersion

MAX_MERGE_BYTES = 64 * MIB


class Merge(NamedTuple):
    """A merge gives the resulting version, and the reason if the two sides conflict."""

    version: FileVersion | None
    conflict: str | None = None
    marked: bool = False
    """Whether `version` shows the conflict with markers. If not, a conflict has no result."""


def merge(
    objects: ObjectStore,
    writer: PackWriter,
    base: FileVersion | None,
    local: FileVersion | None,
    sandbox: FileVersion | None,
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
        return Merge(FileVersion(mode, sandbox.oid))
    if sandbox.oid == base.oid:
        return Merge(FileVersion(mode, local.oid))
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
    version = FileVersion(mode, writer.add(len(text), [text]))
    if conflicts:
        return Merge(version, "both sides changed the same lines", marked=True)
    return Merge(version)
