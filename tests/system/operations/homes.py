"""Homes to back up and to remove, and a view of their files that shares no code with a backup."""

import struct
from pathlib import Path

from tests.support import leftovers
from tests.support.trees import describe


def config(driver, cache):
    """With a cache of its own, so that no uninstall can reach the machine's."""
    return f'[storage]\ndriver = "{driver}"\n[images]\ncache = "{cache}"\n'


def tree(server, volume):
    """Through the server's own mounts, where the pool is."""
    volumes = Path(f"/proc/{server.pid}/root{server.home}/volumes")
    (found,) = (
        path
        for slots in ("slots", "pool/slots")
        for name in ("files", "upper")
        if (path := volumes / slots / volume / "tree" / name).exists()
    )
    return found


def sealed_volumes(server):
    query = "SELECT volume FROM drive_versions UNION SELECT volume FROM snapshots"
    return {volume for (volume,) in leftovers.rows(server.home, query) if volume}


def unshifted(root, ids):
    """All about each path, with the ids that a sandbox sees, in ACLs and capabilities too."""

    def within(key, value):
        if key.startswith("user."):
            return value
        words = struct.unpack(f"<{len(value) // 4}I", value[: len(value) // 4 * 4])
        return [
            word if ids.in_sandbox(word) is None else ids.in_sandbox(word) for word in words
        ] or value

    described = {}
    for name, (mode, uid, gid, mtime, content, xattrs, first) in describe(root).items():
        if mode >> 12 == 0o02:
            described[name] = "whiteout", content
            continue
        # An overlay's hints about inode numbers hold only on the filesystem that they were made on.
        hints = ("trusted.overlay.origin", "trusted.overlay.impure", "trusted.overlay.uuid")
        kept = {
            key: value if key.startswith("trusted.") else within(key, value)
            for key, value in xattrs.items()
            if key not in hints
        }
        described[name] = (
            mode,
            ids.in_sandbox(uid),
            ids.in_sandbox(gid),
            mtime,
            content,
            kept,
            first,
        )
    return described


def volume_files(server, volumes):
    return {volume: unshifted(tree(server, volume), server.ids) for volume in volumes}


def image_files(server):
    found = server.home.glob("images/sha256/*/rootfs")
    return {each.parent.name: unshifted(each, server.ids) for each in found}


def commit(server, drive, script, **mount):
    """A new version of the drive."""
    box = server.api.create(persistent=False, mounts={"/d": {"drive": drive, **mount}})
    output = box.sh(script, cwd="/d")
    box.delete()
    return output
