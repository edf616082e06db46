"""Records which subvolumes a btrfs volume descends from, to find when two volumes were last one.

The kernel knows only a snapshot's parent, so its chain breaks when a volume in the middle is
deleted. Each clone's slot therefore keeps the rest of the chain in an attribute. Calls block.
"""

import errno
import os
import struct
from pathlib import Path

from pinfold.host.linux import btrfs

_ATTRIBUTE = "trusted.pinfold.ancestry"
_FORMAT = b"\x01"
_ANCESTOR = struct.Struct("<16sQ")
_MOST_ANCESTORS = 128
"""The most ancestors that a volume remembers. This many fit in btrfs's smallest leaf."""
_NEVER = 1 << 63


def record_ancestry(source: Path, clone: Path) -> None:
    """Record the ancestors of the subvolume `source` for the snapshot about to be at `clone`."""
    info = btrfs.subvolume_info(source)
    ancestors = list(_ancestors(source, info).items())[: _MOST_ANCESTORS - 1]
    if ancestors:
        record = _FORMAT + info.uuid + b"".join(_ANCESTOR.pack(*each) for each in ancestors)
        os.setxattr(clone.parent, _ATTRIBUTE, record)


def find_divergence(first: Path, second: Path) -> int | None:
    """Return the last transaction at whose end two subvolumes are known to have been one."""
    ours, theirs = _line(first), _line(second)
    return max((min(ours[uuid], theirs[uuid]) for uuid in ours.keys() & theirs), default=None)


def _line(subvolume: Path) -> dict[bytes, int]:
    """Return a subvolume's ancestors, and itself as one that it has never left."""
    info = btrfs.subvolume_info(subvolume)
    return {info.uuid: _NEVER, **_ancestors(subvolume, info)}


def _ancestors(subvolume: Path, info: btrfs.Subvolume) -> dict[bytes, int]:
    """Map each ancestor's uuid, nearest first, to the transaction in which this line left it."""
    if not any(info.parent_uuid):
        return {}
    parent = info.parent_uuid
    return {parent: info.created_transaction, **_recorded_ancestors(subvolume.parent, parent)}


def _recorded_ancestors(slot: Path, parent_uuid: bytes) -> dict[bytes, int]:
    """Read the parent's ancestors. A record in doubt gives none, which only costs a full walk."""
    try:
        record = os.getxattr(slot, _ATTRIBUTE)
    except OSError as error:
        if error.errno != errno.ENODATA:
            raise
        return {}
    # A record that was copied from another filesystem names another parent.
    header = _FORMAT + parent_uuid
    entries = record[len(header) :]
    if not record.startswith(header) or len(entries) % _ANCESTOR.size:
        return {}
    return dict(_ANCESTOR.iter_unpack(entries))
