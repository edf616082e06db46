"""The catalog is SQLite: read on the event loop, scanned by one thread and written by another."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from pinfold.control.catalog import schema
from pinfold.control.catalog.columns import encrypt_with
from pinfold.control.catalog.migrate import MIGRATIONS, erase_remnants, migrate
from pinfold.control.catalog.read_snapshot import FILE_NAME
from pinfold.control.catalog.rows import Rows
from pinfold.control.events.feed import Events
from pinfold.control.events.notices import Notice
from pinfold.control.settings import Settings
from pinfold.control.vault import Vault
from pinfold.model import records
from pinfold.model.errors import StorageFullError, UnavailableError
from pinfold.model.sequence import continue_after
from pinfold.model.tokens import Token
from pinfold.model.units import MIB

T = TypeVar("T")
_LOG_ROOM = 16 * MIB
"""The space preallocated for SQLite's log: as much as the log holds before its index must grow."""


class Tables:
    """This object gives access to each of the catalog's tables, on one connection."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.sandboxes = Rows(connection, schema.sandboxes, records.Sandbox)
        self.sessions = Rows(connection, schema.sessions, records.Session)
        self.commands = Rows(connection, schema.commands, records.Command)
        self.network_logs = Rows(connection, schema.network_logs, records.NetworkLog)
        self.snapshots = Rows(connection, schema.snapshots, records.Snapshot)
        self.drives = Rows(connection, schema.drives, records.Drive)
        self.versions = Rows(connection, schema.drive_versions, records.DriveVersion)
        self.mounts = Rows(connection, schema.mounts, records.Mount)
        self.images = Rows(connection, schema.images, records.ImageName)
        self.tokens = Rows(connection, schema.tokens, Token)


class Transaction(Tables):
    """A transaction gives access to the tables during a write, and collects its after-effects."""

    notices: list[Notice]
    """The notices that the catalog publishes as events once the transaction commits."""
    released: list[str]
    """The volumes that lost a name in the transaction, which the caller passes to the reclaimer."""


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
        self._events = events or Events()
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
            self._synced = Transaction(self._connect("journal_mode=WAL", "synchronous=FULL"))
            with _transaction(self._synced.connection):
                self.format = migrate(self._synced.connection, path, vault, settings, migrations)
            erase_remnants(self._synced.connection, path)
        except sa.exc.DatabaseError as error:
            raise UnavailableError(f"The catalog {path} cannot be opened: {error.orig}.") from None
        _continue_sequence(self._synced)
        _set_room_aside(path.with_name(f"{path.name}-wal"))
        self._unsynced = Transaction(self._connect("synchronous=NORMAL"))
        self.read = Tables(self._connect("query_only=ON"))
        """The tables for reading. Each call sees every finished write, so two calls may differ."""
        self._scanned = Tables(self._connect("query_only=ON"))
        self._scanner = ThreadPoolExecutor(1, "catalog-scan")
        self._writer = ThreadPoolExecutor(1, "catalog")
        self._last_write: asyncio.Future[Any] | None = None

    def write(self, change: Callable[[Transaction], T], *, sync: bool = True) -> asyncio.Future[T]:
        """Run `change` as one transaction, in the order of the calls, even if nobody waits.

        Without `sync`, the write survives a crash of the server, but perhaps not of the machine.
        """
        tables = self._synced if sync else self._unsynced
        notices: list[Notice] = []

        def run() -> T:
            tables.notices, tables.released = notices, []
            return _commit(tables, change)

        def publish(done: asyncio.Future[T]) -> None:
            if notices and not done.cancelled() and not done.exception():
                self._events.publish(*notices)

        committed = self._last_write = asyncio.get_running_loop().run_in_executor(self._writer, run)
        committed.add_done_callback(publish)
        return asyncio.shield(committed)

    def scan(self, query: Callable[[Tables], T]) -> asyncio.Future[T]:
        """Run a read that may visit a whole table in a thread, where it stalls no request."""
        return asyncio.get_running_loop().run_in_executor(self._scanner, query, self._scanned)

    async def settle(self) -> None:
        """Wait for the writes begun so far, whose callers may have been cancelled."""
        if self._last_write and not self._last_write.done():
            await asyncio.wait([self._last_write])

    def close(self) -> None:
        self._writer.shutdown()
        self._scanner.shutdown(cancel_futures=True)
        for tables in (self.read, self._scanned, self._unsynced, self._synced):
            tables.connection.close()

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


def _commit(tables: Transaction, change: Callable[[Transaction], T]) -> T:
    try:
        with _transaction(tables.connection):
            return change(tables)
    except (sa.exc.OperationalError, sqlite3.OperationalError) as error:
        cause = getattr(error, "orig", error)
        if getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            raise StorageFullError("The server's disk is full. Free some space there.") from None
        raise


@contextlib.contextmanager
def _transaction(connection: sa.Connection) -> Iterator[None]:
    # It is begun by hand, because Python's driver would leave reads and schema changes outside it.
    driver = connection.connection.driver_connection
    assert isinstance(driver, sqlite3.Connection)
    driver.execute("BEGIN IMMEDIATE")
    try:
        yield
        driver.execute("COMMIT")
    finally:
        if driver.in_transaction:
            driver.execute("ROLLBACK")
