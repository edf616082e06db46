"""The first format of the catalog."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

_TABLES = {
    "sandboxes": (
        "project name image_name image_digest cwd status session_id snapshot_id? config authority",
        "created_at updated_at status_updated_at total_cpu_ms total_duration_ms total_sent_bytes "
        "total_received_bytes",
    ),
    "sessions": (
        "project sandbox_id sandbox_name status region cwd image_name image_digest volume? "
        "source_snapshot_id? latest_snapshot_id? resources network env rolled_back ending? "
        "engine accelerator?",
        "timeout_ms requested_at created_at updated_at requested_stop_at? stopped_at? cpu_ms? "
        "sent_bytes? received_bytes?",
    ),
    "network_logs": ("sandbox_id session_id connections", ""),
    "commands": (
        "sandbox_id session_id argv cwd reason? user? key? terminal?",
        "started_at exit_code? duration_ms? output_bytes spooled_bytes",
    ),
    "snapshots": (
        "project sandbox_id? sandbox_name? session_id parent_id? method region image_name "
        "image_digest volume? engine",
        "size_bytes expiration_ms created_at updated_at last_used_at",
    ),
    "drives": (
        "project name region parent_id? root_id?",
        "max_size_bytes keep_versions idle_expiration_ms head created_at updated_at last_used_at",
    ),
    "drive_versions": (
        "drive_id volume origin source?",
        "number size_bytes created_at",
    ),
    "mounts": (
        "session_id sandbox_name drive_id path volume lease? keep_paths?",
        "",
    ),
    "images": (
        "project name digest",
        "created_at",
    ),
    "tokens": (
        "digest form name? project sandbox_id? sandbox_name? user? parent_id? created_by operator "
        "read_only",
        "created_at expires_at",
    ),
}
"""For each, its text columns and its integer columns. A name that ends in `?` may be null."""

_INDEXES = (
    ("network_logs_by_sandbox", "network_logs", "sandbox_id", False),
    ("sandboxes_by_age", "sandboxes", "project created_at id", False),
    ("sandboxes_by_name", "sandboxes", "project name", True),
    ("sandboxes_by_snapshot", "sandboxes", "snapshot_id", False),
    ("sandbox_tags_by_sandbox", "sandbox_tags", "sandbox_id", False),
    ("sandbox_tags_by_tag", "sandbox_tags", "project key value sandbox_id", False),
    ("sessions_by_age", "sessions", "project created_at id", False),
    ("sessions_by_sandbox", "sessions", "sandbox_id created_at id", False),
    ("sessions_by_volume", "sessions", "volume", False),
    ("commands_by_sandbox", "commands", "sandbox_id id", False),
    ("snapshots_by_age", "snapshots", "project created_at id", False),
    ("snapshots_by_name", "snapshots", "project sandbox_name created_at id", False),
    ("snapshots_by_parent", "snapshots", "parent_id", False),
    ("snapshots_by_sandbox", "snapshots", "sandbox_id", False),
    ("snapshots_by_size", "snapshots", "project volume size_bytes", False),
    ("snapshots_by_volume", "snapshots", "volume", False),
    ("drives_by_name", "drives", "project name", True),
    ("drive_versions_by_number", "drive_versions", "drive_id number", True),
    ("drive_versions_by_volume", "drive_versions", "volume", False),
    ("mounts_by_drive", "mounts", "drive_id", False),
    ("mounts_by_lease", "mounts", "lease", True),
    ("mounts_by_session", "mounts", "session_id", False),
    ("mounts_by_volume", "mounts", "volume", False),
    ("images_by_name", "images", "project name", True),
)

_ADD_TAGS = (
    "INSERT INTO sandbox_tags "
    "SELECT new.id, new.project, key, value FROM json_each(new.config, '$.tags');"
)
_DROP_TAGS = "DELETE FROM sandbox_tags WHERE sandbox_id = old.id;"
_TRIGGERS = {
    "sandbox_added": ("INSERT", _ADD_TAGS),
    "sandbox_changed": ("UPDATE OF config", _DROP_TAGS + _ADD_TAGS),
    "sandbox_removed": ("DELETE", _DROP_TAGS),
}


def upgrade() -> None:
    for table, (texts, integers) in _TABLES.items():
        columns: list[sa.Column[Any]] = [
            sa.Column(name.rstrip("?"), kind, nullable=name.endswith("?"))
            for kind, names in ((sa.Text(), texts), (sa.BigInteger(), integers))
            for name in names.split()
        ]
        op.create_table(table, sa.Column("id", sa.Text, primary_key=True), *columns)
    tag = ("sandbox_id", "project", "key", "value")
    op.create_table("sandbox_tags", *(sa.Column(name, sa.Text, nullable=False) for name in tag))
    for trigger, (event, body) in _TRIGGERS.items():
        op.execute(f"CREATE TRIGGER {trigger} AFTER {event} ON sandboxes BEGIN {body} END")
    for index, table, names, unique in _INDEXES:
        op.create_index(index, table, names.split(), unique=unique)
