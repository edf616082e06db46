"""The changes to a sandbox that take several calls, in an order that loses no files."""

from typing import Literal, TypeAlias

SnapshotsToDelete: TypeAlias = Literal["automatic", "all", "none"]
