"""Backs up the audit log and the commands' output, both of which the server may be writing.

The output is one tar of the files `SANDBOX/COMMAND/NAME` below `output/`. They are the server's own
plain files, so they need no confined helper.
"""

import asyncio
import contextlib
import logging
import os
import re
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from pathlib import Path

from pinfold.admin.backup.format import DamagedError
from pinfold.control.storage.archive_parts import PART_BYTES
from pinfold.model.errors import UnavailableError
from pinfold.model.io import tar
from pinfold.model.io.streams import ChunkReader

log = logging.getLogger(__name__)

AUDIT_STREAM = "audit.db"
AUDIT_PATH = "logs/audit.db"
OUTPUT_DIRECTORY = "output"
OUTPUT_STREAM = "output.tar"
_OUTPUT_NAME = re.compile(rb"\w+/\w+/\w[\w.-]*")


def copy_audit_log(home: Path, target: Path) -> bool:
    """Copy the audit log as it is at one instant, and return whether there was one. It blocks."""
    if not (path := home / AUDIT_PATH).exists():
        return False
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(uri, timeout=30, uri=True)) as source:
            source.execute("VACUUM INTO ?", [str(target)])
    except sqlite3.Error as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise UnavailableError(f"The audit log {path} cannot be copied: {error}.") from None
        # The server also runs without a damaged log, so it must not block the backup.
        log.error("the audit log %s is damaged, so the backup goes without it", path)
        return False
    return True


async def pack_output(home: Path, commands: Iterable[tuple[str, str]]) -> AsyncGenerator[bytes]:
    """Yield a tar of the output of `commands`, which are pairs of sandbox id and command id.

    What the server drops meanwhile is left out, and reads as dropped after a restore too.
    """
    pieces = _pieces(home / OUTPUT_DIRECTORY, commands)
    while batch := await asyncio.to_thread(_next_batch, pieces):
        yield batch
    yield tar.END


async def unpack_output(home: Path, parts: AsyncIterator[bytes]) -> None:
    """Make the home's directory of output from what `pack_output` wrote."""
    (home / OUTPUT_DIRECTORY).mkdir(mode=0o700)
    reader = ChunkReader(parts)
    try:
        while any(block := await reader.read(tar.BLOCK)):
            header = _parse(block)
            path = home / OUTPUT_DIRECTORY / header.path.decode()
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                async for piece in reader.stream(header.size):
                    file.write(piece)
            os.utime(path, ns=(header.mtime_ns, header.mtime_ns))
            await reader.read(-header.size % tar.BLOCK)
    except EOFError:
        raise DamagedError(f"{OUTPUT_STREAM} is cut short") from None
    async for _ in parts:
        pass


def _pieces(directory: Path, commands: Iterable[tuple[str, str]]) -> Iterator[bytes]:
    for sandbox_id, command_id in commands:
        # List before reading, so that every segment but the last is complete when it is read.
        names = []
        with contextlib.suppress(FileNotFoundError):
            names = sorted(os.listdir(directory / sandbox_id / command_id))
        for name in names:
            path = f"{sandbox_id}/{command_id}/{name}"
            with contextlib.suppress(FileNotFoundError), open(directory / path, "rb") as file:
                yield tar.private_file(path, file.read(), int(os.fstat(file.fileno()).st_mtime))


def _next_batch(pieces: Iterator[bytes]) -> bytes:
    batch = bytearray()
    while len(batch) < PART_BYTES and (piece := next(pieces, None)):
        batch += piece
    return bytes(batch)


def _parse(block: bytes) -> tar.Header:
    with contextlib.suppress(tar.TarError):
        if (header := tar.decode_block(block)).is_file and _OUTPUT_NAME.fullmatch(header.path):
            return header
    raise DamagedError(f"{OUTPUT_STREAM} holds something other than a command's output")
