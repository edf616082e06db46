"""Lists fixed choices that clients share with the server. Importing them costs the CLI nothing."""

from typing import Literal, TypeAlias

SnapshotsToDelete: TypeAlias = Literal["automatic", "all", "none"]
"""This says which of a sandbox's own snapshots are deleted with it."""
SnapshotDisposal: TypeAlias = Literal[SnapshotsToDelete, "keep"]
"""This adds the choice "keep", which deletes no snapshot and lifts the server's limits on them."""
