"""These wrappers count, hash and decompress byte streams in bounded pieces."""

import gzip
import hashlib
import zlib
from typing import IO, Protocol, cast

import zstandard

from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.units import MIB, format_size

CHUNK_BYTES = MIB

_GZIP = b"\x1f\x8b\x08"
_ZSTD = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"
_UNSUPPORTED = {b"\xfd7zXZ\x00": "xz", **{b"BZh%d1AY" % level: "bzip2" for level in range(1, 10)}}


class Readable(Protocol):
    """A readable is a blocking stream of bytes."""

    def read(self, size: int, /) -> bytes:
        """Return exactly `size` bytes, or fewer at the end."""


class Allowance:
    """An allowance is a budget that raises TooLargeError with `complaint` once it is overspent."""

    def __init__(self, amount: int, complaint: str) -> None:
        self._left = amount
        self._complaint = complaint

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise TooLargeError(self._complaint)


def size_complaint(max_bytes: int) -> str:
    return (
        f"The image is larger than the limit of {format_size(max_bytes)}. "
        "Use a smaller one, or ask the operator to raise the limit."
    )


class Metered:
    """Reads a stream, and charges the bytes to an `Allowance`."""

    def __init__(self, source: Readable, budget: Allowance) -> None:
        self._source = source
        self._budget = budget

    def read(self, size: int) -> bytes:
        chunk = self._source.read(size)
        self._budget.spend(len(chunk))
        return chunk


class Slice:
    """Reads only the next `size` bytes of a stream, which must have that many."""

    def __init__(self, source: Readable, size: int) -> None:
        self._source = source
        self._left = size

    def read(self, size: int) -> bytes:
        wanted = min(size, self._left)
        chunk = self._source.read(wanted) if wanted else b""
        if len(chunk) < wanted:
            raise InvalidRequestError("The archive or a layer is cut short. Export it again.")
        self._left -= wanted
        return chunk


class Hashed:
    """Computes the SHA-256 of what is read through it."""

    def __init__(self, source: Readable) -> None:
        self._source = source
        self._hash = hashlib.sha256()

    def read(self, size: int) -> bytes:
        chunk = self._source.read(size)
        self._hash.update(chunk)
        return chunk

    def finish(self) -> str:
        """Return the digest of the whole stream, the unread rest included."""
        while self.read(CHUNK_BYTES):
            pass
        return "sha256:" + self._hash.hexdigest()


class Decompressed:
    """Undoes gzip or zstd, going by the first bytes, as layers' media types are often wrong."""

    def __init__(self, source: Readable) -> None:
        head = source.read(8)
        for magic, name in _UNSUPPORTED.items():
            if head.startswith(magic):
                raise InvalidRequestError(f"{name} compression is not supported. Use gzip or zstd.")
        self._source: Readable = _Prefixed(head, source)
        raw = cast(IO[bytes], self._source)
        if head.startswith(_GZIP):
            self._source = gzip.GzipFile(fileobj=raw, mode="rb")
        elif head.startswith(_ZSTD) or (head[1:4] == _ZSTD_SKIPPABLE and head[0] >> 4 == 5):
            self._source = zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True)

    def read(self, size: int) -> bytes:
        try:
            return self._source.read(size)
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise InvalidRequestError(
                f"The compressed data is damaged ({error}). Export the image again."
            ) from None


class _Prefixed:
    """Reads a stream with the bytes that were already taken from it put back in front."""

    def __init__(self, head: bytes, rest: Readable) -> None:
        self._head = head
        self._rest = rest

    def read(self, size: int) -> bytes:
        if not self._head:
            return self._rest.read(size)
        chunk, self._head = self._head[:size], self._head[size:]
        return chunk + self._rest.read(size - len(chunk))


def copy(source: Readable, target: IO[bytes]) -> None:
    while chunk := source.read(CHUNK_BYTES):
        target.write(chunk)
