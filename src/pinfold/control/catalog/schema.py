"""This module defines the catalog's current tables. Each column is a record's field of its name.

A change here needs a migration; a test compares the two.
"""

from typing import Any

import sqlalchemy as sa

from pinfold.control.catalog.columns import Arguments, Config, Json, Variables
from pinfold.model import records
from pinfold.model.egress.policy import Connection, Policy
from pinfold.model.machine.execution import Resources, TerminalSize


def _id() -> sa.Column[str]:
    return sa.Column("id", sa.Text, primary_key=True)


def _columns(kind: Any, *names: str) -> list[sa.Column[Any]]:
    """Make columns of one type. A name that ends in `?` may be null."""
    return [sa.Column(name.rstrip("?"), kind, nullable=name.endswith("?")) for name in names]


metadata = sa.MetaData()

sandboxes = sa.Table(
    "sandboxes",
    metadata,
    _id(),
    *_columns(sa.Text, "project", "name", "image_name", "image_digest", "cwd", "status"),
    *_columns(sa.Text, "session_id", "snapshot_id?"),
    *_columns(Config(), "config"),
    *_columns(Json(records.Authority), "authority"),
    *_columns(sa.BigInteger, "total_sent_bytes", "total_received_bytes"),
    *_columns(sa.BigInteger, "created_at", "updated_at", "status_updated_at"),
    *_columns(sa.BigInteger, "total_cpu_ms", "total_duration_ms"),
    sa.Index("sandboxes_by_name", "project", "name", unique=True),
    sa.Index("sandboxes_by_age", "project", "id"),
    sa.Index("sandboxes_by_snapshot", "snapshot_id"),
)

sandbox_tags = sa.Table(
    "sandbox_tags",
    metadata,
    *_columns(sa.Text, "sandbox_id", "project", "key", "value"),
    sa.Index("sandbox_tags_by_sandbox", "sandbox_id"),
    sa.Index("sandbox_tags_by_tag", "project", "key", "value", "sandbox_id"),
)
"""An index of the tags in each sandbox's config. Triggers keep it, and it has no record type."""

sandbox_mounts = sa.Table(
    "sandbox_mounts",
    metadata,
    *_columns(sa.Text, "sandbox_id", "project", "drive"),
    *_columns(sa.BigInteger, "version?"),
    sa.Index("sandbox_mounts_by_sandbox", "sandbox_id"),
    sa.Index("sandbox_mounts_by_drive", "project", "drive"),
)
"""An index of the mounts in each sandbox's config. Triggers keep it, and it has no record type.

`drive` is as the sandbox names it: a drive's name or its id.
"""

sessions = sa.Table(
    "sessions",
    metadata,
    _id(),
    *_columns(sa.Text, "project", "sandbox_id", "sandbox_name", "status", "region", "cwd"),
    *_columns(sa.Text, "image_name", "image_digest", "volume?", "engine", "accelerator?"),
    *_columns(sa.Text, "source_snapshot_id?", "latest_snapshot_id?"),
    *_columns(Json(Resources), "resources"),
    *_columns(Json(Policy), "network"),
    *_columns(sa.BigInteger, "sent_bytes?", "received_bytes?"),
    *_columns(Variables(), "env"),
    *_columns(Json(), "rolled_back", "timeout_is_default", "pausable"),
    *_columns(Json(records.Reason), "restore?"),
    *_columns(sa.BigInteger, "sequence"),
    *_columns(Json(records.Ending), "ending?"),
    *_columns(sa.BigInteger, "timeout_ms", "requested_at", "created_at", "updated_at"),
    *_columns(sa.BigInteger, "requested_stop_at?", "stopped_at?", "cpu_ms?"),
    sa.Index("sessions_by_age", "project", "sequence", "id"),
    sa.Index("sessions_by_sandbox", "sandbox_id", "sequence", "id"),
    sa.Index("sessions_by_sequence", "sequence"),
    sa.Index("sessions_by_volume", "volume"),
)

network_logs = sa.Table(
    "network_logs",
    metadata,
    _id(),
    *_columns(sa.Text, "sandbox_id", "session_id"),
    *_columns(Json(tuple[Connection, ...]), "connections"),
    sa.Index("network_logs_by_sandbox", "sandbox_id"),
)

commands = sa.Table(
    "commands",
    metadata,
    _id(),
    sa.Column("sandbox_id", sa.Text, primary_key=True),  # A fork's copies keep their ids.
    *_columns(sa.Text, "session_id", "user?", "key?", "service?"),
    *_columns(Json(TerminalSize), "terminal?"),
    *_columns(Arguments(), "argv"),
    *_columns(Json(), "cwd", "keeps_alive"),
    *_columns(Json(records.Reason), "reason?"),
    *_columns(sa.BigInteger, "started_at", "exit_code?", "duration_ms?", "output_bytes"),
    *_columns(sa.BigInteger, "spooled_bytes"),
    sa.Index("commands_by_sandbox", "sandbox_id", "id"),
)

snapshots = sa.Table(
    "snapshots",
    metadata,
    _id(),
    *_columns(sa.Text, "project", "sandbox_id?", "sandbox_name?", "session_id", "parent_id?"),
    *_columns(sa.Text, "method", "region", "image_name", "image_digest", "volume?", "engine"),
    *_columns(sa.Text, "label?", "root_id"),
    *_columns(sa.BigInteger, "size_bytes", "expiration_ms", "memory_bytes?"),
    *_columns(sa.BigInteger, "created_at", "updated_at", "last_used_at"),
    *_columns(Json(), "disposable"),
    *_columns(Json(Policy), "network?"),
    sa.Index("snapshots_by_age", "project", "id"),
    sa.Index("snapshots_by_name", "project", "sandbox_name", "id"),
    sa.Index("snapshots_by_sandbox", "sandbox_id", "volume"),
    sa.Index("snapshots_by_parent", "parent_id"),
    sa.Index("snapshots_by_root", "project", "root_id", "id"),
    sa.Index("snapshots_by_size", "project", "volume", "size_bytes"),
    sa.Index("snapshots_by_volume", "volume"),
)

memories = sa.Table(
    "memories",
    metadata,
    _id(),
    *_columns(Config(), "config"),
    *_columns(Json(records.Authority), "authority"),
    *_columns(Json(tuple[records.SavedMount, ...]), "mounts"),
    *_columns(sa.BigInteger, "size_bytes"),
    *_columns(sa.Text, "volume", "sealed_key"),
)

memory_volumes = sa.Table(
    "memory_volumes",
    metadata,
    _id(),
    *_columns(sa.Text, "memory_id", "volume"),
    sa.Index("memory_volumes_by_memory", "memory_id"),
    sa.Index("memory_volumes_by_volume", "volume"),
)

drives = sa.Table(
    "drives",
    metadata,
    _id(),
    *_columns(sa.Text, "project", "name", "region", "parent_id?", "root_id?"),
    *_columns(sa.BigInteger, "max_size_bytes", "keep_versions", "idle_expiration_ms", "head"),
    *_columns(sa.BigInteger, "created_at", "updated_at", "last_used_at"),
    sa.Index("drives_by_name", "project", "name", unique=True),
)

drive_versions = sa.Table(
    "drive_versions",
    metadata,
    _id(),
    *_columns(sa.Text, "drive_id", "volume", "origin", "source?"),
    *_columns(sa.BigInteger, "number", "size_bytes", "created_at"),
    sa.Index("drive_versions_by_number", "drive_id", "number", unique=True),
    sa.Index("drive_versions_by_volume", "volume"),
)

mounts = sa.Table(
    "mounts",
    metadata,
    _id(),
    *_columns(sa.Text, "session_id", "sandbox_name", "drive_id", "path", "volume", "lease?"),
    *_columns(Json(tuple[str, ...]), "keep_paths?"),
    sa.Index("mounts_by_lease", "lease", unique=True),
    sa.Index("mounts_by_session", "session_id"),
    sa.Index("mounts_by_drive", "drive_id"),
    sa.Index("mounts_by_volume", "volume"),
)

images = sa.Table(
    "images",
    metadata,
    _id(),
    *_columns(sa.Text, "project", "name", "digest"),
    *_columns(sa.BigInteger, "created_at"),
    sa.Index("images_by_name", "project", "name", unique=True),
)

default_images = sa.Table(
    "default_images",
    metadata,
    _id(),
    *_columns(sa.Text, "project", "name"),
    sa.Index("default_images_by_project", "project", unique=True),
)

build_cache = sa.Table(
    "build_cache",
    metadata,
    _id(),
    *_columns(sa.Text, "project", "key", "volume", "parent_id?"),
    *_columns(sa.BigInteger, "size_bytes", "last_used_at"),
    *_columns(Json(Policy), "network?"),
    sa.Index("build_cache_by_key", "project", "key", unique=True),
    sa.Index("build_cache_by_parent", "parent_id"),
    sa.Index("build_cache_by_volume", "volume"),
)

tokens = sa.Table(
    "tokens",
    metadata,
    _id(),
    *_columns(sa.Text, "digest", "form", "name?", "project", "sandbox_id?", "sandbox_name?"),
    *_columns(sa.Text, "user?", "parent_id?", "created_by"),
    *_columns(Json(), "operator", "read_only"),
    *_columns(sa.BigInteger, "created_at", "expires_at"),
)
