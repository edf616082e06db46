"""A read snapshot is the catalog as it is at one instant, whatever is written afterwards."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from pinfold.host.linux.files import closing_fd
from pinfold.model.errors import StorageFullError, UnavailableError
from pinfold.model.io.durable import sync_directory

FILE_NAME = "catalog.db"


class ReadSnapshot:
    """Holds a read transaction on a catalog of any format. SQLite's log grows until it closes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explained(), contextlib.ExitStack() as undo:
            uri = f"{path.absolute().as_uri()}?mode=rw"
            self._source = sqlite3.connect(
                uri, timeout=30, isolation_level=None, check_same_thread=False, uri=True
            )
            undo.callback(self.close)
            self._source.execute("BEGIN")
            # The first read is what fixes the instant.
            query = "SELECT version_num FROM alembic_version"
            self.format: str = self._source.execute(query).fetchone()[0]
            undo.pop_all()

    def save(self, target: Path, *, redaction: str | None = None) -> None:
        """Write a verified, synced copy, and rename it to `target` once complete. This blocks.

        What the SQL in `redaction` overwrites is nowhere in the copy, not even in unused space.
        """
        draft = target.with_name(f".{target.name}.new")
        draft.unlink(missing_ok=True)
        try:
            with (
                closing_fd(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as fd,
                self._explained(),
            ):
                with contextlib.closing(sqlite3.connect(draft)) as copy:
                    copy.execute("PRAGMA journal_mode=OFF")
                    self._source.backup(copy)
                    if redaction:
                        copy.executescript(f"PRAGMA journal_mode=OFF; {redaction}; VACUUM")
                    (verdict,) = copy.execute("PRAGMA quick_check(1)").fetchone()
                if verdict != "ok":
                    raise sqlite3.DatabaseError(verdict)
                os.fsync(fd)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        sync_directory(target.parent)

    def close(self) -> None:
        self._source.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise StorageFullError(
                    f"The disk has no room for a copy of the catalog {self._path}. Free some."
                ) from None
            raise UnavailableError(f"The catalog {self._path} cannot be copied: {error}.") from None
