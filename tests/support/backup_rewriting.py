"""Changing a backup with tar, zstd and SHA-256 alone, as docs/reference/storage.md describes it."""

import hashlib
import io
import json
import tarfile

import zstandard

_PART = 4 << 20


def streams_of(backup):
    """Return the content of each, by name."""
    streams = {}
    with tarfile.open(fileobj=io.BytesIO(backup)) as archive:
        for member in archive.getmembers()[:-1]:
            name, packed, _ = member.name.partition(".zst.")
            content = archive.extractfile(member).read()
            content = zstandard.decompress(content) if packed else content
            streams[name] = streams.get(name, b"") + content
    return streams


def rewritten(backup, change):
    """`change` is given each stream's name and content, which is parsed if it is JSON."""
    result = b""
    for name, content in streams_of(backup).items():
        if name.endswith(".json"):
            content = json.dumps(change(name, json.loads(content))).encode()
        else:
            content = change(name, content)
        if name == "backup.json":
            result += _member(name, content)
            continue
        for number, start in enumerate(range(0, len(content) + 1, _PART)):
            part = zstandard.compress(content[start : start + _PART])
            result += _member(f"{name}.zst.{number:08d}", part)
    checksum = hashlib.sha256(result).hexdigest()
    return result + _member("sha256", f"{checksum}\n".encode()) + bytes(1024)


def _member(name, content):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    return info.tobuf() + content + bytes(-len(content) % 512)
