"""The bodies of requests about sandboxes, and what control is to make of them."""

import itertools
import os
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, Field, model_validator

from pinfold.control.sandboxes.configuration import ConfigChanges
from pinfold.model.engines import EngineName
from pinfold.model.network import Source
from pinfold.model.records import KeepLast, MountRequest
from pinfold.server import fields
from pinfold.server.fields import Body
from pinfold.server.policy import PolicyBody

MAX_MOUNTS = 8
_MAX_MOUNT_PATH = 256
_SYSTEM_DIRECTORIES = ("/dev", "/proc", "/sys")


class ResourcesBody(Body):
    vcpus: fields.Count | None = None
    memory_mib: Annotated[int, Field(ge=32, le=2**31, strict=True)] | None = Field(
        None, alias="memory"
    )
    processes: Annotated[int, Field(ge=16, le=2**31, strict=True)] | None = None
    disk_bytes: fields.Bytes | None = None


class KeepLastBody(Body):
    count: Annotated[int, Field(ge=1, le=100, strict=True)]
    expiration: fields.Expiration | None = None
    delete_evicted: bool = True


def _within_drive(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not parts or path.startswith("/") or ".." in parts:
        raise ValueError("use a path below the drive's top, relative and without ..")
    if len(path) > 1024 or any(len(os.fsencode(part)) > 255 for part in parts):
        raise ValueError("use at most 1,024 characters, and 255 bytes for each name")
    return "/".join(parts)


class MountBody(Body):
    drive: fields.Identifier
    mode: Literal["read-write", "snapshot", "read-only"] = "read-write"
    version: fields.Count | None = None
    discard: bool = False
    keep_paths: (
        Annotated[
            list[Annotated[fields.Text, AfterValidator(_within_drive)]],
            Field(min_length=1, max_length=64),
        ]
        | None
    ) = None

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


class ConfigBody(Body):
    project_id: str | None = None
    engine: EngineName | None = None
    timeout: fields.Timeout | None = None
    resources: ResourcesBody | None = None
    persistent: bool | None = None
    env: fields.Environment | None = None
    tags: fields.Tags | None = None
    ports: Annotated[list[fields.Port], Field(max_length=15)] | None = None
    region: fields.Region | None = None
    failover_regions: Annotated[list[fields.Region], Field(max_length=32)] | None = None
    network_policy: PolicyBody | None = None
    private_previews: bool | None = None
    mounts: Mounts | None = None
    snapshot_expiration: fields.Expiration | None = None
    keep_last_snapshots: KeepLastBody | None = None

    def changes(self) -> ConfigChanges:
        given: dict[str, Any] = {
            "engine": self.engine,
            "timeout_ms": self.timeout,
            "persistent": self.persistent,
            "private_previews": self.private_previews,
            "env": self.env,
            "tags": self.tags,
            "region": self.region,
            "snapshot_expiration_ms": self.snapshot_expiration,
        }
        changed = {name: value for name, value in given.items() if value is not None}
        if self.ports is not None:
            changed["ports"] = tuple(dict.fromkeys(self.ports))
        if self.failover_regions is not None:
            changed["failover_regions"] = tuple(self.failover_regions)
        if self.mounts is not None:
            changed["mounts"] = {path: mount.request() for path, mount in self.mounts.items()}
        if "keep_last_snapshots" in self.model_fields_set:
            keep = self.keep_last_snapshots
            changed["keep_last"] = keep and KeepLast(
                keep.count, keep.expiration, keep.delete_evicted
            )
            changed["keep_all"] = keep is None
        resources = self.resources.model_dump(exclude_none=True) if self.resources else {}
        return ConfigChanges(
            changed, resources, self.network_policy.change() if self.network_policy else None
        )


class SourceBody(Body):
    type: Literal["snapshot", "git", "tarball"]
    snapshot_id: fields.Identifier | None = None
    inherit_network_policy: bool = False
    url: Annotated[str, Field(max_length=8192)] | None = None
    depth: fields.Count | None = None
    revision: Annotated[str, Field(max_length=255)] | None = None
    username: Annotated[str, Field(max_length=255)] | None = None
    password: Annotated[str, Field(max_length=4096)] | None = None

    @model_validator(mode="after")
    def _complete(self) -> "SourceBody":
        if self.type == "snapshot" and self.snapshot_id is None:
            raise ValueError("snapshotId is required")
        if self.revision and not re.fullmatch(r"[^-\s:*+][^\s:*]*", self.revision):
            raise ValueError("revision must be a branch, a tag or a commit")
        if not "".join(filter(None, (self.revision, self.username, self.password))).isprintable():
            raise ValueError("revision, username and password must be printable")
        self.fetched(in_subdirectory=True)
        return self

    def fetched(self, *, in_subdirectory: bool) -> Source | None:
        """A login in the URL is taken out of it, so that it stays outside the sandbox too."""
        if self.type == "snapshot":
            return None
        url = urlsplit(self.url or "")
        plain = re.fullmatch(r"[!#-\[\]-~]+", self.url or "")
        if not plain or url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("url must be an http or https URL, with any space or quote encoded")
        user = self.username or unquote(url.username or "")
        password = self.password or unquote(url.password or "")
        login = (user or "x-access-token", password) if user or password else None
        if login and url.scheme != "https":
            raise ValueError("a login needs an https url")
        bare = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
        return Source(self.type, bare, self.depth, self.revision, login, in_subdirectory)


class CreateBody(ConfigBody):
    name: fields.Name | None = None
    image: fields.ImageName | None = None
    runtime: Literal["node24", "node22", "python3.13"] | None = None
    source: SourceBody | None = None

    @model_validator(mode="after")
    def _one_base(self) -> "CreateBody":
        if self.image and self.runtime:
            raise ValueError("set image or runtime, not both")
        return self


class ForkBody(ConfigBody):
    name: fields.Name | None = None
    image: fields.ImageName | None = None
    live: bool = False


class UpdateBody(ConfigBody):
    current_snapshot_id: fields.Identifier | None = None
