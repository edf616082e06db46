"""Commands' output as one tar archive, of the files `SANDBOX/COMMAND/NAME` below `output/`.

They are the server's own plain files and may be growing, so they need none of a tree's machinery.
"""

import asyncio
import contextlib
import os
import re
import tarfile
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from pathlib import Path

from pinfold.admin.backup.format import PART_BYTES, DamagedError

DIRECTORY = "output"
STREAM = "output.tar"
_BLOCK = tarfile.BLOCKSIZE
_NAME = re.compile(r"\w+/\w+/\w[\w.-]*", re.ASCII)


async def pack_output(home: Path, commands: Iterable[tuple[str, str]]) -> AsyncGenerator[bytes]:
    """Archive the output of each command, given as its sandbox's id and its own.

    What the server drops meanwhile is left out, and reads as dropped after a restore too.
    """
    pieces = _pieces(home / DIRECTORY, commands)
    while batch := await asyncio.to_thread(_next_batch, pieces):
        yield batch
    yield bytes(2 * _BLOCK)


async def unpack_output(home: Path, parts: AsyncIterator[bytes]) -> None:
    """Make the home's directory of output from such an archive."""
    (home / DIRECTORY).mkdir(mode=0o700)
    pending = bytearray()

    async def take(count: int) -> bytes:
        while len(pending) < count:
            if (part := await anext(parts, None)) is None:
                raise DamagedError(f"{STREAM} is cut short")
            pending.extend(part)
        taken = bytes(pending[:count])
        del pending[:count]
        return taken

    while any(header := await take(_BLOCK)):
        member = _parse(header)
        (path := home / DIRECTORY / member.name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for start in range(0, member.size, PART_BYTES):
                file.write(await take(min(PART_BYTES, member.size - start)))
        os.utime(path, (member.mtime, member.mtime))
        await take(-member.size % _BLOCK)
    async for _ in parts:
        pass


def _pieces(directory: Path, commands: Iterable[tuple[str, str]]) -> Iterator[bytes]:
    for sandbox_id, command_id in commands:
        # The names first, so that every segment but the last is complete by the time it is read.
        names = []
        with contextlib.suppress(FileNotFoundError):
            names = sorted(os.listdir(directory / sandbox_id / command_id))
        for name in names:
            member = tarfile.TarInfo(f"{sandbox_id}/{command_id}/{name}")
            with (
                contextlib.suppress(FileNotFoundError),
                open(directory / member.name, "rb") as file,
            ):
                content, member.mtime = file.read(), int(os.fstat(file.fileno()).st_mtime)
                member.size, member.mode = len(content), 0o600
                yield member.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-member.size % _BLOCK)


def _next_batch(pieces: Iterator[bytes]) -> bytes:
    batch = bytearray()
    while len(batch) < PART_BYTES and (piece := next(pieces, None)):
        batch += piece
    return bytes(batch)


def _parse(header: bytes) -> tarfile.TarInfo:
    with contextlib.suppress(tarfile.HeaderError):
        member = tarfile.TarInfo.frombuf(header, "utf-8", "replace")
        if member.isfile() and member.size >= 0 and _NAME.fullmatch(member.name):
            return member
    raise DamagedError(f"{STREAM} holds something other than a command's output")
