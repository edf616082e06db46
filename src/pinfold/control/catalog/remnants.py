"""Erasing what a migration replaced, which SQLite leaves in free pages and in its log.

That cannot be part of the migration's transaction. So the transaction leaves a mark in
`user_version`, and whoever opens a marked catalog erases, however often that is cut short.
"""

from pathlib import Path

import sqlalchemy as sa

from pinfold.model.errors import UnavailableError


def mark_remnants(connection: sa.Connection) -> None:
    """Call it within the migration's transaction."""
    connection.exec_driver_sql("PRAGMA user_version = 1")


def erase_remnants(connection: sa.Connection, path: Path) -> None:
    """Rebuild the file from its rows and empty its log, if it is marked."""
    if not connection.exec_driver_sql("PRAGMA user_version").scalar():
        return
    connection.exec_driver_sql("VACUUM")
    if connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
        raise UnavailableError(
            f"The upgrade of the catalog {path} cannot finish while another program reads it. "
            "Close that program, and try again."
        )
    connection.exec_driver_sql("PRAGMA user_version = 0")
