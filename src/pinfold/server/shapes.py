"""The objects in responses, as OpenAPI describes them. `present` builds them."""

from typing import Any, Literal

from pydantic import Field

from pinfold.model.engines import Accelerator, EngineName
from pinfold.server.fields import Body as Shape

Status = Literal["pending", "running", "stopping", "snapshotting", "stopped", "failed"]


class Reason(Shape):
    code: str
    message: str


class ErrorAnswer(Shape):
    error: Reason


class Pagination(Shape):
    count: int
    next: str | None


class NetworkPolicy(Shape):
    mode: Literal["allow-all", "deny-all", "custom"]
    allowed_domains: list[str] | None = None
    allowed_cidrs: list[str] | None = Field(default=None, alias="allowedCIDRs")
    denied_cidrs: list[str] | None = Field(default=None, alias="deniedCIDRs")
    injection_rules: list[dict[str, Any]] | None = None
    forward_rules: list[dict[str, Any]] | None = None
    response_rules: list[dict[str, Any]] | None = None


class Transfer(Shape):
    ingress: int
    egress: int


class Connection(Shape):
    started_at: int
    protocol: Literal["dns", "tcp", "tls", "http", "udp"]
    host: str | None = None
    address: str | None = None
    port: int
    verdict: Literal["allowed", "denied", "blocked", "failed"]
    rule: str
    detail: str | None = None
    brokered: bool
    sent_bytes: int
    received_bytes: int
    open: bool
    count: int


class Route(Shape):
    url: str
    subdomain: str
    port: int


class Mount(Shape):
    drive: str
    mode: Literal["read-write", "snapshot"]
    version: int | None = None
    discard: bool | None = None
    keep_paths: list[str] | None = None


class KeepLast(Shape):
    count: int
    expiration: int | None = None
    delete_evicted: bool


class _Machine(Shape):
    vcpus: int
    memory: int
    processes: int
    disk_bytes: int
    engine: EngineName
    timeout: int
    region: str
    image: str
    runtime: str | None = None
    cwd: str
    status: Status
    network_policy: NetworkPolicy
    created_at: int
    updated_at: int
    expires_at: int | None = None


class Sandbox(_Machine):
    name: str
    persistent: bool
    current_session_id: str
    current_snapshot_id: str | None = None
    pinfold_files_expire_at: int | None = None
    status_updated_at: int
    failover_regions: list[str]
    tags: dict[str, str]
    mounts: dict[str, Mount]
    snapshot_expiration: int | None = None
    keep_last_snapshots: KeepLast | None = None
    total_active_cpu_duration_ms: int
    total_duration_ms: int
    total_egress_bytes: int
    total_ingress_bytes: int
    private_previews: bool
    routes: list[Route]


class Session(_Machine):
    id: str
    project_id: str
    interactive_port: int
    source_sandbox_name: str
    source_snapshot_id: str | None = None
    requested_at: int
    started_at: int
    requested_stop_at: int | None = None
    stopped_at: int | None = None
    snapshotted_at: int | None = None
    duration: int | None = None
    active_cpu_duration_ms: int | None = None
    network_transfer: Transfer | None = None
    stop_reason: Literal["requested", "snapshot", "timeout", "error"] | None = None
    pinfold_stop_reason: Reason | None = None
    accelerator: Accelerator | None = None


class Command(Shape):
    id: str
    name: str
    args: list[str]
    cwd: str
    session_id: str
    started_at: int
    exit_code: int | None
    duration_ms: int | None = None
    exit_reason: Reason | None = None
    user: str | None = None


class Entry(Shape):
    name: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    uid: int
    gid: int
    modified_at: int
    target: str | None = None


class Image(Shape):
    name: str
    digest: str
    user: str
    cwd: str
    size_bytes: int
    created_at: int
    builtin: bool


class Snapshot(Shape):
    id: str
    source_session_id: str
    source_sandbox_name: str | None = None
    region: str
    status: Literal["created", "deleted"]
    size_bytes: int
    image: str
    image_digest: str
    engine: EngineName
    creation_method: Literal["automatic", "manual", "imported"]
    pinfold_label: str | None = None
    parent_id: str | None = None
    created_at: int
    updated_at: int
    last_used_at: int
    expires_at: int | None = None


class TreeNode(Shape):
    snapshot: Snapshot
    siblings: list[Snapshot]
    count: str


class Drive(Shape):
    id: str
    name: str
    project_id: str
    region: str
    max_size_bytes: int
    size_bytes: int
    live_size_bytes: int | None = None
    version: int
    readers: int
    keep_versions: int
    idle_expiration: int
    parent_drive_id: str | None = None
    root_drive_id: str | None = None
    current_session_id: str | None = None
    current_sandbox_name: str | None = None
    created_at: int
    updated_at: int
    last_used_at: int


class DriveVersion(Shape):
    version: int
    size_bytes: int
    origin: Literal["session", "restore", "fork", "import"]
    source: str | None = None
    created_at: int


class Change(Shape):
    path: str
    kind: Literal["added", "changed", "removed"]


class Storage(Shape):
    driver: Literal["btrfs", "directory"]
    used_bytes: int
    free_bytes: int
    level: Literal["ok", "low", "critical"]
    cost: str


class ProjectUse(Shape):
    project: str
    drives_bytes: int
    snapshots_bytes: int
    sandboxes_bytes: int
    images_bytes: int


class Use(Shape):
    kind: Literal["drive", "snapshot", "sandbox", "output", "image"]
    name: str
    project: str | None = None
    size_bytes: int
    output_bytes: int | None = None
    limit_bytes: int | None = None
    sandbox: str | None = None
    versions: int | None = None


class Garbage(Shape):
    kind: Literal["snapshot", "drive", "sandbox", "volume", "image"]
    name: str
    project: str | None = None
    size_bytes: int
    reason: str
