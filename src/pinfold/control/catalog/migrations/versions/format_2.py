"""This migration brings the catalog to its second format.

Variables and arguments are encrypted. Snapshots that nobody gave an expiry lose the one that they
had by default, and learn their source's network policy. Lists are ordered by a sequence in place of
the clock. Mounts and snapshots' families get an index. Projects can have a default image.
Snapshots can have memory, and a command's id is unique only within its sandbox.
"""

import json
import sqlite3
import warnings

import sqlalchemy as sa
from alembic import context, op

from pinfold.control.settings import Settings
from pinfold.control.vault import Vault
from pinfold.model.units import now_ms

revision = "2"
down_revision = "1"

_DEFAULT_EXPIRATION_MS = 30 * 24 * 3600 * 1000
"""The expiry that format 1 gave a snapshot by default."""
_NEVER = 0

_REBUILT_INDEXES = (
    ("sandboxes_by_age", "sandboxes", "project id"),
    ("sessions_by_age", "sessions", "project sequence id"),
    ("sessions_by_sandbox", "sessions", "sandbox_id sequence id"),
    ("snapshots_by_age", "snapshots", "project id"),
    ("snapshots_by_name", "snapshots", "project sandbox_name id"),
    ("snapshots_by_sandbox", "snapshots", "sandbox_id volume"),
)
_ADD_MOUNTS = (
    "INSERT INTO sandbox_mounts SELECT new.id, new.project, json_extract(value, '$.drive'), "
    "json_extract(value, '$.version') FROM json_each(new.config, '$.mounts');"
)
_DROP_MOUNTS = "DELETE FROM sandbox_mounts WHERE sandbox_id = old.id;"
_TRIGGERS = {
    "mounts_added": ("INSERT", _ADD_MOUNTS),
    "mounts_changed": ("UPDATE OF config", _DROP_MOUNTS + _ADD_MOUNTS),
    "mounts_removed": ("DELETE", _DROP_MOUNTS),
}


def upgrade() -> None:
    settings: Settings = context.config.attributes["settings"]
    _add_columns()
    _add_default_images()
    _add_build_cache()
    _add_memories()
    _key_commands_by_sandbox()
    _index_mounts()
    _index_families()
    _encrypt(context.config.attributes["vault"])
    _mark_default_timeouts(min(settings.defaults.timeout, settings.limits.timeout))
    _replace_default_expiry(settings.retention.snapshots)
    _reprieve_overdue()
    _give_snapshots_their_policies()
    op.execute("UPDATE sessions SET sequence = created_at * 1000")
    op.create_index("sessions_by_sequence", "sessions", ["sequence"])
    for index, table, names in _REBUILT_INDEXES:
        op.drop_index(index)
        op.create_index(index, table, names.split())


def _add_columns() -> None:
    for table, flag in (
        ("sessions", "timeout_is_default"),
        ("sessions", "pausable"),
        ("commands", "keeps_alive"),
        ("snapshots", "disposable"),
    ):
        op.add_column(table, sa.Column(flag, sa.Text, nullable=False, server_default="false"))
    sequence = sa.Column("sequence", sa.BigInteger, nullable=False, server_default="0")
    op.add_column("sessions", sequence)
    op.add_column("snapshots", sa.Column("network", sa.Text))
    op.add_column("snapshots", sa.Column("label", sa.Text))
    op.add_column("commands", sa.Column("service", sa.Text))


def _add_default_images() -> None:
    op.create_table(
        "default_images",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("project", "name")),
    )
    op.create_index("default_images_by_project", "default_images", ["project"], unique=True)


def _add_build_cache() -> None:
    op.create_table(
        "build_cache",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("project", "key", "volume")),
        sa.Column("parent_id", sa.Text),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("last_used_at", sa.BigInteger, nullable=False),
        sa.Column("network", sa.Text),
    )
    op.create_index("build_cache_by_key", "build_cache", ["project", "key"], unique=True)
    op.create_index("build_cache_by_parent", "build_cache", ["parent_id"])
    op.create_index("build_cache_by_volume", "build_cache", ["volume"])


def _add_memories() -> None:
    op.add_column("sessions", sa.Column("restore", sa.Text))
    op.add_column("snapshots", sa.Column("memory_bytes", sa.BigInteger))
    texts = ("config", "authority", "mounts", "volume", "sealed_key")
    op.create_table(
        "memories",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "memory_volumes",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("memory_id", "volume")),
    )
    op.create_index("memory_volumes_by_memory", "memory_volumes", ["memory_id"])
    op.create_index("memory_volumes_by_volume", "memory_volumes", ["volume"])


def _key_commands_by_sandbox() -> None:
    with warnings.catch_warnings():
        # SQLAlchemy warns that the new key replaces the one that it read from the table.
        warnings.simplefilter("ignore", sa.exc.SAWarning)
        with op.batch_alter_table("commands", recreate="always") as commands:
            commands.create_primary_key("commands_key", ["id", "sandbox_id"])


def _index_mounts() -> None:
    op.create_table(
        "sandbox_mounts",
        *(sa.Column(name, sa.Text, nullable=False) for name in ("sandbox_id", "project", "drive")),
        sa.Column("version", sa.BigInteger),
    )
    op.create_index("sandbox_mounts_by_sandbox", "sandbox_mounts", ["sandbox_id"])
    op.create_index("sandbox_mounts_by_drive", "sandbox_mounts", ["project", "drive"])
    for trigger, (event, body) in _TRIGGERS.items():
        op.execute(f"CREATE TRIGGER {trigger} AFTER {event} ON sandboxes BEGIN {body} END")
    op.execute("UPDATE sandboxes SET config = config")  # Fires the trigger for every row.


def _index_families() -> None:
    """Give each snapshot its oldest ancestor's id. A forgotten one is still named as a parent."""
    op.add_column("snapshots", sa.Column("root_id", sa.Text, nullable=False, server_default=""))
    op.execute("UPDATE snapshots SET root_id = coalesce(parent_id, id)")
    connection = op.get_bind()
    descendants = connection.exec_driver_sql("""
        WITH RECURSIVE family(root_id, id, is_descendant) AS (
            SELECT root_id, id, 0 FROM snapshots
            WHERE parent_id IS NULL OR parent_id NOT IN (SELECT id FROM snapshots)
            UNION ALL
            SELECT family.root_id, snapshots.id, 1
            FROM family JOIN snapshots ON snapshots.parent_id = family.id
        ) SELECT root_id, id FROM family WHERE is_descendant
    """)
    if changes := [tuple(row) for row in descendants]:
        connection.exec_driver_sql("UPDATE snapshots SET root_id = ? WHERE id = ?", changes)
    op.create_index("snapshots_by_root", "snapshots", ["project", "root_id", "id"])


def _encrypt(vault: Vault) -> None:
    """Replace each environment and command line with a JSON string that holds it encrypted."""
    driver = op.get_bind().connection.driver_connection
    assert isinstance(driver, sqlite3.Connection)
    driver.create_function("seal", 1, lambda text: json.dumps(vault.seal(text)))
    op.execute("UPDATE commands SET argv = seal(argv)")
    op.execute("UPDATE sessions SET env = seal(env) WHERE env != '{}'")
    op.execute(
        "UPDATE sandboxes "
        "SET config = json_set(config, '$.env', json(seal(json_extract(config, '$.env')))) "
        "WHERE json_extract(config, '$.env') != '{}'"
    )


def _mark_default_timeouts(default_ms: int) -> None:
    """Mark each timeout that equals the default as unchosen. Format 1 did not say who chose it."""
    op.execute(
        "UPDATE sandboxes SET config = json_set(config, '$.timeout_is_default', json('true')) "
        f"WHERE json_extract(config, '$.timeout_ms') = {default_ms}"
    )
    op.execute(
        "UPDATE sessions SET timeout_is_default = 'true' WHERE volume IS NOT NULL AND sandbox_id "
        "IN (SELECT id FROM sandboxes WHERE json_extract(config, '$.timeout_is_default'))"
    )


def _replace_default_expiry(operators_ms: int) -> None:
    """Replace snapshots' 30-day expiry, except where someone is known to have asked for it.

    That is a sandbox, a stop, or an operator whose `retention.snapshots` is no longer than that.
    Where nobody asked for any, what a stop saved becomes disposable, unless a rollback left it
    behind or its sandbox says how many to keep.
    """
    if _NEVER < operators_ms <= _DEFAULT_EXPIRATION_MS:
        return
    op.execute(f"""
        UPDATE snapshots SET expiration_ms = {operators_ms}, disposable = CASE
            WHEN {operators_ms} = {_NEVER} AND method = 'automatic' AND NOT EXISTS (
                SELECT 1 FROM sessions WHERE sessions.id = snapshots.session_id
                AND latest_snapshot_id = snapshots.id AND rolled_back = 'true'
            ) AND NOT EXISTS (
                SELECT 1 FROM sandboxes WHERE sandboxes.id = snapshots.sandbox_id
                AND json_extract(config, '$.keep_last') IS NOT NULL
            ) THEN 'true' ELSE 'false' END
        WHERE expiration_ms = {_DEFAULT_EXPIRATION_MS} AND volume IS NOT NULL
        AND NOT EXISTS (
            SELECT 1 FROM sandboxes WHERE sandboxes.id = snapshots.sandbox_id
            AND snapshots.expiration_ms IN (
                json_extract(config, '$.snapshot_expiration_ms'),
                json_extract(config, '$.keep_last.expiration_ms')
            )
        ) AND NOT EXISTS (
            SELECT 1 FROM sessions WHERE sessions.id = snapshots.session_id
            AND latest_snapshot_id = snapshots.id
            AND json_extract(ending, '$.expiration_ms') = snapshots.expiration_ms
        )
    """)


def _reprieve_overdue() -> None:
    """Reset overdue disposable snapshots' age, or the first collection would still delete them."""
    now = now_ms()
    op.execute(
        f"UPDATE snapshots SET last_used_at = {now} "
        f"WHERE disposable = 'true' AND last_used_at <= {now - _DEFAULT_EXPIRATION_MS}"
    )


def _give_snapshots_their_policies() -> None:
    """Give each snapshot the network policy in its session's record, which has no secrets.

    Where that record is gone, the sandbox's latest session stands in for it.
    """
    op.execute("""
        UPDATE snapshots SET network = coalesce(
            (SELECT network FROM sessions WHERE sessions.id = snapshots.session_id),
            (SELECT network FROM sessions JOIN sandboxes ON sessions.id = sandboxes.session_id
             WHERE sandboxes.id = snapshots.sandbox_id)
        ) WHERE volume IS NOT NULL
    """)
