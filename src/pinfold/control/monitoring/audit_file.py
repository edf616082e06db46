"""The audit log is a SQLite file of its own, of bounded size. Every call here blocks."""

import contextlib
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pinfold.model.errors import UnavailableError
from pinfold.model.units import MIB

log = logging.getLogger(__name__)

FORMAT = 1
_ROWS_AT_ONCE = 500
_PRAGMAS = ("journal_mode=WAL", "synchronous=NORMAL", f"journal_size_limit={4 * MIB}")
_SCHEMA = f"""
BEGIN;
CREATE TABLE entries (
    serial INTEGER PRIMARY KEY, time INTEGER NOT NULL, action TEXT NOT NULL,
    status INTEGER NOT NULL, subject TEXT NOT NULL, project TEXT, request_id TEXT, address TEXT,
    actor_name TEXT, actor_sandbox TEXT, actor_user TEXT, login INTEGER NOT NULL, target TEXT,
    sandbox TEXT, detail TEXT, calls INTEGER, shelf TEXT NOT NULL
);
CREATE INDEX entries_by_project ON entries (project);
CREATE INDEX entries_by_sandbox ON entries (sandbox) WHERE sandbox NOT NULL;
CREATE INDEX entries_by_shelf ON entries (shelf);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class AuditRecord(NamedTuple):
    """An audit record is one entry of the audit log: who did what, and with what outcome."""

    time: int
    action: str
    status: int
    subject: str
    project: str | None = None
    """The project that may see the record. With None, only operators may."""
    request_id: str | None = None
    address: str | None = None
    actor_name: str | None = None
    actor_sandbox: str | None = None
    actor_user: str | None = None
    login: bool = False
    target: str | None = None
    sandbox: str | None = None
    detail: str | None = None
    calls: int | None = None
    """The number of unrecorded calls that an `audit.skipped` or `audit.lost` record reports."""

    @property
    def is_refusal(self) -> bool:
        return self.status in (401, 403)

    @property
    def category(self) -> str:
        """Return the category (`shelf`). The largest is trimmed, so a flood evicts only its own."""
        kind = "refused" if self.is_refusal else self.action.partition(".")[0]
        return f"{self.project or ''} {kind}"


_COLUMNS = ", ".join(AuditRecord._fields)
_PLACEHOLDERS = ", ".join("?" * len(AuditRecord._fields))
_INSERT = f"INSERT INTO entries (serial, {_COLUMNS}, shelf) VALUES (?, {_PLACEHOLDERS}, ?)"
_TRIM = """
DELETE FROM entries WHERE serial IN (
    SELECT serial FROM entries WHERE shelf = ? ORDER BY serial LIMIT ?
)"""
_USED = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""


class AuditFile:
    """Reads and writes the file. A call that raises sqlite3.Error or OSError can be tried again."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._connection: sqlite3.Connection | None = None
        self._categories: Counter[str] | None = None
        """The number of records in each category, which is counted only once the file is full."""

    def check_format(self) -> None:
        """Raise UnavailableError if the file is from a later release."""
        with self._opened():
            pass

    def append(self, entries: Sequence[AuditRecord]) -> None:
        """Add the entries atomically, and delete old ones if the file is over its size limit."""
        with self._opened() as db, db:
            db.execute("BEGIN IMMEDIATE")
            (serial,) = db.execute("SELECT coalesce(max(serial), 0) FROM entries").fetchone()
            rows = []
            for entry in entries:
                # Serials follow the clock, since a count would show how busy other projects are.
                serial = max(serial + 1, entry.time * 1000)
                rows.append((serial, *entry, entry.category))
            db.executemany(_INSERT, rows)
            if self._categories is not None:
                self._categories.update(row[-1] for row in rows)
            self._trim(db)

    def select(
        self, equal: Mapping[str, str], past: int | None, *, descending: bool, limit: int
    ) -> list[tuple[int, AuditRecord]]:
        """Return matching records with their serials. `equal` maps fields to wanted values."""
        assert equal.keys() <= {*AuditRecord._fields}
        tests: dict[str, object] = {f"{field} = ?": value for field, value in equal.items()}
        if past is not None:
            tests["serial < ?" if descending else "serial > ?"] = past
        query = (
            f"SELECT serial, {_COLUMNS} FROM entries WHERE {' AND '.join(tests) or 'true'} "
            f"ORDER BY serial {'DESC' if descending else 'ASC'} LIMIT ?"
        )
        with self._opened() as db:
            rows = db.execute(query, (*tests.values(), limit)).fetchall()
        return [(serial, AuditRecord(*fields)) for serial, *fields in rows]

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._categories = None

    def _trim(self, db: sqlite3.Connection) -> None:
        while db.execute(_USED).fetchone()[0] > self._max_bytes:
            if self._categories is None:
                counts = db.execute("SELECT shelf, count(*) FROM entries GROUP BY shelf")
                self._categories = Counter(dict(counts))
            ((category, count),) = self._categories.most_common(1)
            excess = min(_ROWS_AT_ONCE, count // 8 + 1)
            if not (removed := db.execute(_TRIM, (category, excess)).rowcount):
                return
            self._categories[category] -= removed

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            yield self._connection or self._open()
        except sqlite3.Error as error:
            self._categories = None
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                self._set_aside()
            raise

    def _open(self) -> sqlite3.Connection:
        os.close(os.open(self._path, os.O_CREAT | os.O_RDONLY, 0o600))
        db = sqlite3.connect(self._path, isolation_level=None, timeout=1)
        with contextlib.ExitStack() as undo:
            undo.callback(db.close)
            (found,) = db.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise UnavailableError(
                    f"The audit log {self._path} has format {found}, and this release reads up to "
                    f"{FORMAT}. Upgrade Pinfold, or move that file away."
                )
            for pragma in _PRAGMAS:
                db.execute(f"PRAGMA {pragma}").close()
            if not found:
                db.executescript(_SCHEMA)
            undo.pop_all()
        self._connection = db
        return db

    def _set_aside(self) -> None:
        self.close()
        damaged = self._path.with_suffix(".damaged")
        log.error("the audit log is damaged. It is kept as %s, and a new one begins", damaged)
        for suffix in ("-shm", "-wal", ""):
            with contextlib.suppress(FileNotFoundError):
                os.replace(f"{self._path}{suffix}", f"{damaged}{suffix}")
