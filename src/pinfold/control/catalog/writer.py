"""One thread writes the catalog, and commits together the writes that are waiting for it.

Such a group costs one sync of the disk, if any of its writes asks for that. If anything in it
fails, the whole group is rolled back and each write gets a transaction of its own. So a failure
reaches only the write that causes it, and on a full disk a large write cannot take with it the
delete that would free some room. Savepoints could not promise that, since a full disk may fail the
commit or end the whole transaction.
"""

import asyncio
import contextlib
import contextvars
import queue
import sqlite3
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sqlalchemy as sa

from pinfold.control.catalog.tables import Transaction
from pinfold.control.events.feed import Events
from pinfold.control.events.notices import Notice
from pinfold.model.errors import StorageFullError

T = TypeVar("T")

MAX_GROUP = 64
"""The most writes in one transaction. The first of them waits for all the others."""


@dataclass(eq=False, slots=True)
class _Write:
    """A write is one change on its way through the thread, and then what came of it."""

    change: Callable[[Transaction], Any]
    sync: bool
    outcome: asyncio.Future[Any]
    """The caller's future. Cancelling it does not stop the write."""
    over: asyncio.Future[None]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    """The caller's context, from which an event learns the request that caused it."""
    result: Any = None
    notices: list[Notice] = field(default_factory=list)


class Writer:
    """Runs changes in order on the connection of `tables`, and publishes the committed notices."""

    def __init__(self, tables: Transaction, events: Events) -> None:
        self._tables = tables
        self._events = events
        self._waiting = queue.SimpleQueue[_Write | None]()
        self._latest: asyncio.Future[None] | None = None
        self._synchronous: str | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="catalog", daemon=True)
        self._thread.start()

    def submit(self, change: Callable[[Transaction], T], *, sync: bool) -> asyncio.Future[T]:
        if self._is_closed:
            raise RuntimeError("The catalog is closed.")
        loop = asyncio.get_running_loop()
        write = _Write(change, sync, loop.create_future(), loop.create_future())
        self._latest = write.over
        self._waiting.put(write)
        return write.outcome

    async def settle(self) -> None:
        if self._latest and not self._latest.done():
            await asyncio.shield(self._latest)

    def close(self) -> None:
        """Finish the writes that have been submitted, and close the connection. This blocks."""
        self._is_closed = True
        self._waiting.put(None)
        self._thread.join()
        self._tables.connection.close()

    def _work(self) -> None:
        while True:
            taken = [self._waiting.get()]
            while len(taken) < MAX_GROUP and not self._waiting.empty():
                taken.append(self._waiting.get())
            if group := [write for write in taken if write]:
                self._carry_out(group)
            if None in taken:
                return

    def _carry_out(self, group: list[_Write]) -> None:
        failure = None
        try:
            self._set_synchronous("FULL" if any(write.sync for write in group) else "NORMAL")
            _commit(self._tables, group)
        except BaseException as error:  # If the thread ended, every later write would wait forever.
            failure = error
        for write in group:
            if failure and len(group) > 1:
                self._carry_out([write])
                continue
            with contextlib.suppress(RuntimeError):  # The loop may have closed.
                loop = write.over.get_loop()
                loop.call_soon_threadsafe(self._finish, write, failure, context=write.context)

    def _set_synchronous(self, level: str) -> None:
        if level != self._synchronous:
            _driver_of(self._tables.connection).execute(f"PRAGMA synchronous={level}")
            self._synchronous = level

    def _finish(self, write: _Write, failure: BaseException | None) -> None:
        """Tell the caller and the followers of events. This runs on the event loop."""
        write.over.set_result(None)
        if write.outcome.cancelled():
            pass
        elif failure:
            write.outcome.set_exception(failure)
        else:
            write.outcome.set_result(write.result)
        if write.notices and not failure:
            self._events.publish(*write.notices)


def _commit(tables: Transaction, group: list[_Write]) -> None:
    """Run a group's changes as one transaction."""
    try:
        with transaction(tables.connection):
            for write in group:
                tables.notices, tables.released = [], []
                write.result = write.change(tables)
                write.notices = tables.notices
    except (sa.exc.OperationalError, sqlite3.OperationalError) as error:
        cause = getattr(error, "orig", error)
        if getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            raise StorageFullError("The server's disk is full. Free some space there.") from None
        raise


@contextlib.contextmanager
def transaction(connection: sa.Connection) -> Iterator[None]:
    """Commit what the block does, or else roll it back."""
    # It is begun by hand, because Python's driver would leave reads and schema changes outside it.
    driver = _driver_of(connection)
    driver.execute("BEGIN IMMEDIATE")
    try:
        yield
        driver.execute("COMMIT")
    finally:
        if driver.in_transaction:
            driver.execute("ROLLBACK")


def _driver_of(connection: sa.Connection) -> sqlite3.Connection:
    driver = connection.connection.driver_connection
    assert isinstance(driver, sqlite3.Connection)
    return driver
