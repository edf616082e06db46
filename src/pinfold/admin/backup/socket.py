"""A server hands out its backup at a Unix socket.

It is no HTTP route because a backup holds the keys. No token may read those, not even an
operator's, and only root can enter the socket's directory.

Connecting is the request. The answer is frames of a kind and a length, the last one DONE or FAILED.
"""

import asyncio
import contextlib
import logging
import os
import socket
import struct
from collections.abc import AsyncIterator
from pathlib import Path

from pinfold.admin.backup.create import BackupSource, Sink, take_backup
from pinfold.admin.backup.format import Manifest
from pinfold.control.concurrency import Background
from pinfold.host.linux.files import short_address
from pinfold.model.errors import PinfoldError, UnavailableError

log = logging.getLogger(__name__)

_FRAME = struct.Struct("!cI")
_DATA, _STEP, _DONE, _FAILED = b"d", b"s", b"z", b"e"
_STALL_S = 600
"""A stalled reader is dropped after this long, as it keeps deleted volumes on the disk."""
_RETRY_S = 1


def _path(home: Path) -> Path:
    return home / "run" / "backup.sock"


@contextlib.asynccontextmanager
async def serving_backups(source: BackupSource) -> AsyncIterator[None]:
    """Hand out backups of the source at its home's socket, until the block ends."""
    background = Background()
    background.start(_accept(source, background))
    try:
        yield
    finally:
        await background.close()


async def _accept(source: BackupSource, background: Background) -> None:
    home, turn = source.home, asyncio.Lock()
    _path(home).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with short_address(_path(home)) as address:
            listener.bind(address)
        os.chmod(_path(home), 0o600)
        listener.listen()
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("a backup could not begin: %s", error)
                await asyncio.sleep(_RETRY_S)
            else:
                background.start(_answer(source, connection, turn))


async def _answer(source: BackupSource, connection: socket.socket, turn: asyncio.Lock) -> None:
    sink = _FrameSink(connection)
    with connection, contextlib.suppress(ConnectionError, TimeoutError):
        if turn.locked():
            await sink.send(_FAILED, b"Another backup of this home is running. Wait for it.")
            return
        try:
            async with turn:
                manifest = await take_backup(source, sink)
        except (ConnectionError, TimeoutError):
            log.warning("a backup was given up, since its reader left or stalled")
        except (PinfoldError, OSError) as error:
            log.error("a backup failed: %s", error)
            await sink.send(_FAILED, str(error).encode(errors="replace"))
        else:
            log.info("a backup was taken")
            await sink.send(_DONE, manifest.model_dump_json().encode())


class _FrameSink:
    """Sends a backup to the command that connected."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    async def write(self, data: bytes) -> None:
        await self.send(_DATA, data)

    async def report(self, step: str) -> None:
        await self.send(_STEP, step.encode())

    async def send(self, kind: bytes, payload: bytes) -> None:
        async with asyncio.timeout(_STALL_S):
            frame = _FRAME.pack(kind, len(payload)) + payload
            await asyncio.get_running_loop().sock_sendall(self._connection, frame)


def connect(home: Path) -> socket.socket | None:
    """Connect to the home's backup socket, or return None if no server listens there."""
    with (
        contextlib.suppress(FileNotFoundError, ConnectionError),
        contextlib.ExitStack() as undo,
        short_address(_path(home)) as address,
    ):
        connection = undo.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(address)
        undo.pop_all()
        return connection
    return None


async def receive_backup(connection: socket.socket, sink: Sink) -> Manifest:
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=1 << 20)
    with contextlib.closing(writer):
        while True:
            try:
                kind, length = _FRAME.unpack(await reader.readexactly(_FRAME.size))
                payload = await reader.readexactly(length)
            except (EOFError, ConnectionError):
                raise UnavailableError(
                    "The server broke off the backup, as it does when it is stopped. Run it "
                    "again; `pinfold server logs` has the cause."
                ) from None
            if kind == _DATA:
                await sink.write(payload)
            elif kind == _STEP:
                await sink.report(payload.decode())
            elif kind == _DONE:
                return Manifest.model_validate_json(payload)
            elif kind == _FAILED:
                raise UnavailableError(payload.decode())
