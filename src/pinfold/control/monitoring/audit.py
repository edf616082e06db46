"""The audit log says who did what. A request only adds to a list, which a thread writes out."""

import asyncio
import contextlib
import functools
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from pinfold.control.monitoring.audit_file import AuditFile, AuditRecord
from pinfold.model.errors import UnavailableError
from pinfold.model.units import MIB, now_ms

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_BYTES = 256 * MIB
MAX_UNWRITTEN = 20_000
REFUSALS_OF_ONE = 30
"""The most refusals recorded in a minute for one token or, without a token, one address."""
REFUSALS_OF_ALL = 300
"""The most refusals recorded in a minute for one project, or for all who have no token."""
SERVER = "server"
_WINDOW_S = 60
_WRITE_EVERY_S = 0.25
_RETRY_S = 5
_DISK_ERRORS = (sqlite3.Error, OSError)


class AuditLog:
    """Buffers audit records, writes them to the file in batches, and searches the file."""

    def __init__(self, file: AuditFile) -> None:
        self._file = file
        self._thread = ThreadPoolExecutor(1, "audit")
        self._reading, self._writing = asyncio.Lock(), asyncio.Lock()
        self._refusals = _Refusals()
        self._failing = False
        self._untold = 0
        self.unwritten: list[AuditRecord] = []
        self.lost = 0

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, path: Path, max_bytes: int = MAX_BYTES) -> AsyncIterator["AuditLog"]:
        audit = cls(AuditFile(path, max_bytes))
        try:
            with contextlib.suppress(*_DISK_ERRORS):  # The first write will log the error.
                await audit._call(audit._file.check_format)
            yield audit
        finally:
            audit.unwritten += audit._refusals.summaries()
            await audit._write()
            await audit._call(audit._file.close)
            audit._thread.shutdown()

    def record(self, entry: AuditRecord) -> None:
        """Queue a record. It is dropped and counted if the queue is full or refusals flood in.

        This never waits, and never raises.
        """
        if entry.is_refusal and not self._refusals.admit(entry):
            return
        if len(self.unwritten) < MAX_UNWRITTEN:
            self.unwritten.append(entry)
        else:
            self.lost += 1
            self._untold += 1

    async def select(
        self, equal: Mapping[str, str], past: int | None, *, descending: bool, limit: int
    ) -> list[tuple[int, AuditRecord]]:
        """Search all that was recorded before the call, except records that failed to write."""
        query = functools.partial(
            self._file.select, equal, past, descending=descending, limit=limit
        )
        # Searches take turns, so that a flood of them cannot delay writes until records are lost.
        async with self._reading:
            await self._write()
            try:
                return await self._call(query)
            except _DISK_ERRORS as error:
                raise UnavailableError(f"The audit log cannot be read now: {error}.") from None

    async def write_regularly(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_S if self._failing else _WRITE_EVERY_S)
            if time.monotonic() - self._refusals.began >= _WINDOW_S:
                self.unwritten += self._refusals.summaries()[: MAX_UNWRITTEN - len(self.unwritten)]
                self._refusals = _Refusals()
            if self.unwritten:
                await self._write()

    async def _write(self) -> None:
        # Unshielded, a cancelled caller would leave what has been written to be written again.
        await asyncio.shield(self._write_in_turn())

    async def _write_in_turn(self) -> None:
        async with self._writing:
            batch, untold = self.unwritten[:], self._untold
            gap = [AuditRecord(now_ms(), "audit.lost", 507, SERVER, calls=untold)] if untold else []
            if not batch and not gap:
                return
            try:
                await self._call(functools.partial(self._file.append, batch + gap))
            except (*_DISK_ERRORS, UnavailableError) as error:
                if not self._failing:
                    log.error("the audit log cannot be written, so entries wait: %s", error)
                self._failing = True
                return
            del self.unwritten[: len(batch)]
            self._untold -= untold
            self._failing = False

    def _call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function)


class _Refusals:
    """Bounds one window's recorded refusals, since anyone can cause them. The rest are counted."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self._of_one = Counter[tuple[str | None, str | None]]()
        self._of_all = Counter[str | None]()
        self._skipped = Counter[str | None]()

    def admit(self, entry: AuditRecord) -> bool:
        group = entry.project
        source = group, entry.subject if group else entry.address
        if self._of_all[group] >= REFUSALS_OF_ALL or self._of_one[source] >= REFUSALS_OF_ONE:
            self._skipped[group] += 1
            return False
        self._of_all[group] += 1
        self._of_one[source] += 1
        return True

    def summaries(self) -> list[AuditRecord]:
        return [
            AuditRecord(
                now_ms(), "audit.skipped", 403 if project else 401, SERVER, project, calls=count
            )
            for project, count in self._skipped.items()
        ]
