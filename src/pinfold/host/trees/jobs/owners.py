"""Rewrite each id in an entry's metadata, those inside ACLs and file capabilities included."""

import struct
from collections.abc import Callable

from pinfold.host.trees.jobs.inodes import ACLS, CAPABILITY, Metadata

_ACL_HEADER_BYTES = 4
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_TAGS_WITH_IDS = (0x02, 0x08)
_CAPABILITY_2 = struct.Struct("<I16s")
_CAPABILITY_3 = struct.Struct("<I16sI")
_CAPABILITY_EFFECTIVE = 1


def map_ids(metadata: Metadata, convert: Callable[[int], int]) -> Metadata:
    """Raises struct.error for an attribute of the wrong length."""
    xattrs = dict(metadata.xattrs)
    for key, value in xattrs.items():
        if key in ACLS:
            xattrs[key] = _map_acl(value, convert)
        elif key == CAPABILITY:
            xattrs[key] = _map_capability(value, convert)
    return metadata._replace(uid=convert(metadata.uid), gid=convert(metadata.gid), xattrs=xattrs)


def _map_acl(value: bytes, convert: Callable[[int], int]) -> bytes:
    return value[:_ACL_HEADER_BYTES] + b"".join(
        _ACL_ENTRY.pack(tag, allowed, convert(who) if tag in _ACL_TAGS_WITH_IDS else who)
        for tag, allowed, who in _ACL_ENTRY.iter_unpack(value[_ACL_HEADER_BYTES:])
    )


def _map_capability(value: bytes, convert: Callable[[int], int]) -> bytes:
    """Revision 3 names the root whose namespace it holds in. Revision 2 means id 0."""
    if len(value) == _CAPABILITY_2.size:
        value += bytes(4)
    magic, sets, root = _CAPABILITY_3.unpack(value)
    effective = magic & _CAPABILITY_EFFECTIVE
    if root := convert(root):
        return _CAPABILITY_3.pack(3 << 24 | effective, sets, root)
    return _CAPABILITY_2.pack(2 << 24 | effective, sets)
