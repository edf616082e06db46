"""Lists fixed choices that clients share with the server. Importing them costs the CLI nothing."""

from typing import Literal, TypeAlias

SnapshotsToDelete: TypeAlias = Literal["automatic", "all", "none"]
"""This says which of a sandbox's own snapshots are deleted with it."""
SnapshotDisposal: TypeAlias = Literal[SnapshotsToDelete, "keep"]
"""`SnapshotsToDelete` plus "keep", which deletes none and exempts them from the server's limits."""
