"""A copy of the audit log as it is at one instant, while its server may be writing it."""

import contextlib
import logging
import sqlite3
from pathlib import Path

from pinfold.model.errors import UnavailableError

log = logging.getLogger(__name__)

STREAM = "audit.db"
PATH = "logs/audit.db"


def copy_audit_log(home: Path, target: Path) -> bool:
    """Return whether there was one to copy. Blocks."""
    if not (path := home / PATH).exists():
        return False
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(uri, timeout=30, uri=True)) as source:
            source.execute("VACUUM INTO ?", [str(target)])
    except sqlite3.Error as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise UnavailableError(f"The audit log {path} cannot be copied: {error}.") from None
        # A server goes on without a damaged log too, and users' files must not wait for it.
        log.error("the audit log %s is damaged, so the backup goes without it", path)
        return False
    return True
