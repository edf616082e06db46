"""The catalog's tables are reached through these objects, each on one connection."""

import sqlalchemy as sa

from pinfold.control.catalog import schema
from pinfold.control.catalog.rows import Rows
from pinfold.control.events.notices import Notice
from pinfold.model import records
from pinfold.model.tokens import Token


class Tables:
    """This object gives access to each of the catalog's tables, on one connection."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.sandboxes = Rows(connection, schema.sandboxes, records.Sandbox)
        self.sessions = Rows(connection, schema.sessions, records.Session)
        self.commands = Rows(connection, schema.commands, records.Command)
        self.network_logs = Rows(connection, schema.network_logs, records.NetworkLog)
        self.snapshots = Rows(connection, schema.snapshots, records.Snapshot)
        self.memories = Rows(connection, schema.memories, records.Memory)
        self.memory_volumes = Rows(connection, schema.memory_volumes, records.MemoryVolume)
        self.drives = Rows(connection, schema.drives, records.Drive)
        self.versions = Rows(connection, schema.drive_versions, records.DriveVersion)
        self.mounts = Rows(connection, schema.mounts, records.Mount)
        self.images = Rows(connection, schema.images, records.ImageName)
        self.default_images = Rows(connection, schema.default_images, records.DefaultImage)
        self.build_cache = Rows(connection, schema.build_cache, records.CacheEntry)
        self.tokens = Rows(connection, schema.tokens, Token)


class Transaction(Tables):
    """A transaction gives access to the tables during a write, and collects its after-effects."""

    notices: list[Notice]
    """The notices that the catalog publishes as events once the transaction commits."""
    released: list[str]
    """The volumes that lost a name in the transaction, which the caller passes to the reclaimer."""
