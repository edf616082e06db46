"""A backup file holds `backup.json`, named streams, and `sha256`, a checksum of all before it.

`archive_parts` splits each stream into parts. A stream ends with its first part that is not full.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import IO, Literal

from pinfold.control.catalog.migrate import require_known_format
from pinfold.control.storage import archive_parts
from pinfold.control.storage.archive_parts import PART_BYTES, Document
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io import tar

FORMAT = 2
_MANIFEST = "backup.json"
_CHECKSUM = "sha256"


class Manifest(Document):
    """The manifest is a backup's first member, which sums it up. It holds nothing secret."""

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
    """The backup has been cut short or changed."""

    def __init__(self, why: str) -> None:
        super().__init__(f"The backup is not whole: {why}. Copy it again, or use another.")


class BackupWriter:
    """Writes a backup. Call `begin`, then `add` for each stream, then `finish`."""

    def __init__(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        self._send = send
        self._digest = hashlib.sha256()
        self._mtime = 0

    async def begin(self, manifest: Manifest) -> None:
        self._mtime = manifest.created_at // 1000
        await self._send(self._member(_MANIFEST, manifest.model_dump_json(indent=2).encode()))

    async def add(self, name: str, chunks: AsyncGenerator[bytes]) -> None:
        parts = archive_parts.encode_parts(name, chunks, self._part)
        async with contextlib.aclosing(parts):
            async for part in parts:
                await self._send(part)

    async def finish(self) -> None:
        checksum = self._member(_CHECKSUM, f"{self._digest.hexdigest()}\n".encode())
        await self._send(checksum + tar.END)

    def _part(self, name: str, part: bytes) -> bytes:
        # Each part has its own checksum, so that corruption is caught before the part is parsed.
        return self._member(name, archive_parts.compress(part, with_checksum=True))

    def _member(self, name: str, content: bytes) -> bytes:
        self._digest.update(member := tar.private_file(name, content, self._mtime))
        return member


class BackupReader:
    """Reads a backup. Call `manifest`, each `stream` in order, and `verify` before keeping it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        self.position = 0

    def manifest(self) -> Manifest:
        try:
            content = self._take(_MANIFEST)
        except DamagedError:
            if self.position > tar.BLOCK:
                raise
            raise InvalidRequestError(
                "This is not a Pinfold backup, or its start is lost. `pinfold backup` makes one; "
                "an export is for `pinfold drive import` or `pinfold snapshot import`."
            ) from None
        try:
            if found := archive_parts.newer_format(content, FORMAT):
                raise InvalidRequestError(
                    f"The backup has format {found}, from a newer Pinfold: this one reads only up "
                    f"to {FORMAT}. Upgrade Pinfold."
                )
            manifest = Manifest.model_validate_json(content)
        except ValueError:
            raise DamagedError(f"{_MANIFEST} cannot be read") from None
        require_known_format(manifest.catalog_format, "The backup's catalog")
        return manifest

    async def stream(self, name: str) -> AsyncIterator[bytes]:
        number, size = 0, PART_BYTES
        while size == PART_BYTES:
            # Read without a thread: Ctrl-C could not interrupt one that is blocked on a pipe.
            packed = self._take(archive_parts.part_name(name, number))
            try:
                part = archive_parts.expand(packed, needs_size=True)
            except ValueError:
                raise DamagedError(f"a part of {name} is corrupt") from None
            number, size = number + 1, len(part)
            yield part
            await asyncio.sleep(0)

    def verify(self) -> None:
        expected = f"{self._digest.hexdigest()}\n".encode()
        if self._take(_CHECKSUM) != expected:
            raise DamagedError("its checksum does not match")
        rest = self._read(len(tar.END)) + self._file.read(tar.MAX_TRAILER_BYTES + 1)
        if rest.strip(b"\0") or len(rest) > len(tar.END) + tar.MAX_TRAILER_BYTES:
            raise DamagedError("there is more after its end")

    def _take(self, name: str) -> bytes:
        try:
            header = tar.decode_block(self._read(tar.BLOCK))
        except tar.TarError:
            raise DamagedError(f"the header of {name} is corrupt") from None
        if header.path != name.encode() or header.size > archive_parts.MAX_MEMBER_BYTES:
            raise DamagedError(f"{name} is not where it belongs")
        content = self._read(header.size)
        if any(self._read(-header.size % tar.BLOCK)):
            raise DamagedError(f"{name} is corrupt")
        return content

    def _read(self, count: int) -> bytes:
        data = self._file.read(count)
        self.position += len(data)
        if len(data) < count:
            raise DamagedError(f"it is cut short after {self.position:,} bytes")
        self._digest.update(data)
        return data
