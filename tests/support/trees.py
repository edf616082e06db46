"""Trees to test with, and a description of them that shares no code with the product."""

import hashlib
import os
import random
import stat
import struct
from pathlib import Path

from pinfold.host.ids import IdRange
from pinfold.host.trees.archive import export_tree, import_tree

IDS = IdRange(0x7100_0000, 0x4100_0000)
OTHER_IDS = IdRange(0x7200_0000, 0x9200_0000)
NOT_UTF8 = os.fsdecode(b"caf\xe9")
_NAMES = ["a", "b", "a.b", "c d", "é", NOT_UTF8, "x" * 255, ".wh.a", ".wh..wh..opq", "=%\n", "-"]


def acl(user):
    none = 0xFFFFFFFF
    entries = [(1, 7, none), (2, 5, user), (4, 5, none), (8, 4, user + 1), (16, 5, none)]
    entries.append((32, 0, none))
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def capability(root):
    return struct.pack("<6I", 0x03000001, 1 << 10, 0, 0, 0, root)


def directory(path):
    path.mkdir(parents=True)
    return path


def make_rich_tree(root, ids=IDS):
    """One of everything that must survive."""
    shared = directory(root / "shared")
    (shared / "before-the-acl").write_text("inherits nothing")
    (root / NOT_UTF8).write_bytes(b"\0\xff")
    (root / "empty").touch()
    (root / "tool").write_text("#!/bin/sh")
    os.link(root / "tool", shared / "same-tool")
    (root / "escape").symlink_to("/etc/passwd")
    (root / "long").symlink_to(f"{NOT_UTF8}/" * 200)
    os.mkfifo(root / "fifo")
    os.mknod(root / "socket", stat.S_IFSOCK | 0o755)
    with (root / "sparse").open("wb") as file:
        for offset in (1 << 20, 20 << 20):
            file.seek(offset)
            file.write(b"island")
        file.truncate(30 << 20)
    for number, path in enumerate([root, *sorted(root.rglob("*"))]):
        os.chown(path, ids.base + number, ids.base + 1000, follow_symlinks=False)
        os.utime(path, ns=(0, 1_234_567_890_123_456_789 + number), follow_symlinks=False)
    os.chown(root / "fifo", ids.on_host(197_609), ids.on_host(ids.size - 1))
    os.utime(root / "empty", ns=(0, -1_500_000_001))
    (root / "tool").chmod(0o6755)
    shared.chmod(0o3770)
    os.setxattr(root / "tool", "security.capability", capability(ids.base))
    os.setxattr(root / "empty", "user.a=%3D", b"\xff\n\0")
    os.setxattr(root / NOT_UTF8, "system.posix_acl_access", acl(ids.base + 7))
    os.setxattr(shared, "system.posix_acl_default", acl(ids.on_host(65_536)))


def scramble(root, seed, steps=40, ids=IDS):
    """Random changes of every kind, which never reach outside `root`."""
    chance = random.Random(seed)
    os.chown(root, ids.base, ids.base)
    for _ in range(steps):
        entries = sorted(root.rglob("*"))
        real = [each for each in entries if not each.is_symlink()]
        files = [each for each in real if each.is_file()]
        path = chance.choice([root, *filter(Path.is_dir, real)]) / chance.choice(_NAMES)
        if os.path.lexists(path):
            _alter(path, chance, ids)
            continue
        match chance.choice(["directory", "directory", "file", "file", "symlink", "link", "fifo"]):
            case "directory":
                path.mkdir()
            case "symlink":
                path.symlink_to(chance.choice(["missing", "../missing", "/missing"]))
            case "link" if files:
                os.link(chance.choice(files), path)
            case "fifo":
                os.mkfifo(path)
            case _:
                with path.open("wb") as file:
                    file.seek(chance.choice([0, 0, 300_000]))
                    file.write(chance.randbytes(chance.choice([0, 1, 511, 512, 5000])))
        os.chown(path, ids.base + chance.randrange(65536), ids.base, follow_symlinks=False)


def _alter(path, chance, ids):
    if not path.is_dir() and (not path.is_file() or chance.random() < 0.4):
        path.unlink()
        return
    match chance.randrange(4):
        case 0:
            path.chmod(chance.randrange(0o10000))
        case 1:
            os.setxattr(path, "user.note", chance.randbytes(8))
        case 2 if path.is_dir():
            os.setxattr(path, "system.posix_acl_default", acl(ids.base + chance.randrange(99)))
        case _:
            os.utime(path, ns=(0, chance.randrange(1 << 60)))


def describe(root, *, times=True, links=True):
    """Everything about each path that a copy must keep."""
    described = {}
    first_names = {}
    for path in [root, *sorted(root.rglob("*"))]:
        status = path.lstat()
        name = str(path.relative_to(root))
        keys = os.listxattr(path, follow_symlinks=False)
        content = status.st_rdev
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            content = hashlib.sha256(path.read_bytes()).hexdigest()
        described[name] = (
            status.st_mode,
            status.st_uid,
            status.st_gid,
            status.st_mtime_ns if times or not stat.S_ISDIR(status.st_mode) else None,
            content,
            {key: os.getxattr(path, key, follow_symlinks=False) for key in keys},
            first_names.setdefault((status.st_dev, status.st_ino), name) if links else None,
        )
    return described


def make_deep_tree(root, depth, leaf=b"bottom"):
    fd = os.open(root, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir(b"\xff", dir_fd=fd)
        fd, parent = os.open(b"\xff", os.O_RDONLY, dir_fd=fd), fd
        os.close(parent)
    with open(os.open("leaf", os.O_WRONLY | os.O_CREAT, dir_fd=fd), "wb") as file:
        file.write(leaf)
    os.link("leaf", root / "top-link", src_dir_fd=fd)
    os.close(fd)


def deep_leaf(root, depth):
    """The content of the file at the bottom, and its number of names."""
    fd = os.open(root, os.O_RDONLY)
    for name in [b"\xff"] * depth + [b"leaf"]:
        fd, parent = os.open(name, os.O_RDONLY, dir_fd=fd), fd
        os.close(parent)
    with open(fd, "rb") as file:
        return file.read(), os.fstat(fd).st_nlink


async def exported(root, ids=IDS, *, layer=False):
    return b"".join([chunk async for chunk in export_tree(root, ids, layer=layer)])


async def import_bytes(root, archive, ids=IDS, *, layer=False, max_bytes=64 << 20):
    async def chunks():
        yield archive

    await import_tree(root, ids, chunks(), layer=layer, max_bytes=max_bytes)
