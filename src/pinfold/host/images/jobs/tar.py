"""Read a hostile tar as a stream.

`tarfile` decodes each header block. Its own reader is not used: that loads extended headers of
any size, follows chains of them by recursion, keeps every entry in memory, and takes a damaged
header for the end of the archive.
"""

import os
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass

from pinfold.host.images.jobs.streams import Budget, Readable, Slice, drain
from pinfold.host.images.limits import MAX_HEADER_BYTES
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import format_size

_PATH_MAX = 4096
_END = bytes(tarfile.BLOCKSIZE)
_XATTR = "SCHILY.xattr."
_LONG_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_EXTENSIONS = {tarfile.XHDTYPE, tarfile.XGLTYPE, *_LONG_FIELDS}
_RECORD = re.compile(rb"([0-9]{1,9}) ([^=\0]+)=")
_HEADER_COMPLAINT = (
    f"A tar entry has over {format_size(MAX_HEADER_BYTES)} of headers. "
    "Shorten its name or its attributes."
)


@dataclass(frozen=True, slots=True)
class Entry:
    header: tarfile.TarInfo
    """Its name has no `..`, `.` or empty component, and is empty for the root."""
    xattrs: dict[str, bytes]
    content: Readable
    """Readable until the next entry is asked for."""


def read_entries(source: Readable) -> Iterator[Entry]:
    while True:
        try:
            entry = _read_entry(source)
        except (tarfile.HeaderError, ValueError, OverflowError) as error:
            raise InvalidRequestError(
                f"The data is not a valid tar ({str(error)[:100]}). "
                "Export the image again, with docker save or skopeo copy."
            ) from None
        if entry is None:
            return
        yield entry
        drain(entry.content)
        source.read(-entry.header.size % tarfile.BLOCKSIZE)


def clean_name(name: str) -> str:
    """`name` relative to the root, whether or not it starts with a slash."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise InvalidRequestError(f"The tar entry {quoted(name)} contains '..'. Remove it.")
    return "/".join(parts)


def quoted(name: str) -> str:
    """A hostile name, fit for a message."""
    return repr(name if len(name) <= 120 else name[:120] + "...")


def _read_entry(source: Readable) -> Entry | None:
    budget = Budget(MAX_HEADER_BYTES, _HEADER_COMPLAINT)
    fields: dict[str, bytes] = {}
    while (block := source.read(tarfile.BLOCKSIZE)) and block != _END:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        if header.size < 0:
            raise ValueError("negative size")
        if header.type not in _EXTENSIONS:
            _extend(header, fields)
            xattrs = {
                key.removeprefix(_XATTR): value
                for key, value in fields.items()
                if key.startswith(_XATTR)
            }
            return Entry(header, xattrs, Slice(source, header.size))
        budget.spend(tarfile.BLOCKSIZE + header.size)
        body = Slice(source, header.size).read(header.size)
        source.read(-header.size % tarfile.BLOCKSIZE)
        # Global headers are dropped, as container engines drop them.
        if header.type == tarfile.XHDTYPE:
            fields.update(_pax_records(body))
        elif header.type in _LONG_FIELDS:
            fields[_LONG_FIELDS[header.type]] = body.partition(b"\0")[0]
    return None


def _pax_records(body: bytes) -> Iterator[tuple[str, bytes]]:
    start = 0
    while start < len(body):
        match = _RECORD.match(body, start)
        end = start + int(match[1]) if match else 0
        if not match or end <= match.end() or body[end - 1 : end] != b"\n":
            raise ValueError("damaged extended header")
        yield os.fsdecode(match[2]), body[match.end() : end - 1]
        start = end


def _extend(header: tarfile.TarInfo, fields: dict[str, bytes]) -> None:
    header.name = os.fsdecode(fields.get("path") or header.name)
    header.linkname = os.fsdecode(fields.get("linkpath") or header.linkname)
    header.uid = int(fields.get("uid") or header.uid)
    header.gid = int(fields.get("gid") or header.gid)
    header.size = int(fields.get("size") or header.size)
    header.mtime = min(max(0, int(float(fields.get("mtime") or header.mtime))), 1 << 33)
    if header.size < 0:
        raise ValueError("negative size")
    if any("\0" in name or len(name) >= _PATH_MAX for name in (header.name, header.linkname)):
        raise ValueError(f"a name has a NUL byte or {_PATH_MAX} bytes or more")
    if header.type == tarfile.GNUTYPE_SPARSE or any("GNU.sparse." in key for key in fields):
        raise InvalidRequestError(
            f"The tar entry {quoted(header.name)} is a sparse file. Pack it without --sparse."
        )
    if header.type in tarfile.SUPPORTED_TYPES and not header.isreg():
        header.size = 0
    header.name = clean_name(header.name)
