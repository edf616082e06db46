"""Exports and backups share this container: a tar of a JSON manifest, streams and a checksum.

A stream's length is unknown until it has been written, so it goes in numbered parts of one zstd
frame each. Each of the two formats has its own manifest, and its own kind of checksum.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable

import zstandard
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from pinfold.model.units import MIB

PART_BYTES = 4 * MIB
MAX_MEMBER_BYTES = 2 * PART_BYTES


class Document(BaseModel):
    """This is a JSON document in an archive. Its keys are in camel case, and bytes in base64."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


def newer_format(manifest: bytes, known: int) -> int | None:
    """Return a manifest's format if it is above `known`. Raises ValueError if it states none.

    This comes before validation, because a newer manifest may have any other shape.
    """
    try:
        found: int = json.loads(manifest)["format"]
        return found if found > known else None
    except (TypeError, KeyError, RecursionError):
        raise ValueError("no format") from None


def part_name(stream: str, number: int) -> str:
    return f"{stream}.zst.{number:08d}"


async def encode_parts(
    stream: str, chunks: AsyncGenerator[bytes], encode: Callable[[str, bytes], bytes]
) -> AsyncGenerator[bytes]:
    """Cut a stream into parts, and yield `encode(name, part)` for each, called in a thread.

    The last part, and no other, holds less than PART_BYTES. It may be empty.
    """
    pending, number = bytearray(), 0
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            pending += chunk
            while len(pending) >= PART_BYTES:
                part = bytes(memoryview(pending)[:PART_BYTES])
                del pending[:PART_BYTES]
                yield await asyncio.to_thread(encode, part_name(stream, number), part)
                number += 1
    yield await asyncio.to_thread(encode, part_name(stream, number), bytes(pending))


def compress(part: bytes, *, with_checksum: bool) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=with_checksum).compress(part)


def expand(packed: bytes, *, needs_size: bool) -> bytes:
    """Decompress a part. Raises ValueError, with a predicate such as "is corrupt" as its text."""
    try:
        # A stated size is believed over max_output_size, so it is checked first.
        if (size := zstandard.frame_content_size(packed)) > PART_BYTES:
            raise ValueError("expands too far")
        if size < 0 and needs_size:
            raise ValueError("states no size")
        return zstandard.ZstdDecompressor().decompress(packed, max_output_size=PART_BYTES)
    except zstandard.ZstdError as error:
        raise ValueError(f"is corrupt ({error})") from None
