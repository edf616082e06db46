"""Writes file contents as uncompressed git packs, without running git.

One pass over a file gives its id, the baseline's copy of it, and what the sandbox's git unpacks.
`git add` would take several times as long, and a file for each object.
"""

import hashlib
import itertools
import os
import struct
import uuid
import zlib
from collections.abc import Container, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, Self

from pinfold.model.io.durable import write_durably
from pinfold.model.units import MIB

CHUNK_BYTES = MIB
_PACK_BYTES = 64 * MIB
_BLOCK_BYTES = 0xFFFF
_BLOB = 3
_ZLIB_HEADER = b"\x78\x01"
_LAST_BLOCK = b"\x01\x00\x00\xff\xff"


class WrongSizeError(Exception):
    """A file's content was not as long as its announced size."""


def blob_hash(size: int) -> "hashlib._Hash":
    return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


class PackWriter:
    """A writer adds contents to packs. They are readable and durable once its `with` succeeds."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file: BinaryIO | None = None
        self._offsets: dict[bytes, int] = {}
        self._end = 0
        self._sealer = ThreadPoolExecutor(2)
        self._sealed: list[Future[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        if kind is not None:
            self._offsets.clear()
        self._finish_pack()
        self._sealer.shutdown()
        for each in self._sealed:
            each.result()

    def add(self, size: int, chunks: Iterable[bytes], *, unless: Container[str] = ()) -> str:
        """Add a content unless its id is in `unless`, and return the id. An error adds nothing."""
        file = self._file or self._begin_pack()
        digest, checksum, left = blob_hash(size), 1, size
        written = file.write(_object_header(size))
        try:
            for chunk in chunks:
                if (left := left - len(chunk)) < 0:
                    break
                digest.update(chunk)
                checksum = zlib.adler32(chunk, checksum)
                for start in range(0, len(chunk), _BLOCK_BYTES):
                    block = chunk[start : start + _BLOCK_BYTES]
                    written += file.write(struct.pack("<xHH", len(block), len(block) ^ 0xFFFF))
                    written += file.write(block)
            if left:
                raise WrongSizeError
        except BaseException:
            file.seek(self._end)
            raise
        oid = digest.digest()
        if oid in self._offsets or oid.hex() in unless:
            file.seek(self._end)
        else:
            self._offsets[oid] = self._end
            self._end += written + file.write(_LAST_BLOCK + checksum.to_bytes(4))
            if self._end >= _PACK_BYTES:
                self._finish_pack()
        return oid.hex()

    def _begin_pack(self) -> BinaryIO:
        draft = self._directory / f"tmp_{uuid.uuid4().hex}"
        self._file = draft.open("w+b", buffering=CHUNK_BYTES)
        self._end = self._file.write(bytes(12))
        return self._file

    def _finish_pack(self) -> None:
        file, offsets, self._file, self._offsets = self._file, self._offsets, None, {}
        if file and offsets:
            self._sealed.append(self._sealer.submit(_seal, file, self._end, offsets))
        elif file:
            file.close()
            os.unlink(file.name)


def _object_header(size: int) -> bytes:
    header = bytearray([_BLOB << 4 | size & 0x0F])
    size >>= 4
    while size:
        header[-1] |= 0x80
        header.append(size & 0x7F)
        size >>= 7
    return bytes(header) + _ZLIB_HEADER


def _seal(file: BinaryIO, end: int, offsets: dict[bytes, int]) -> None:
    with file:
        file.truncate(end)
        file.seek(0)
        file.write(struct.pack(">4sII", b"PACK", 2, len(offsets)))
        file.seek(0)
        digest = hashlib.sha1(usedforsecurity=False)
        while chunk := file.read(4 * CHUNK_BYTES):
            digest.update(chunk)
        file.write(digest.digest())
        file.flush()
        os.fsync(file.fileno())
    pack = Path(file.name).with_name(f"pack-{digest.hexdigest()}.pack")
    os.replace(file.name, pack)
    index = _index(offsets, digest.digest())
    write_durably(pack.with_suffix(".idx"), index, mode=pack.stat().st_mode & 0o777)


def _index(offsets: dict[bytes, int], pack_checksum: bytes) -> bytes:
    """Build a pack's index. Version 1 of the format spares a third checksum of every byte."""
    counts = [0] * 256
    for oid in offsets:
        counts[oid[0]] += 1
    rows = b"".join(offsets[oid].to_bytes(4) + oid for oid in sorted(offsets))
    body = struct.pack(">256I", *itertools.accumulate(counts)) + rows + pack_checksum
    return body + hashlib.sha1(body, usedforsecurity=False).digest()
