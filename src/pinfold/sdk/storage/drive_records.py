"""What the server says about a drive and its history. Sizes are in bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

from pinfold.sdk.records import Record, Wire


@dataclass(frozen=True, kw_only=True)
class DriveInfo(Record):
    id: str
    name: str
    version: int
    """The latest, or 0 until the first writer has ended."""
    size: Annotated[int, Wire("sizeBytes")]
    """Of the latest version."""
    max_size: Annotated[int, Wire("maxSizeBytes")]
    keep_versions: int
    idle_expiration: Annotated[
        timedelta | None, Wire(convert=lambda ms: timedelta(milliseconds=ms) or None)
    ]
    """How long it may go unused before it is deleted. None is for ever."""
    holder: Annotated[str | None, Wire("currentSandboxName")]
    """The name of the sandbox that has it read-write."""
    readers: int
    created_at: datetime
    last_used_at: datetime


@dataclass(frozen=True, kw_only=True)
class DriveVersion(Record):
    version: int
    size: Annotated[int, Wire("sizeBytes")]
    origin: str
    """`session`, `restore`, `fork` or `import`."""
    source: str | None
    """The sandbox that wrote it, the version that was restored or the drive that was forked."""
    created_at: datetime


@dataclass(frozen=True, kw_only=True)
class DriveChange:
    path: str
    r"""Relative, and chosen by a sandbox. A byte that is not UTF-8 is `\xNN`; a backslash, `\\`."""
    kind: str
    """`added`, `changed` or `removed`."""


@dataclass(frozen=True, kw_only=True)
class DriveDiff(Record):
    base: int
    version: int
    changes: Sequence[DriveChange]
    """By path."""
    truncated: bool
    """Whether there were more changes than the limit."""
