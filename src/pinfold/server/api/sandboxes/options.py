"""A sandbox's options are all here, both as a request sets them and as an answer shows them.

A plain option is one field of `ConfigBody`, named as in `SandboxConfig`, and one of `Sandbox`.
"""

import dataclasses
import re
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from pydantic import Field, model_validator

from pinfold.control.sandboxes.configuration import ConfigChanges
from pinfold.control.services.definitions import MAX_SERVICES
from pinfold.control.vault import WrongKeyError
from pinfold.model import records
from pinfold.model.egress.policy import Source
from pinfold.model.machine.engines import EngineName
from pinfold.server.api.network_policy import PolicyBody
from pinfold.server.api.sandboxes.mounts import Mount, Mounts
from pinfold.server.api.services import ServiceBody
from pinfold.server.api.sessions import Machine, Route
from pinfold.server.routing import fields
from pinfold.server.routing.answers import Reader, Reason, Shape
from pinfold.server.routing.fields import Body


class ResourcesBody(Body):
    """Resources are what a session may use. `memory` is in MiB, 2048 per vCPU unless given."""

    vcpus: fields.Count | None = None
    memory_mib: Annotated[int, fields.between(32, 2**31)] | None = Field(None, alias="memory")
    processes: Annotated[int, fields.between(16, 2**31)] | None = None
    disk_bytes: fields.Bytes | None = None


class KeepLastBody(Body):
    """This limits a sandbox to its latest `count` snapshots."""

    count: Annotated[int, fields.between(1, 100)]
    expiration: fields.Expiration | None = None
    delete_evicted: bool = True


class ConfigBody(Body):
    """A create, a fork and an update all take these options."""

    project_id: str | None = None
    engine: EngineName | None = None
    timeout_ms: fields.Timeout | None = Field(default=None, alias="timeout")
    idle_ms: fields.Timeout | None = Field(default=None, alias="idle")
    """Stop a session once it has gone unused for this long. This and `timeout` replace each other,
    and a change of `idle` applies to a running session too."""
    resources: ResourcesBody | None = None
    persistent: bool | None = None
    pausable: bool | None = None
    """Whether its processes can be saved. If it is persistent too, it pauses at its deadline. A
    sandbox made from a snapshot with memory carries on its processes, unless this is false."""
    env: fields.Environment | None = None
    tags: fields.Tags | None = None
    ports: Annotated[list[fields.Port], Field(max_length=15)] | None = None
    region: fields.Region | None = None
    """Regions are accepted and echoed. They select nothing."""
    failover_regions: Annotated[list[fields.Region], Field(max_length=32)] | None = None
    network_policy: PolicyBody | None = None
    private_previews: bool | None = None
    """Whether a visitor to the `ports` needs a preview token."""
    mounts: Mounts | None = None
    """The drives to mount, by absolute path."""
    snapshot_expiration_ms: fields.Expiration | None = Field(
        default=None, alias="snapshotExpiration"
    )
    keep_last_snapshots: KeepLastBody | None = None
    """The limit on how many snapshots are kept. Null keeps all of them."""

    def changes(self) -> ConfigChanges:
        """Convert the options to `ConfigChanges`. Those with no special case are copied as is."""
        apart = ("project_id", "resources", "network_policy", "keep_last_snapshots")
        given = self.model_fields_set.intersection(ConfigBody.model_fields).difference(apart)
        changed = {name: value for name in given if (value := getattr(self, name)) is not None}
        if self.ports is not None:
            changed["ports"] = tuple(dict.fromkeys(self.ports))
        if self.failover_regions is not None:
            changed["failover_regions"] = tuple(self.failover_regions)
        if self.mounts is not None:
            changed["mounts"] = {path: mount.request() for path, mount in self.mounts.items()}
        if "keep_last_snapshots" in self.model_fields_set:
            keep = self.keep_last_snapshots
            changed["keep_last"] = keep and records.KeepLast(
                keep.count, keep.expiration, keep.delete_evicted
            )
            changed["keep_all"] = keep is None
        resources = self.resources.model_dump(exclude_none=True) if self.resources else {}
        return ConfigChanges(
            changed, resources, self.network_policy.change() if self.network_policy else None
        )


class SourceBody(Body):
    """A source is any snapshot by its `snapshotId`, or a git repository or tarball by its `url`."""

    type: Literal["snapshot", "git", "tarball"]
    snapshot_id: fields.Identifier | None = None
    inherit_network_policy: bool = False
    """Start from the snapshot's network policy too, less its secrets."""
    url: Annotated[str, Field(max_length=8192)] | None = None
    depth: fields.Count | None = None
    revision: Annotated[str, Field(max_length=255)] | None = None
    submodules: bool = True
    """Fetch a repository's submodules too, and theirs."""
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
        """Return what to fetch. A login is taken out of the URL, to keep it out of the sandbox."""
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
        return Source(
            self.type, bare, self.depth, self.revision, login, in_subdirectory, self.submodules
        )


class CreateBody(ConfigBody):
    """This describes a new sandbox. Every field is optional."""

    name: fields.Name | None = None
    image: fields.ImageName | None = None
    runtime: Literal["node24", "node22", "python3.13"] | None = None
    source: SourceBody | None = None
    services: Annotated[list[ServiceBody], Field(max_length=MAX_SERVICES)] | None = None
    """The services to run. The answer does not wait until they are ready."""

    @model_validator(mode="after")
    def _one_base(self) -> "CreateBody":
        if self.image and self.runtime:
            raise ValueError("set image or runtime, not both")
        return self


class ForkBody(ConfigBody):
    """This describes a fork. An option that is given replaces the original's."""

    name: fields.Name | None = None
    image: fields.ImageName | None = None
    live: bool = False
    """Start from the running files, rather than from the current snapshot."""
    with_memory: bool = False
    """Carry on the processes of a running or paused sandbox too, with its read-only mounts."""


class UpdateBody(ConfigBody):
    """This has the options to change. Those that are absent stay as they are."""

    current_snapshot_id: fields.Identifier | None = None
    """Roll back: the next session starts from this snapshot. A running session goes on, and its
    end saves a snapshot that does not become current."""
    merge_env: bool = False
    """Add `env` to the present variables, rather than replace them."""

    def changes(self) -> ConfigChanges:
        changes = super().changes()
        if not self.merge_env:
            return changes
        return dataclasses.replace(changes, added_env=changes.fields.pop("env", {}))


class KeepLast(Shape[records.KeepLast]):
    """This says how many of its latest snapshots a sandbox keeps."""

    read = Reader[records.KeepLast]()
    count: int
    expiration: int | None = read(lambda keep: keep.expiration_ms)
    delete_evicted: bool


def _variable_names(config: records.SandboxConfig) -> list[str]:
    """Return no names if the key is lost, since the sandbox must still be listed and stopped."""
    try:
        return sorted(config.env)
    except WrongKeyError:
        return []


class Sandbox(Machine):
    """A sandbox is a name with options and files. It runs as one session after another."""

    read = Reader[records.Sandbox]()
    name: str
    persistent: bool = read(lambda s: s.config.persistent)
    idle: int | None = read(lambda s: s.config.idle_ms)
    """How long a session may go unused. Its `timeout` starts at this, and grows as it is used."""
    current_session_id: str = read(lambda s: s.session_id)
    current_snapshot_id: str | None = read(lambda s: s.snapshot_id)
    pinfold_files_expire_at: int | None
    """When the snapshot that a stopped sandbox would resume from expires, if it does."""
    pinfold_stop_reason: Reason | None
    """Why its latest session ended, unless that is running."""
    pinfold_paused: bool
    """Whether it has stopped with its processes saved, so that a resume carries them on."""
    status_updated_at: int
    failover_regions: tuple[str, ...] = read(lambda s: s.config.failover_regions)
    tags: dict[str, str] = read(lambda s: s.config.tags)
    pinfold_env_names: list[str] = read(lambda s: _variable_names(s.config))
    """The names of its variables. No answer has their values."""
    mounts: dict[str, Mount] = read(lambda s: {p: Mount.of(m) for p, m in s.config.mounts.items()})
    snapshot_expiration: int | None = read(lambda s: s.config.snapshot_expiration_ms)
    keep_last_snapshots: KeepLast | None = read(lambda s: KeepLast.maybe(s.config.keep_last))
    total_active_cpu_duration_ms: int = read(lambda s: s.total_cpu_ms)
    total_duration_ms: int
    total_egress_bytes: int = read(lambda s: s.total_sent_bytes)
    total_ingress_bytes: int = read(lambda s: s.total_received_bytes)
    private_previews: bool = read(lambda s: s.config.private_previews)
    routes: list[Route]
