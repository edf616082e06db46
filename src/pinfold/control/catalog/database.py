"""The catalog is SQLite: read on the event loop, scanned by one thread and written by another."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from pinfold.control.catalog.columns import encrypt_with
from pinfold.control.catalog.migrate import MIGRATIONS, erase_remnants, migrate
from pinfold.control.catalog.read_snapshot import FILE_NAME
from pinfold.control.catalog.tables import Tables, Transaction
from pinfold.control.catalog.writer import Writer, transaction
from pinfold.control.events.feed import Events
from pinfold.control.settings import Settings
from pinfold.control.vault import Vault
from pinfold.model import records
from pinfold.model.errors import UnavailableError
from pinfold.model.sequence import continue_after
from pinfold.model.units import MIB

T = TypeVar("T")
_LOG_ROOM = 16 * MIB
"""The space preallocated for SQLite's log: as much as the log holds before its index must grow."""


class Catalog:
    """Opens the catalog's file, runs its transactions, and publishes their events."""

    def __init__(
        self,
        directory: Path,
        vault: Vault,
        settings: Settings,
        events: Events | None = None,
        *,
        migrations: Path = MIGRATIONS,
    ) -> None:
        """Open the catalog, and migrate it if an earlier release wrote it under `settings`."""
        directory.mkdir(mode=0o700, exist_ok=True)
        path = directory / FILE_NAME
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(path)),
            isolation_level="AUTOCOMMIT",
            poolclass=sa.NullPool,
            connect_args={"check_same_thread": False, "timeout": 30},
            hide_parameters=True,  # They hold environments, and errors reach the log.
        )
        encrypt_with(self._engine, vault)
        try:
            written = Transaction(self._connect("journal_mode=WAL", "synchronous=FULL"))
            with transaction(written.connection):
                self.format = migrate(written.connection, path, vault, settings, migrations)
            erase_remnants(written.connection, path)
        except sa.exc.DatabaseError as error:
            raise UnavailableError(f"The catalog {path} cannot be opened: {error.orig}.") from None
        _continue_sequence(written)
        _set_room_aside(path.with_name(f"{path.name}-wal"))
        self.read = Tables(self._connect("query_only=ON"))
        """The tables for reading. Each call sees every finished write, so two calls may differ."""
        self._scanned = Tables(self._connect("query_only=ON"))
        self._scanner = ThreadPoolExecutor(1, "catalog-scan")
        self._writer = Writer(written, events or Events())

    def write(self, change: Callable[[Transaction], T], *, sync: bool = True) -> asyncio.Future[T]:
        """Run `change` all or not at all, in the order of the calls, even if nobody waits.

        `change` may be rolled back and run again, so it must alter nothing but its argument.
        Without `sync`, the write survives a crash of the server, but perhaps not of the machine.
        """
        return self._writer.submit(change, sync=sync)

    def scan(self, query: Callable[[Tables], T]) -> asyncio.Future[T]:
        """Run a read that may visit a whole table in a thread, where it stalls no request."""
        return asyncio.get_running_loop().run_in_executor(self._scanner, query, self._scanned)

    async def settle(self) -> None:
        """Wait for the writes begun so far, whose callers may have been cancelled."""
        await self._writer.settle()

    def close(self) -> None:
        self._scanner.shutdown(cancel_futures=True)
        for tables in (self.read, self._scanned):
            tables.connection.close()
        self._writer.close()

    def _connect(self, *pragmas: str) -> sa.Connection:
        connection = self._engine.connect()
        for pragma in pragmas:
            connection.exec_driver_sql(f"PRAGMA {pragma}").close()
        return connection


def _continue_sequence(tables: Tables) -> None:
    """Make new ids sort after the stored ones, even if the clock has gone back since then."""
    continue_after(tables.sessions.highest("sequence") or 0)
    for rows in (
        tables.sandboxes,
        tables.commands,
        tables.network_logs,
        tables.snapshots,
        tables.drives,
        tables.versions,
        tables.images,
        tables.tokens,
    ):
        if latest := rows.highest("id"):
            continue_after(records.sequence_of(latest))


def _set_room_aside(log: Path) -> None:
    """Allocate SQLite's log, so that a full disk can still record the delete that frees it.

    SQLite reads its log only as far as the checksums hold, and never shortens it.
    """
    with contextlib.suppress(OSError), log.open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, _LOG_ROOM)
