"""Migrates the catalog of any earlier release to the current format.

SQLite leaves what a migration replaced in free pages and in its log, and erasing those remnants
cannot be part of the transaction. So the transaction leaves a mark in `user_version`, and whoever
opens a marked catalog erases the remnants, so an interrupted erasure is retried.
"""

import contextlib
import logging
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from pinfold.control.catalog.read_snapshot import ReadSnapshot
from pinfold.control.settings import Settings
from pinfold.control.vault import Vault
from pinfold.model.errors import UnavailableError

log = logging.getLogger(__name__)

MIGRATIONS = Path(__file__).with_name("migrations")
KEPT_COPIES = 3
_REDACTIONS = {
    "1": """
        UPDATE sandboxes SET config = json_set(config, '$.env', json('{}'));
        UPDATE sessions SET env = '{}';
        UPDATE commands SET argv = '["(left out)"]'
    """
}
"""The SQL that blanks each format's cleartext secrets, in a copy that its release can open."""


def migrate(
    connection: sa.Connection, path: Path, vault: Vault, settings: Settings, migrations: Path
) -> str:
    """Back up and migrate the catalog in the caller's transaction, and return its format.

    Backups from earlier upgrades are deleted, except for the latest few.
    """
    known = _formats(migrations)
    current = MigrationContext.configure(connection).get_current_revision()
    if current == known[0]:
        return known[0]
    if current:
        require_known_format(current, f"The catalog {path}", migrations)
        with contextlib.closing(ReadSnapshot(path)) as snapshot:
            snapshot.save(copy := _copy_path(path, current), redaction=_REDACTIONS.get(current))
        log.info("migrating the catalog to format %s; %s is a copy from before", known[0], copy)
        earlier = [_copy_path(path, each) for each in known[known.index(current) :]]
        for stale in [each for each in earlier if each.exists()][KEPT_COPIES:]:
            stale.unlink()
        connection.exec_driver_sql("PRAGMA user_version = 1")
    config = Config(attributes={"connection": connection, "vault": vault, "settings": settings})
    config.set_main_option("script_location", str(migrations).replace("%", "%%"))
    command.upgrade(config, "head")
    return known[0]


def require_known_format(found: str, subject: str, migrations: Path = MIGRATIONS) -> None:
    if found not in (known := _formats(migrations)):
        raise UnavailableError(
            f"{subject} has format {found}, from a newer Pinfold: this one knows only up to "
            f"{known[0]}, and has changed nothing. Upgrade Pinfold."
        )


def _formats(migrations: Path) -> list[str]:
    """List the formats that this release knows, newest first."""
    return [each.revision for each in ScriptDirectory(str(migrations)).walk_revisions()]


def _copy_path(path: Path, found: str) -> Path:
    return path.with_name(f"before-upgrade-{found}.db")


def erase_remnants(connection: sa.Connection, path: Path) -> None:
    """Rebuild the catalog's file and empty its log, if a migration has marked it for that."""
    if not connection.exec_driver_sql("PRAGMA user_version").scalar():
        return
    connection.exec_driver_sql("VACUUM")
    if connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
        raise UnavailableError(
            f"The upgrade of the catalog {path} cannot finish while another program reads it. "
            "Close that program, and try again."
        )
    connection.exec_driver_sql("PRAGMA user_version = 0")
