"""What the server says about a drive and its history. Sizes are in bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from pinfold.sdk.records import moment
from pinfold.sdk.values import Json


@dataclass(frozen=True, kw_only=True)
class DriveInfo:
    id: str
    name: str
    version: int
    """The latest, or 0 until the first writer has ended."""
    size: int
    """Of the latest version."""
    max_size: int
    keep_versions: int
    idle_expiration: timedelta | None
    """How long it may go unused before it is deleted. None is for ever."""
    holder: str | None
    """The name of the sandbox that has it read-write."""
    readers: int
    created_at: datetime
    last_used_at: datetime
    raw: Json = field(repr=False, compare=False)


def drive_info(raw: Json) -> DriveInfo:
    return DriveInfo(
        id=raw["id"],
        name=raw["name"],
        version=raw["version"],
        size=raw["sizeBytes"],
        max_size=raw["maxSizeBytes"],
        keep_versions=raw["keepVersions"],
        idle_expiration=timedelta(milliseconds=raw["idleExpiration"]) or None,
        holder=raw.get("currentSandboxName"),
        readers=raw["readers"],
        created_at=moment(raw["createdAt"]),
        last_used_at=moment(raw["lastUsedAt"]),
        raw=raw,
    )


@dataclass(frozen=True, kw_only=True)
class DriveVersion:
    version: int
    size: int
    origin: str
    """`session`, `restore`, `fork` or `import`."""
    source: str | None
    """The sandbox that wrote it, the version that was restored or the drive that was forked."""
    created_at: datetime
    raw: Json = field(repr=False, compare=False)


def drive_version(raw: Json) -> DriveVersion:
    return DriveVersion(
        version=raw["version"],
        size=raw["sizeBytes"],
        origin=raw["origin"],
        source=raw.get("source"),
        created_at=moment(raw["createdAt"]),
        raw=raw,
    )


@dataclass(frozen=True, kw_only=True)
class DriveChange:
    path: str
    r"""Relative, and chosen by a sandbox. A byte that is not UTF-8 is `\xNN`; a backslash, `\\`."""
    kind: str
    """`added`, `changed` or `removed`."""


@dataclass(frozen=True, kw_only=True)
class DriveDiff:
    base: int
    version: int
    changes: Sequence[DriveChange]
    """By path."""
    truncated: bool
    """Whether there were more changes than the limit."""
    raw: Json = field(repr=False, compare=False)


def drive_diff(raw: Json) -> DriveDiff:
    return DriveDiff(
        base=raw["base"],
        version=raw["version"],
        changes=tuple(DriveChange(path=each["path"], kind=each["kind"]) for each in raw["changes"]),
        truncated=raw["truncated"],
        raw=raw,
    )
