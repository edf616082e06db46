"""Converts between tar archives and streams of file entries, holding no more than a chunk.

It is asynchronous, since a blocking reader would hold a thread for as long as a slow client likes.
"""

import asyncio
import contextlib
import os
import stat
import sys
import tarfile
import zlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator

from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.io import tar
from pinfold.model.io.streams import ChunkReader
from pinfold.model.machine.execution import FileEntry, TreePiece
from pinfold.model.units import GIB, KIB, format_size

MAX_ENTRIES = 1_000_000
MAX_RATIO = 200
FREE_EXPANSION_BYTES = 2 * GIB
"""An archive may expand freely to this size, then only MAX_RATIO times. Gzip can reach 1,000."""

_KEEP_MODE_RECORD = b"PINFOLD.keepmode"
_CHUNK_BYTES = 256 * KIB
_MAX_HEADER_BYTES = 64 * KIB
_MAX_NAME_BYTES = 4000
_GZIP_MAGIC = b"\x1f\x8b"
_TYPES = {
    tar.FILE: stat.S_IFREG,
    tar.HARD_LINK: stat.S_IFREG,
    tar.DIRECTORY: stat.S_IFDIR,
    tar.SYMLINK: stat.S_IFLNK,
}


async def read_archive(body: AsyncIterable[bytes], *, max_bytes: int) -> AsyncIterator[TreePiece]:
    """Yield the entries of a tar archive, plain or gzipped, each followed by its content."""
    reader = ChunkReader(_expanded(body, max_bytes))
    announced = 0
    try:
        for _ in range(MAX_ENTRIES):
            if (entry := await _next_entry(reader)) is None:
                await _skip_padding(reader)
                return
            if (announced := announced + entry.size) > max_bytes:
                raise _too_large(max_bytes)
            if entry.name:
                yield entry
            async for chunk in reader.stream(entry.size):
                yield chunk
            await reader.read(-entry.size % tar.BLOCK)
    except EOFError:
        raise _damaged("it ends too early") from None
    except tar.TarError as error:
        raise _damaged(str(error)) from None
    raise TooLargeError(f"body: the archive has over {MAX_ENTRIES:,} entries. Send it in parts.")


async def write_archive(pieces: AsyncGenerator[TreePiece]) -> AsyncGenerator[bytes]:
    """Stream entries as a tar archive. Devices, FIFOs and sockets are left out."""
    batch = bytearray()
    padding = 0
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, bytes):
                batch += piece
            elif header := _header(piece):
                batch += bytes(padding) + header
                padding = -piece.size % tar.BLOCK if piece.has_content else 0
            if len(batch) >= _CHUNK_BYTES:
                yield bytes(batch)
                batch.clear()
    yield bytes(batch) + bytes(padding) + tar.END


def _header(entry: FileEntry) -> bytes | None:
    # By `tarfile`, which marks names that are not ASCII so that any platform reads them alike.
    info = tarfile.TarInfo(entry.name)
    info.mode, info.uid, info.gid = stat.S_IMODE(entry.mode), entry.uid, entry.gid
    info.mtime = entry.mtime_ns // 10**9
    if entry.has_content:
        info.size = entry.size
    elif stat.S_ISDIR(entry.mode):
        info.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(entry.mode):
        info.type, info.linkname = tarfile.SYMTYPE, entry.target
    else:
        return None
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


async def _expanded(body: AsyncIterable[bytes], max_bytes: int) -> AsyncIterator[bytes]:
    reader = ChunkReader(body)
    data = await reader.read(len(_GZIP_MAGIC))
    if data != _GZIP_MAGIC:
        while data:
            yield data
            data = await reader.read_some(sys.maxsize)
        return
    inflater = zlib.decompressobj(wbits=31)
    received, produced = len(data), 0
    while True:
        if inflater.eof:  # Parallel compressors write several gzip members.
            inflater = zlib.decompressobj(wbits=31)
        try:
            chunk = inflater.decompress(data, _CHUNK_BYTES)
        except zlib.error as error:
            raise _damaged(f"its gzip data is corrupt ({error})") from None
        produced += len(chunk)
        if produced > 2 * max_bytes + tar.MAX_TRAILER_BYTES:
            raise _too_large(max_bytes)
        if produced > max(FREE_EXPANSION_BYTES, MAX_RATIO * received):
            raise TooLargeError(
                f"body: the archive expands over {MAX_RATIO} times, like a bomb. "
                "If it is real, send it uncompressed."
            )
        yield chunk
        await asyncio.sleep(0)  # A few bytes can expand for a long time.
        data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        if not data and (inflater.eof or not chunk):
            if not (data := await reader.read_some(_CHUNK_BYTES)):
                if inflater.eof:
                    return
                raise EOFError
            received += len(data)


async def _next_entry(reader: ChunkReader) -> FileEntry | None:
    parser = tar.parse_header(_MAX_HEADER_BYTES, tar.Quirk.LOOSE_HEADERS | tar.Quirk.PADDED_RECORDS)
    count = next(parser)
    try:
        while True:
            count = parser.send(await reader.read(count))
    except StopIteration as finished:
        return _entry(finished.value) if finished.value else None


def _entry(header: tar.Header) -> FileEntry:
    """Check a header, and convert it. The name of the archive's top directory comes out empty."""
    spelled = os.fsdecode(header.path)
    name, kind = _relative(spelled), _TYPES.get(header.kind)
    if kind is None or header.is_sparse:
        raise InvalidRequestError(
            f"body: {spelled!r} is a device, FIFO or sparse entry. Leave it out of the archive."
        )
    is_link = header.kind in (tar.HARD_LINK, tar.SYMLINK)
    target = os.fsdecode(header.link) if is_link else ""
    target = _relative(target) if header.kind == tar.HARD_LINK else _checked(target)
    if not (name or header.kind == tar.DIRECTORY) or (is_link and not target):
        raise _damaged(f"the entry {spelled!r} makes no sense")
    mode, mtime_ns = kind | header.mode & 0o7777, min(max(header.mtime_ns, 0), 2**33 * 10**9)
    keep_mode = _KEEP_MODE_RECORD in header.records
    return FileEntry(name, mode, header.data_bytes, mtime_ns, target, keep_mode=keep_mode)


def _relative(name: str) -> str:
    parts = [part for part in _checked(name).split("/") if part not in ("", ".")]
    if ".." in parts:
        raise InvalidRequestError(
            f"body: the archive's entry {name!r} has `..` in it. Remove that."
        )
    return "/".join(parts)


def _checked(name: str) -> str:
    if "\0" in name or len(os.fsencode(name)) > _MAX_NAME_BYTES:
        raise _damaged(f"the name {name[:60]!r} holds a NUL or is over {_MAX_NAME_BYTES} bytes")
    return name


async def _skip_padding(reader: ChunkReader) -> None:
    """Read the zeros that follow the archive's end, which also makes gzip check its checksum."""
    skipped = 0
    while chunk := await reader.read_some(_CHUNK_BYTES):
        skipped += len(chunk)
        if skipped > tar.MAX_TRAILER_BYTES or chunk.strip(b"\0"):
            raise _damaged("data follows its end")


def _too_large(max_bytes: int) -> TooLargeError:
    return TooLargeError(
        f"body: the archive holds more than {format_size(max_bytes)}, which is the sandbox's disk "
        "or the server's limits.upload."
    )


def _damaged(why: str) -> InvalidRequestError:
    return InvalidRequestError(f"body: not a usable tar or tar.gz archive: {why}.")
