"""Defines the records that the catalog holds. Times are epoch milliseconds."""

import secrets
from dataclasses import dataclass, field
from typing import Generic, Literal, Self, TypeVar

from pinfold.model.egress.policy import Connection, Policy
from pinfold.model.machine.engines import Accelerator, EngineName
from pinfold.model.machine.execution import Resources, TerminalSize
from pinfold.model.protocol.choices import SnapshotDisposal, SnapshotsToDelete
from pinfold.model.sequence import next_in_sequence
from pinfold.model.services import Service

SessionStatus = Literal["pending", "running", "stopping", "snapshotting", "stopped", "failed"]
"""A session's or sandbox's status. A pending sandbox is being created, and not in the catalog."""
SnapshotMethod = Literal["automatic", "manual", "imported", "fork"]
"""How a snapshot was made. A stop makes an "automatic" one; a "fork" one lasts while needed."""
TEAM = "pinfold"
DEFAULT_REGION = "iad1"
"""Vercel's default region. Regions select nothing here, but Vercel's clients require one."""
NEVER = 0
"""The expiration of something that never expires."""

T = TypeVar("T")


def new_id(prefix: str) -> str:
    """Make an unguessable id that sorts after every earlier one, whatever the clock does.

    A session may get its id in the warm pool, so sessions are ordered by their `sequence`.
    """
    return f"{prefix}_{next_in_sequence():013x}{secrets.token_hex(8)}"


def sequence_of(identifier: str) -> int:
    """Return the place in the sequence that `new_id` gave to an id."""
    return int(identifier[-29:-16], 16)


@dataclass(frozen=True, slots=True)
class Reason:
    """A reason says why a session or a command ended."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class MountRequest:
    """Asks for a drive to be mounted in each session of a sandbox."""

    drive: str
    writable: bool
    version: int | None = None
    """The version to start from, if not the latest."""
    keep_paths: tuple[str, ...] | None = None
    """The only paths whose changes are committed. Empty discards all; None keeps all."""

    @property
    def commits(self) -> bool:
        return self.writable and self.keep_paths != ()


@dataclass(frozen=True, slots=True)
class KeepLast:
    """Limits a sandbox to its latest snapshots."""

    count: int
    expiration_ms: int | None = None
    delete_evicted: bool = True


@dataclass(frozen=True, slots=True)
class SandboxConfig:
    """This holds a sandbox's options. It is stored as JSON, so a new field needs only a default."""

    resources: Resources
    timeout_ms: int
    region: str
    network: Policy
    """The policy, with its secrets encrypted."""
    engine: EngineName = "container"
    private_previews: bool = False
    persistent: bool = True
    env: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    ports: tuple[int, ...] = ()
    failover_regions: tuple[str, ...] = ()
    mounts: dict[str, MountRequest] = field(default_factory=dict)
    snapshot_expiration_ms: int | None = None
    keep_last: KeepLast | None = None
    keep_all: bool = False
    """Whether its owner lifted every limit on the number of its snapshots, the default one too."""
    timeout_is_default: bool = False
    """Whether `timeout_ms` is the default, in which case a command may keep a session past it."""
    idle_ms: int | None = None
    """How long a session lasts after its last use. If it is set, `timeout_ms` is the same."""
    services: tuple[Service, ...] = ()
    """The services, in the order in which they start."""
    pausable: bool = False

    def service_named(self, name: str) -> Service | None:
        return next((each for each in self.services if each.name == name), None)

    def service_on(self, port: int) -> Service | None:
        return next((each for each in self.services if each.port == port), None)


@dataclass(frozen=True, slots=True)
class BaseImage:
    """A base image is the image below a sandbox's files, by its name and its digest."""

    name: str
    digest: str


@dataclass(frozen=True, slots=True)
class Authority:
    """This is a sandbox's own certificate authority, with which the gateway terminates its TLS."""

    certificate: str
    sealed_key: str


@dataclass(frozen=True, slots=True)
class Sandbox:
    """A sandbox is a named environment that outlives its sessions. `session_id` is the latest's."""

    id: str
    project: str
    name: str
    config: SandboxConfig
    authority: Authority
    image_name: str
    image_digest: str
    cwd: str
    status: SessionStatus
    session_id: str
    created_at: int
    updated_at: int
    status_updated_at: int
    snapshot_id: str | None = None
    total_cpu_ms: int = 0
    total_duration_ms: int = 0
    total_sent_bytes: int = 0
    total_received_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Ending:
    """An ending says what to do as a session ends. It is stored, so a new server can finish it."""

    reason: Reason
    snapshot: Literal["automatic", "manual"] | None = None
    expiration_ms: int | None = None
    failed: bool = False
    delete_sandbox: bool = False
    delete_snapshots: bool = False
    delete_automatic_snapshots: bool = False
    label: str | None = None
    pauses: bool = False
    """Whether its snapshot has its processes too, which the next session is to carry on."""

    @classmethod
    def of_deletion(cls, reason: Reason, snapshots: SnapshotDisposal) -> Self:
        """Return the ending that deletes a sandbox. The caller must carry out "keep" beforehand."""
        return cls(
            reason,
            delete_sandbox=True,
            delete_snapshots=snapshots == "all",
            delete_automatic_snapshots=snapshots == "automatic",
        )

    @property
    def snapshots_to_delete(self) -> SnapshotsToDelete:
        if self.delete_snapshots:
            return "all"
        return "automatic" if self.delete_automatic_snapshots else "none"


@dataclass(frozen=True, slots=True)
class Session:
    """A session is one run of a sandbox, from its boot to its stop."""

    id: str
    project: str
    sandbox_id: str
    sandbox_name: str
    status: SessionStatus
    resources: Resources
    timeout_ms: int
    region: str
    image_name: str
    image_digest: str
    cwd: str
    env: dict[str, str]
    """The sandbox's variables as they were at boot. They are emptied when the session ends."""
    network: Policy
    """The policy, with its secrets left out."""
    volume: str | None
    """The volume that holds its files, or None once it has ended."""
    requested_at: int
    created_at: int
    updated_at: int
    engine: EngineName = "container"
    accelerator: Accelerator | None = None
    source_snapshot_id: str | None = None
    latest_snapshot_id: str | None = None
    """The last snapshot that it made."""
    rolled_back: bool = False
    """Whether the sandbox has been told to start its next session from some other snapshot."""
    ending: Ending | None = None
    requested_stop_at: int | None = None
    stopped_at: int | None = None
    cpu_ms: int | None = None
    sent_bytes: int | None = None
    received_bytes: int | None = None
    sequence: int = 0
    """Its place in the order of all sessions, which no change of the clock can upset."""
    timeout_is_default: bool = False
    """The sandbox's `timeout_is_default` as it was at boot."""
    pausable: bool = False
    """Whether it was booted so that its processes can be saved."""
    restore: Reason | None = None
    """If it was to carry on saved processes, whether they were `restored` or `processes_lost`."""

    @property
    def is_paused(self) -> bool:
        return bool(self.ending and self.ending.pauses)

    @property
    def deadline(self) -> int:
        return self.created_at + self.timeout_ms

    @property
    def parent_snapshot_id(self) -> str | None:
        """The snapshot that its files descend from."""
        return self.latest_snapshot_id or self.source_snapshot_id


@dataclass(frozen=True, slots=True)
class NetworkLog:
    """A network log lists the connections that a session attempted."""

    id: str
    sandbox_id: str
    session_id: str
    connections: tuple[Connection, ...]


@dataclass(frozen=True, slots=True)
class Command:
    """This records a command that was started in a session. Its output is outside the catalog."""

    id: str
    sandbox_id: str
    session_id: str
    argv: list[str]
    cwd: str
    started_at: int
    exit_code: int | None = None
    duration_ms: int | None = None
    reason: Reason | None = None
    output_bytes: int = 0
    spooled_bytes: int = 0
    """The bytes that the kept part of its output takes on disk."""
    user: str | None = None
    """The user that it runs as, or None for the administrator."""
    terminal: TerminalSize | None = None
    """The size that its terminal began with."""
    key: str | None = None
    """The caller's idempotency key. Each key starts at most one command per sandbox and user."""
    keeps_alive: bool = False
    """Whether this command, while it runs, keeps its session alive past a default timeout."""
    service: str | None = None
    """The name of the service that this is a run of. Such a command is no use of its session."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A snapshot is the saved files of a sandbox, as changes to an image."""

    id: str
    project: str
    sandbox_id: str | None
    sandbox_name: str | None
    session_id: str
    parent_id: str | None
    root_id: str
    """The id of its oldest ancestor, or else its own. It outlasts the ancestors' records."""
    method: SnapshotMethod
    region: str
    image_name: str
    image_digest: str
    volume: str | None
    """The volume that holds its files, or None once it is deleted."""
    size_bytes: int
    expiration_ms: int
    created_at: int
    updated_at: int
    last_used_at: int
    engine: EngineName = "container"
    """The engine that made it. Each engine keeps a sandbox's files in a form of its own."""
    disposable: bool = False
    """Whether nobody asked for this snapshot, nor said how long to keep it.

    Once no sandbox would resume from such a snapshot, the server's own limits apply to it.
    """
    network: Policy | None = None
    """The policy of the sandbox that it came from, without secrets. None if that is not known."""
    label: str | None = None
    """A name by which the caller can find it, even if the answer with its id never arrived."""
    memory_bytes: int | None = None
    """The part of `size_bytes` that its `Memory` takes, if it has one."""

    @property
    def expires_at(self) -> int | None:
        return None if self.expiration_ms == NEVER else self.last_used_at + self.expiration_ms

    def expires_before(self, expiration_ms: int) -> bool:
        return self.expiration_ms != NEVER and not NEVER < expiration_ms <= self.expiration_ms


@dataclass(frozen=True, slots=True)
class SavedMount:
    """A saved mount is a drive as a memory's processes had it."""

    path: str
    drive_id: str
    writable: bool
    keep_paths: tuple[str, ...] | None
    volume: str | None
    """What they saw, or None if all of that was committed as the drive's version `head`."""
    head: int = 0
    size_bytes: int = 0
    """The size of a read-only mount's files."""


@dataclass(frozen=True, slots=True)
class Memory:
    """A memory is the saved processes of the snapshot whose id it has."""

    id: str
    config: SandboxConfig
    """The settings that they ran with, less the variables and the secrets."""
    authority: Authority
    """The CA that they trust. A running program does not read its trust store again."""
    mounts: tuple[SavedMount, ...]
    size_bytes: int
    volume: str | None = None
    """The volume that holds it encrypted, or None for one that is only lent to a fork."""
    sealed_key: str = ""

    @property
    def volumes(self) -> list[str]:
        return [*filter(None, (self.volume, *(each.volume for each in self.mounts)))]


@dataclass(frozen=True, slots=True)
class MemoryVolume:
    """This record keeps one of a memory's `volumes` from being deleted."""

    id: str
    memory_id: str
    volume: str


@dataclass(frozen=True, slots=True)
class Drive:
    """A drive is versioned storage that sandboxes mount, with one writer at a time."""

    id: str
    project: str
    name: str
    region: str
    max_size_bytes: int
    keep_versions: int
    idle_expiration_ms: int
    created_at: int
    updated_at: int
    last_used_at: int
    head: int = 0
    """The latest version's number; 0 until something is committed."""
    parent_id: str | None = None
    root_id: str | None = None


@dataclass(frozen=True, slots=True)
class DriveVersion:
    """A version is one committed state of a drive."""

    id: str
    drive_id: str
    number: int
    volume: str
    size_bytes: int
    origin: Literal["session", "restore", "fork", "import", "upload"]
    source: str | None
    """The sandbox that wrote it, the version that it restores, or the drive it was forked from."""
    created_at: int


@dataclass(frozen=True, slots=True)
class Mount:
    """A mount is a drive as it is attached to one session."""

    id: str
    session_id: str
    sandbox_name: str
    drive_id: str
    path: str
    volume: str
    lease: str | None
    """The write lease: the drive's id if this mount is writable. The catalog keeps it unique."""
    keep_paths: tuple[str, ...] | None = None

    @property
    def commits(self) -> bool:
        """Whether the session's changes to the drive are saved when it ends."""
        return bool(self.lease) and self.keep_paths != ()


@dataclass(frozen=True, slots=True)
class ImageName:
    """This record gives an image the name by which a project knows it."""

    id: str
    project: str
    """The project, or "" for a built-in or a shared image."""
    name: str
    digest: str
    created_at: int


@dataclass(frozen=True, slots=True)
class DefaultImage:
    """This record names the image that a project's sandboxes get if they ask for none."""

    id: str
    project: str
    name: str


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """A cache entry is what a build keeps for later ones: a step's files, or a context."""

    id: str
    project: str
    key: str
    """A digest of all that went into it."""
    last_used_at: int
    volume: str
    size_bytes: int = 0
    """The room that it takes, less what it shares with its parent."""
    parent_id: str | None = None
    """The entry of the step before it."""
    network: Policy | None = None
    """The policy, without secrets, of a step that could use the network."""


@dataclass(frozen=True, slots=True)
class PageRequest:
    """Asks for one page of a listing."""

    limit: int
    cursor: str | None = None
    descending: bool = True
    sort_by: str = "created_at"


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    """A page is part of a listing. `next` is the cursor of the following page, if there is one."""

    items: list[T]
    next: str | None
