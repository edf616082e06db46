"""Fixed choices that clients share with the server. Importing them costs the CLI nothing."""

from typing import Literal, TypeAlias

SnapshotsToDelete: TypeAlias = Literal["automatic", "all", "none"]
"""Which of a sandbox's own snapshots are deleted with it."""
SnapshotDisposal: TypeAlias = Literal[SnapshotsToDelete, "keep"]
"""The same, or "keep", which deletes none and also lifts the server's own limits from them."""
