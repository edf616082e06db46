"""The backup's container: a tar of `backup.json`, named streams, and `sha256` of all before that.

A stream's length is unknown until it has been written, so it goes in numbered parts of one zstd
frame each. The last part, and no other, holds less than PART_BYTES.
"""

import asyncio
import hashlib
import json
import tarfile
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import IO, Literal

import zstandard
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from pinfold.control.catalog.migrate import require_known_format
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MIB

FORMAT = 2
PART_BYTES = 4 * MIB
_MANIFEST = "backup.json"
_CHECKSUM = "sha256"
_BLOCK = tarfile.BLOCKSIZE
_MOST_PADDING_BYTES = MIB

Send = Callable[[bytes], Awaitable[None]]


class Document(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


class Manifest(Document):
    """It holds nothing secret."""

    format: Literal[1, 2] = 2
    pinfold: str
    catalog_format: str
    created_at: int
    home: str
    drives: int
    drive_versions: int
    snapshots: int
    images: int
    running_sandboxes: int


class DamagedError(InvalidRequestError):
    def __init__(self, why: str) -> None:
        super().__init__(f"The backup is not whole: {why}. Copy it again, or use another.")


class Writer:
    """Call `begin`, then `add` for each stream, then `finish`."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._digest = hashlib.sha256()
        self._mtime = 0

    async def begin(self, manifest: Manifest) -> None:
        self._mtime = manifest.created_at // 1000
        await self._send(self._member(_MANIFEST, manifest.model_dump_json(indent=2).encode()))

    async def add(self, name: str, chunks: AsyncIterable[bytes]) -> None:
        pending, number = bytearray(), 0
        async for chunk in chunks:
            pending += chunk
            while len(pending) >= PART_BYTES:
                part = pending[:PART_BYTES]
                del pending[:PART_BYTES]
                await self._send(await asyncio.to_thread(self._part, name, number, part))
                number += 1
        await self._send(await asyncio.to_thread(self._part, name, number, pending))

    async def finish(self) -> None:
        checksum = self._member(_CHECKSUM, f"{self._digest.hexdigest()}\n".encode())
        await self._send(checksum + bytes(2 * _BLOCK))

    def _part(self, stream: str, number: int, part: bytearray) -> bytes:
        # Each has a checksum too, so that damage is called damage before anything parses it.
        packed = zstandard.ZstdCompressor(level=1, write_checksum=True).compress(part)
        return self._member(_part_name(stream, number), packed)

    def _member(self, name: str, content: bytes) -> bytes:
        info = tarfile.TarInfo(name)
        info.size, info.mode, info.mtime = len(content), 0o600, self._mtime
        member = b"".join((info.tobuf(tarfile.USTAR_FORMAT), content, bytes(-info.size % _BLOCK)))
        self._digest.update(member)
        return member


class Reader:
    """Call `manifest`, then `stream` for each in order, then `verify` before keeping any of it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        self.position = 0

    def manifest(self) -> Manifest:
        try:
            content = self._take(_MANIFEST)
        except DamagedError:
            if self.position > _BLOCK:
                raise
            raise InvalidRequestError(
                "This is not a Pinfold backup, or its start is lost. `pinfold backup` makes one; "
                "an export is for `pinfold drive import` or `pinfold snapshot import`."
            ) from None
        try:
            if (found := json.loads(content)["format"]) > FORMAT:
                raise InvalidRequestError(
                    f"The backup has format {found}, from a newer Pinfold: this one reads only up "
                    f"to {FORMAT}. Upgrade Pinfold."
                )
            manifest = Manifest.model_validate_json(content)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise DamagedError(f"{_MANIFEST} cannot be read") from None
        require_known_format(manifest.catalog_format, "The backup's catalog")
        return manifest

    async def stream(self, name: str) -> AsyncIterator[bytes]:
        number, size = 0, PART_BYTES
        while size == PART_BYTES:
            # Not in a thread, which Ctrl-C could not get out of a silent pipe.
            part = _expand(self._take(_part_name(name, number)), name)
            number, size = number + 1, len(part)
            yield part
            await asyncio.sleep(0)

    def verify(self) -> None:
        expected = f"{self._digest.hexdigest()}\n".encode()
        if self._take(_CHECKSUM) != expected:
            raise DamagedError("its checksum does not match")
        # Tapes and some tools pad to a block size of their own.
        rest = self._read(2 * _BLOCK) + self._file.read(_MOST_PADDING_BYTES + 1)
        if rest.strip(b"\0") or len(rest) > 2 * _BLOCK + _MOST_PADDING_BYTES:
            raise DamagedError("there is more after its end")

    def _take(self, name: str) -> bytes:
        try:
            info = tarfile.TarInfo.frombuf(self._read(_BLOCK), "utf-8", "replace")
        except tarfile.HeaderError:
            raise DamagedError(f"the header of {name} is corrupt") from None
        if info.name != name or not 0 <= info.size <= 2 * PART_BYTES:
            raise DamagedError(f"{name} is not where it belongs")
        content = self._read(info.size)
        if any(self._read(-info.size % _BLOCK)):
            raise DamagedError(f"{name} is corrupt")
        return content

    def _read(self, count: int) -> bytes:
        data = self._file.read(count)
        self.position += len(data)
        if len(data) < count:
            raise DamagedError(f"it is cut short after {self.position:,} bytes")
        self._digest.update(data)
        return data


def _part_name(stream: str, number: int) -> str:
    return f"{stream}.zst.{number:08d}"


def _expand(packed: bytes, name: str) -> bytes:
    try:
        # A stated size is believed over any limit, so it is checked first.
        if 0 <= zstandard.frame_content_size(packed) <= PART_BYTES:
            return zstandard.ZstdDecompressor().decompress(packed)
    except zstandard.ZstdError:
        pass
    raise DamagedError(f"a part of {name} is corrupt")
