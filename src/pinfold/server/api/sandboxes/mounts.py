"""A sandbox's `mounts` say which drives it sees, where, and whether it may write to them."""

import itertools
import os
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from pinfold.model.records import MountRequest
from pinfold.server.routing import fields
from pinfold.server.routing.answers import Reader, Shape
from pinfold.server.routing.fields import Body

MAX_MOUNTS = 8
_MAX_MOUNT_PATH = 256
_SYSTEM_DIRECTORIES = ("/dev", "/proc", "/sys")


def _within_drive(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not parts or path.startswith("/") or ".." in parts:
        raise ValueError("use a path below the drive's top, relative and without ..")
    if len(path) > 1024 or any(len(os.fsencode(part)) > 255 for part in parts):
        raise ValueError("use at most 1,024 characters, and 255 bytes for each name")
    return "/".join(parts)


_DrivePath = Annotated[fields.Text, AfterValidator(_within_drive)]


class MountBody(Body):
    """This asks for the drive named `drive` to be mounted in a sandbox."""

    drive: fields.Identifier
    mode: Literal["read-write", "snapshot", "read-only"] = "read-write"
    """`snapshot` and `read-only` both give a frozen, read-only view."""
    version: fields.Count | None = None
    """Start from this version rather than the latest."""
    discard: bool = False
    """Commit nothing when the session ends."""
    keep_paths: Annotated[list[_DrivePath], Field(min_length=1, max_length=64)] | None = None
    """Commit only these paths, relative to the drive's top."""

    @model_validator(mode="after")
    def _consistent(self) -> "MountBody":
        if self.discard and self.keep_paths:
            raise ValueError("set discard or keepPaths, not both")
        if self.mode != "read-write" and (self.discard or self.keep_paths):
            raise ValueError("discard and keepPaths are for read-write mounts")
        if self.version and self.keep_paths:
            raise ValueError("keepPaths builds on the latest version, so leave version out")
        return self

    def request(self) -> MountRequest:
        keep = tuple(self.keep_paths or ()) if self.discard or self.keep_paths else None
        return MountRequest(self.drive, self.mode == "read-write", self.version, keep)


def _mount_point(text: str) -> str:
    path = PurePosixPath("/" + text.lstrip("/"))
    if not text.startswith("/") or ".." in path.parts or len(path.parts) < 2:
        raise ValueError("use an absolute path other than /, without ..")
    if len(text) > _MAX_MOUNT_PATH or not text.isprintable():
        raise ValueError(f"use at most {_MAX_MOUNT_PATH} printable characters")
    if any(path.is_relative_to(each) for each in _SYSTEM_DIRECTORIES):
        raise ValueError(f"must lie outside {', '.join(_SYSTEM_DIRECTORIES)}")
    return text


def _apart(mounts: dict[str, MountBody]) -> dict[str, MountBody]:
    for (one, first), (other, second) in itertools.permutations(mounts.items(), 2):
        if PurePosixPath("/" + one.lstrip("/")).is_relative_to("/" + other.lstrip("/")):
            raise ValueError(f"{one!r} and {other!r} overlap")
        if first.drive == second.drive and "read-write" in (first.mode, second.mode):
            raise ValueError(f"the drive {first.drive!r} is mounted twice")
    return mounts


Mounts = Annotated[
    dict[Annotated[str, AfterValidator(_mount_point)], MountBody],
    Field(max_length=MAX_MOUNTS),
    AfterValidator(_apart),
]


class Mount(Shape[MountRequest]):
    """A mount is a drive as a sandbox uses it. The fields are those of `MountBody`."""

    read = Reader[MountRequest]()
    drive: str
    mode: Literal["read-write", "snapshot"] = read(
        lambda m: "read-write" if m.writable else "snapshot"
    )
    version: int | None
    discard: bool | None = read(lambda m: m.keep_paths == () or None)
    keep_paths: tuple[str, ...] | None = read(lambda m: m.keep_paths or None)
