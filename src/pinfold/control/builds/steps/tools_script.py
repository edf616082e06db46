"""Runs in a sandbox of the built-in image, where it turns a download or an archive into parcels.

It fetches the variable URL if that is set, and else reads an archive on stdin. It may import only
the standard library. guest/applets/build/build.h describes a parcel.
"""

import contextlib
import hashlib
import os
import posixpath
import shutil
import stat
import struct
import subprocess
import sys
import tarfile
import threading
from typing import IO

HEAD_BYTES = tarfile.BLOCKSIZE
NO_ARCHIVE = 3
"""The exit code if stdin holds no archive. Nothing has been put out then."""

_PARCEL = struct.Struct("<IIIIIIQQqq")
_LOOSE, _UNPACKED = 1, 4
_CHUNK_BYTES = 256 << 10
_DOWNLOAD = "/download"
_DECOMPRESSORS = {
    b"\x1f\x8b\x08": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    # pzstd starts with a frame to skip.
    b"\x50\x2a\x4d\x18": "zstd",
}
_TYPES = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
}
_ATTRIBUTE = "SCHILY.xattr."


def may_be_archive(head: bytes) -> bool:
    """Say whether a file's start is that of a compressed file, or a tar header by its checksum."""
    total = b"%o" % (sum(head[:148]) + sum(b" " * 8) + sum(head[156:]))
    is_tar = len(head) == HEAD_BYTES and head[148:156].strip(b" \0").lstrip(b"0") == total
    return is_tar or head.startswith(tuple(_DECOMPRESSORS))


def _download(url: str, checksum: str) -> None:
    """Fetch a URL. Its time is the server's, or else the epoch, as in Docker."""
    quoted = url.replace("\\", "\\\\").replace('"', '\\"')
    options = "--proto", "=http,https", "--proto-redir", "=http,https", "--speed-time", "300"
    command = [
        "curl",
        "-fsSLgR",
        *options,
        "-K",
        "-",
        "-o",
        _DOWNLOAD,
        "-w",
        "%header{last-modified}",
    ]
    done = subprocess.run(command, input=f'url = "{quoted}"'.encode(), stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(1)
    if not done.stdout:
        os.utime(_DOWNLOAD, (0, 0))
    if checksum:
        algorithm = checksum.partition(":")[0]
        with open(_DOWNLOAD, "rb") as file:
            found = f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"
        if found != checksum:
            sys.exit(f"its checksum is {found}, but --checksum wants {checksum}")


def _put_download(name: bytes, out: IO[bytes]) -> None:
    with open(_DOWNLOAD, "rb") as file:
        status = os.fstat(file.fileno())
        sizes = len(name), 0, 0, status.st_size
        out.write(_PARCEL.pack(stat.S_IFREG | 0o600, 0, 0, _LOOSE, *sizes, int(status.st_mtime), 0))
        out.write(name)
        shutil.copyfileobj(file, out, _CHUNK_BYTES)


def _put_archive(source: IO[bytes], out: IO[bytes]) -> bool:
    """Put out an archive's entries, or return False if `source` holds none."""
    head = source.read(HEAD_BYTES)
    tool = next((name for magic, name in _DECOMPRESSORS.items() if head.startswith(magic)), None)
    command = [tool, "-dc"] if tool else ["cat"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin
    assert process.stdout
    threading.Thread(target=_feed, args=(head, source, process.stdin), daemon=True).start()
    try:
        archive = tarfile.open(fileobj=process.stdout, mode="r|", tarinfo=_StrictHeader)  # noqa: SIM115
    except tarfile.TarError:
        return False
    if not archive.firstmember:  # type: ignore[attr-defined]
        return False
    # An entry without a name makes the destination a directory.
    out.write(_PARCEL.pack(stat.S_IFDIR, *[0] * 9))
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        _put_member(archive, member, out)
    # A checksum comes last. gzip's code 2 only warns of padding.
    while process.stdout.read(_CHUNK_BYTES):
        pass
    if process.wait() not in ((0, 2) if tool == "gzip" else (0,)):
        sys.exit("the archive is damaged")
    return True


class _StrictHeader(tarfile.TarInfo):
    """Reads headers as usual, but never takes a damaged one for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictHeader":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(str(error)) from None


def _feed(head: bytes, source: IO[bytes], pipe: IO[bytes]) -> None:
    with contextlib.suppress(OSError, ValueError), pipe:
        pipe.write(head)
        shutil.copyfileobj(source, pipe, _CHUNK_BYTES)


def _put_member(archive: tarfile.TarFile, member: tarfile.TarInfo, out: IO[bytes]) -> None:
    if not (name := _inside(member.name)):
        return
    target = _inside(member.linkname) if member.islnk() else b""
    target = os.fsencode(member.linkname) if member.issym() else target
    attributes = b""
    for key, text in member.pax_headers.items():
        if key.startswith((f"{_ATTRIBUTE}user.", f"{_ATTRIBUTE}security.capability")):
            value = os.fsencode(text)
            attributes += os.fsencode(key.removeprefix(_ATTRIBUTE)) + b"\0"
            attributes += struct.pack("<I", len(value)) + value
    kind = _TYPES.get(member.type, stat.S_IFREG)
    content = archive.extractfile(member) if kind == stat.S_IFREG and not member.islnk() else None
    sizes = len(name), len(target), len(attributes), member.size if content else 0
    time = int(member.mtime // 1), int(member.mtime % 1 * 1e9)
    mode = kind | stat.S_IMODE(member.mode)
    out.write(_PARCEL.pack(mode, member.uid, member.gid, _UNPACKED, *sizes, *time))
    out.write(name + target + attributes)
    if content:
        shutil.copyfileobj(content, out, _CHUNK_BYTES)


def _inside(name: str) -> bytes:
    path = posixpath.normpath(name.lstrip("/"))
    if path.partition("/")[0] == "..":
        sys.exit(f"its entry {name[:200]!r} leads out of the destination")
    return b"" if path == "." else os.fsencode(path)


def main() -> None:
    with open(sys.stdout.fileno(), "wb", _CHUNK_BYTES, closefd=False) as out:
        if url := os.environ.get("URL"):
            _download(url, os.environ["CHECKSUM"])
            if not (os.environ["UNPACK"] and _put_archive(open(_DOWNLOAD, "rb"), out)):  # noqa: SIM115
                _put_download(os.environb[b"NAME"], out)
        elif not _put_archive(open(0, "rb", closefd=False), out):  # noqa: SIM115
            sys.exit(NO_ARCHIVE)


if __name__ == "__main__":
    try:
        main()
    except (tarfile.TarError, struct.error, OverflowError, ValueError) as damage:
        sys.exit(f"the archive is damaged ({damage})")
