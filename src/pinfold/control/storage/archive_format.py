"""The archive that carries a drive or a snapshot to another installation. docs/storage.md has it.

It is a tar of `manifest.json`, then each tree, then `sha256.json`. A tree is itself a tar, whose
length is unknown until it has been written, so it goes in numbered parts of one zstd frame each.
"""

import asyncio
import contextlib
import hashlib
import json
import stat
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping
from typing import Annotated, Literal

import zstandard
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from pinfold.model.engines import EngineName
from pinfold.model.errors import InvalidRequestError
from pinfold.model.execution import FileEntry, TreePiece
from pinfold.model.network import Policy
from pinfold.model.tar import read_archive, write_archive
from pinfold.model.units import MIB, now_ms

FORMAT = 1
_MANIFEST = "manifest.json"
_CHECKSUMS = "sha256.json"
_PART_BYTES = 4 * MIB
_MAX_MEMBER_BYTES = 2 * _PART_BYTES

_Text = Annotated[str, Field(max_length=131072, pattern=r"^[^\x00]*$")]
_Size = Annotated[int, Field(ge=0, le=2**53)]


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


class DriveManifest(_Part):
    format: int = FORMAT
    kind: Literal["drive"] = "drive"
    name: _Text
    max_size_bytes: Annotated[_Size, Field(ge=16 * MIB)]


class ImageManifest(_Part):
    name: Annotated[str, Field(pattern=r"^[!-~]{1,384}$")]
    digest: _Text
    user: Annotated[str, Field(pattern=r"^[^\x00]{1,255}$")]
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], _Text] = Field(max_length=4096)
    cwd: Annotated[str, Field(max_length=1024, pattern=r"^/[^\x00]*$")]


class SnapshotManifest(_Part):
    format: int = FORMAT
    kind: Literal["snapshot"] = "snapshot"
    id: _Text
    image: ImageManifest
    engine: EngineName = "container"
    network: Policy | None = None
    """Its source's policy, without the rules that add secrets."""


Manifest = DriveManifest | SnapshotManifest
_MANIFESTS: TypeAdapter[Manifest] = TypeAdapter(Annotated[Manifest, Field(discriminator="kind")])


def write(
    manifest: Manifest, trees: Mapping[str, Callable[[], AsyncGenerator[bytes]]]
) -> AsyncGenerator[bytes]:
    async def members() -> AsyncGenerator[tuple[str, bytes]]:
        yield _MANIFEST, manifest.model_dump_json(by_alias=True, indent=2).encode()
        checksums = {}
        for name, tree in trees.items():
            digest, number = hashlib.sha256(), 0
            async with contextlib.aclosing(tree()) as chunks:
                async for part in _parts(chunks):
                    yield _part_name(name, number), await asyncio.to_thread(_pack, part, digest)
                    number += 1
            checksums[name] = digest.hexdigest()
        yield _CHECKSUMS, json.dumps(checksums, indent=2).encode()

    async def pieces() -> AsyncGenerator[TreePiece]:
        async with contextlib.aclosing(members()) as named:
            async for name, content in named:
                yield FileEntry(name, stat.S_IFREG | 0o600, len(content), now_ms() * 10**6)
                yield content

    return write_archive(pieces())


class ArchiveReader:
    """Call `manifest`, then `tree` for each in order, then `verify` before trusting any of it."""

    def __init__(self, source: AsyncIterable[bytes], *, max_bytes: int) -> None:
        self._pieces = aiter(read_archive(source, max_bytes=max_bytes))
        self._next: FileEntry | None = None
        self._checksums: dict[str, str] = {}

    async def manifest(self) -> Manifest:
        await self._advance()
        content = await self._take(_MANIFEST)
        try:
            found = json.loads(content)["format"]
            if found > FORMAT:
                raise InvalidRequestError(
                    f"body: the archive has format {found}, and this Pinfold reads only up to "
                    f"{FORMAT}. Upgrade Pinfold."
                )
            return _MANIFESTS.validate_json(content)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"][1:]))[:100]
            raise _damaged(f"{_MANIFEST} has a bad {field or 'kind'}") from None
        except (ValueError, TypeError, KeyError, RecursionError):
            raise _damaged(f"{_MANIFEST} cannot be read") from None

    async def tree(self, name: str) -> AsyncIterator[bytes]:
        digest, number = hashlib.sha256(), 0
        while not number or (self._next and self._next.name == _part_name(name, number)):
            packed = await self._take(_part_name(name, number))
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
        if self._next.size > _MAX_MEMBER_BYTES:
            raise _damaged(f"{name} is too large")
        return await self._advance()

    async def _advance(self) -> bytes:
        """Move to the next member. Returns the content on the way."""
        chunks = []
        while isinstance(piece := await anext(self._pieces, None), bytes):
            chunks.append(piece)
        self._next = piece
        return b"".join(chunks)


def _part_name(tree: str, number: int) -> str:
    return f"{tree}.tar.zst.{number:08d}"


async def _parts(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    pending = bytearray()
    async for chunk in chunks:
        pending += chunk
        while len(pending) >= _PART_BYTES:
            yield bytes(pending[:_PART_BYTES])
            del pending[:_PART_BYTES]
    if pending:
        yield bytes(pending)


def _pack(part: bytes, digest: "hashlib._Hash") -> bytes:
    digest.update(part)
    return zstandard.ZstdCompressor(level=1).compress(part)


def _unpack(packed: bytes, digest: "hashlib._Hash") -> bytes:
    try:
        # A stated size is believed over max_output_size, so it is checked first.
        if zstandard.frame_content_size(packed) > _PART_BYTES:
            raise _damaged("a part expands too far")
        part = zstandard.ZstdDecompressor().decompress(packed, max_output_size=_PART_BYTES)
    except zstandard.ZstdError as error:
        raise _damaged(f"a part is corrupt ({error})") from None
    digest.update(part)
    return part


def _damaged(why: str) -> InvalidRequestError:
    return InvalidRequestError(f"body: not a whole Pinfold export: {why}. Export it again.")
