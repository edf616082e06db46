"""Describes volumes, the disk below them and the differences between them, as plain data."""

from dataclasses import dataclass
from typing import Literal

Driver = Literal["btrfs", "directory"]
DriverSetting = Literal["auto", "btrfs", "directory"]


@dataclass(frozen=True, slots=True)
class Room:
    """Room is the disk space that is left for volumes to grow into."""

    free_bytes: int
    level: Literal["ok", "low", "critical"]
    """How scarce space is. At `low`, new work is refused. At `critical`, writers stop too."""


@dataclass(frozen=True, slots=True)
class StorageReport:
    """Says how a home stores its volumes, and how much room they have."""

    driver: Driver
    location: str
    """The pool file, or the directory, that holds the volumes."""
    used_bytes: int
    """What the pool uses or, without a pool, the sum of the volumes' known sizes, shared or not."""
    free_bytes: int
    kernel_limits: bool
    """Whether a write past a limit is refused, rather than noticed afterwards."""
    cost: str
    """One sentence on what this driver costs."""


@dataclass(frozen=True, slots=True)
class DriverChoice:
    """This names the storage driver that a home uses, or would get."""

    driver: Driver
    recorded: bool
    """Whether the home has already recorded this driver, and so keeps it."""
    problem: str | None = None
    """Why the driver is not btrfs or, if it is, why it cannot start."""
    fix: str | None = None


@dataclass(frozen=True, slots=True)
class Change:
    """A change is one path that differs between two trees."""

    path: str
    r"""The relative path. A byte that is not UTF-8 is spelled `\xNN`; a backslash is doubled."""
    kind: Literal["added", "changed", "removed"]


@dataclass(frozen=True, slots=True)
class TreeDiff:
    """A diff lists the changes between two trees. It is `truncated` if there are more."""

    changes: tuple[Change, ...]
    """The changes, sorted by path."""
    truncated: bool
