"""An export is the archive that carries a drive or a snapshot to another installation.

It holds `manifest.json`, then each tree as a stream (see `archive_parts`), then `sha256.json`, with
the checksum of each tree. No part is empty.
"""

import asyncio
import contextlib
import functools
import hashlib
import json
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from pinfold.control.storage import archive_parts
from pinfold.control.storage.archive_parts import Document, part_name
from pinfold.model.egress.policy import Policy
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io import tar
from pinfold.model.io.streams import batched
from pinfold.model.io.tar_streams import read_archive
from pinfold.model.machine.engines import EngineName
from pinfold.model.machine.execution import FileEntry
from pinfold.model.machine.image_config import ImageConfig
from pinfold.model.units import KIB, MIB, now_ms

FORMAT = 1
_MANIFEST = "manifest.json"
_CHECKSUMS = "sha256.json"
_CHUNK_BYTES = 256 * KIB

_Text = Annotated[str, Field(max_length=131072, pattern=r"^[^\x00]*$")]
_Size = Annotated[int, Field(ge=0, le=2**53)]


class DriveManifest(Document):
    """Describes an exported drive."""

    format: int = FORMAT
    kind: Literal["drive"] = "drive"
    name: _Text
    max_size_bytes: Annotated[_Size, Field(ge=16 * MIB)]


class ImageManifest(Document):
    """Describes the image that an exported snapshot carries with it."""

    name: Annotated[str, Field(pattern=r"^[!-~]{1,384}$")]
    digest: _Text
    user: Annotated[str, Field(pattern=r"^[^\x00]{1,255}$")]
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], _Text] = Field(max_length=4096)
    cwd: Annotated[str, Field(max_length=1024, pattern=r"^/[^\x00]*$")]
    config: dict[str, Any] | None = None
    """The `config` object of OCI. Older archives have only the three settings above."""
    author: str = ""

    def stated(self) -> ImageConfig:
        plain = ImageConfig.plain(self.user, self.env, self.cwd).to_oci()
        section = plain if self.config is None else self.config
        return ImageConfig.from_oci(section, author=self.author)


class SnapshotManifest(Document):
    """Describes an exported snapshot."""

    format: int = FORMAT
    kind: Literal["snapshot"] = "snapshot"
    id: _Text
    image: ImageManifest
    engine: EngineName = "container"
    network: Policy | None = None
    """The network policy of the snapshot's sandbox, without the rules that add secrets."""


Manifest = DriveManifest | SnapshotManifest
_MANIFESTS: TypeAdapter[Manifest] = TypeAdapter(Annotated[Manifest, Field(discriminator="kind")])


async def write(
    manifest: Manifest, trees: Mapping[str, Callable[[], AsyncGenerator[bytes]]]
) -> AsyncGenerator[bytes]:
    """Stream an export of the trees. Close the generator to stop early."""
    # Batching holds the manifest back, so that an early failure comes before the first byte.
    async with contextlib.aclosing(_members(manifest, trees)) as members:
        async for chunk in batched(members, _CHUNK_BYTES):
            yield chunk


async def _members(
    manifest: Manifest, trees: Mapping[str, Callable[[], AsyncGenerator[bytes]]]
) -> AsyncGenerator[bytes]:
    yield _member(_MANIFEST, manifest.model_dump_json(indent=2).encode())
    checksums = {}
    for name, tree in trees.items():
        encode = functools.partial(_pack, digest := hashlib.sha256())
        parts = archive_parts.encode_parts(f"{name}.tar", tree(), encode)
        async with contextlib.aclosing(parts):
            async for part in parts:
                yield part
        checksums[name] = digest.hexdigest()
    yield _member(_CHECKSUMS, json.dumps(checksums, indent=2).encode()) + tar.END


class ArchiveReader:
    """Reads an export. Call `manifest`, each `tree` in order, and `verify` before trusting it."""

    def __init__(self, source: AsyncIterable[bytes], *, max_bytes: int) -> None:
        self._pieces = aiter(read_archive(source, max_bytes=max_bytes))
        self._next: FileEntry | None = None
        self._checksums: dict[str, str] = {}

    async def manifest(self) -> Manifest:
        await self._advance()
        content = await self._take(_MANIFEST)
        try:
            if found := archive_parts.newer_format(content, FORMAT):
                raise InvalidRequestError(
                    f"body: the archive has format {found}, and this Pinfold reads only up to "
                    f"{FORMAT}. Upgrade Pinfold."
                )
            return _MANIFESTS.validate_json(content)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"][1:]))[:100]
            raise _damaged(f"{_MANIFEST} has a bad {field or 'kind'}") from None
        except ValueError:
            raise _damaged(f"{_MANIFEST} cannot be read") from None

    async def tree(self, name: str) -> AsyncIterator[bytes]:
        stream, digest, number = f"{name}.tar", hashlib.sha256(), 0
        while not number or (self._next and self._next.name == part_name(stream, number)):
            packed = await self._take(part_name(stream, number))
            yield await asyncio.to_thread(_unpack, packed, digest)
            number += 1
        self._checksums[name] = digest.hexdigest()

    async def verify(self) -> None:
        content = await self._take(_CHECKSUMS)
        with contextlib.suppress(ValueError, RecursionError):
            if json.loads(content) == self._checksums and self._next is None:
                return
        raise _damaged("its checksums do not match")

    async def _take(self, name: str) -> bytes:
        if self._next is None or self._next.name != name:
            raise _damaged(f"{name} is not where it belongs")
        if self._next.size > archive_parts.MAX_MEMBER_BYTES:
            raise _damaged(f"{name} is too large")
        return await self._advance()

    async def _advance(self) -> bytes:
        """Move to the next member, and return the content of the one that was passed."""
        chunks = []
        while isinstance(piece := await anext(self._pieces, None), bytes):
            chunks.append(piece)
        self._next = piece
        return b"".join(chunks)


def _member(name: str, content: bytes) -> bytes:
    return tar.private_file(name, content, now_ms() // 1000)


def _pack(digest: "hashlib._Hash", name: str, part: bytes) -> bytes:
    digest.update(part)
    return _member(name, archive_parts.compress(part, with_checksum=False)) if part else b""


def _unpack(packed: bytes, digest: "hashlib._Hash") -> bytes:
    try:
        part = archive_parts.expand(packed, needs_size=False)
    except ValueError as error:
        raise _damaged(f"a part {error}") from None
    digest.update(part)
    return part


def _damaged(why: str) -> InvalidRequestError:
    return InvalidRequestError(f"body: not a whole Pinfold export: {why}. Export it again.")
