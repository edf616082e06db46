"""Records in their wire form, which `shapes` describes."""

import dataclasses
import json
import stat
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import create_model
from pydantic.alias_generators import to_camel
from starlette.responses import Response

from pinfold.control.storage.drives import DriveStatus
from pinfold.control.storage.images import NamedImage
from pinfold.control.storage.snapshots import TreeNode
from pinfold.model import records
from pinfold.model.execution import FileEntry, Resources
from pinfold.model.images import RUNTIMES
from pinfold.model.network import Connection
from pinfold.server.fields import Body
from pinfold.server.policy import present_policy

Json = dict[str, Any]
T = TypeVar("T")

_INTERACTIVE_PORT = 1023
"""Vercel's CLI fails without one, and hides its route. It is below the ports that CLI exposes."""
_VERCEL_STOP_REASONS = {
    "stopped": "requested",
    "deleted": "requested",
    "server_stopped": "requested",
    "snapshot": "snapshot",
    "timeout": "timeout",
}
"""By the code of Pinfold's own reason. Every other is an "error"."""
_ENTRY_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


def encode(document: object) -> bytes:
    """ASCII only: Vercel's CLI corrupts a character that is split across chunks."""
    return json.dumps(document, separators=(",", ":")).encode()


def answer(status: int = 200, /, **members: object) -> Response:
    return Response(encode(without_absent(**members)), status, media_type="application/json")


def described(name: str, **members: Any) -> Any:
    """The OpenAPI model of an `answer`. A member that may be absent is `(type, None)`."""
    return create_model(name, __base__=Body, **members)


def without_absent(**members: object) -> Json:
    """Vercel's JS client rejects a null."""
    return {name: value for name, value in members.items() if value is not None}


def page(name: str, found: records.Page[T], present: Callable[[T], Json]) -> Json:
    pagination = {"count": len(found.items), "next": found.next}
    return {name: [present(item) for item in found.items], "pagination": pagination}


def sandbox(
    record: records.Sandbox,
    running: records.Session | None,
    resumes_from: records.Snapshot | None,
    routes: list[Json],
) -> Json:
    config, keep = record.config, record.config.keep_last
    return without_absent(
        name=record.name,
        **_machine(record, config.resources),
        engine=config.engine,
        timeout=config.timeout_ms,
        region=config.region,
        expiresAt=running and running.deadline,
        persistent=config.persistent,
        currentSessionId=record.session_id,
        currentSnapshotId=record.snapshot_id,
        pinfoldFilesExpireAt=resumes_from.expires_at
        if resumes_from and resumes_from.volume
        else None,
        statusUpdatedAt=record.status_updated_at,
        failoverRegions=config.failover_regions,
        tags=config.tags,
        mounts={path: _mount(request) for path, request in config.mounts.items()},
        snapshotExpiration=config.snapshot_expiration_ms,
        keepLastSnapshots=keep
        and without_absent(
            count=keep.count, expiration=keep.expiration_ms, deleteEvicted=keep.delete_evicted
        ),
        totalActiveCpuDurationMs=record.total_cpu_ms,
        totalDurationMs=record.total_duration_ms,
        totalEgressBytes=record.total_sent_bytes,
        totalIngressBytes=record.total_received_bytes,
        networkPolicy=present_policy(config.network),
        privatePreviews=config.private_previews,
        routes=routes,
    )


def session(record: records.Session) -> Json:
    return without_absent(
        id=record.id,
        **_machine(record, record.resources),
        engine=record.engine,
        accelerator=record.accelerator,
        timeout=record.timeout_ms,
        region=record.region,
        expiresAt=record.deadline if record.status == "running" else None,
        interactivePort=_INTERACTIVE_PORT,
        projectId=record.project,
        sourceSandboxName=record.sandbox_name,
        sourceSnapshotId=record.source_snapshot_id,
        requestedAt=record.requested_at,
        startedAt=record.created_at,
        requestedStopAt=record.requested_stop_at,
        stoppedAt=record.stopped_at,
        snapshottedAt=record.stopped_at if record.ending and record.ending.snapshot else None,
        duration=record.stopped_at and max(0, record.stopped_at - record.created_at),
        activeCpuDurationMs=record.cpu_ms,
        networkPolicy=present_policy(record.network),
        networkTransfer=None
        if record.sent_bytes is None
        else {"ingress": record.received_bytes, "egress": record.sent_bytes},
        stopReason=record.ending and _vercel_stop_reason(record.ending),
        pinfoldStopReason=record.ending and _reason(record.ending.reason),
    )


def command(record: records.Command) -> Json:
    return without_absent(
        id=record.id,
        name=record.argv[0],
        args=record.argv[1:],
        cwd=record.cwd,
        sessionId=record.session_id,
        startedAt=record.started_at,
        durationMs=record.duration_ms,
        exitReason=record.reason and _reason(record.reason),
        user=record.user,
    ) | {"exitCode": record.exit_code}


def connection(record: Connection) -> Json:
    return without_absent(**{to_camel(k): v for k, v in dataclasses.asdict(record).items()})


def entry(found: FileEntry) -> Json:
    return without_absent(
        name=found.name,
        type=_ENTRY_TYPES.get(stat.S_IFMT(found.mode), "other"),
        size=found.size,
        mode=stat.S_IMODE(found.mode),
        uid=found.uid,
        gid=found.gid,
        modifiedAt=found.mtime_ns // 1_000_000,
        target=found.target or None,
    )


def image(named: NamedImage) -> Json:
    return without_absent(
        name=named.name,
        digest=named.image.digest,
        user=named.image.user,
        cwd=named.image.cwd,
        sizeBytes=named.image.size_bytes,
        createdAt=named.created_at,
        builtin=named.builtin,
    )


def snapshot(record: records.Snapshot) -> Json:
    return without_absent(
        id=record.id,
        sourceSessionId=record.session_id,
        sourceSandboxName=record.sandbox_name,
        region=record.region,
        status="created" if record.volume else "deleted",
        sizeBytes=record.size_bytes,
        image=record.image_name,
        imageDigest=record.image_digest,
        engine=record.engine,
        creationMethod="automatic" if record.method == "fork" else record.method,
        pinfoldLabel=record.label,
        parentId=record.parent_id,
        createdAt=record.created_at,
        updatedAt=record.updated_at,
        lastUsedAt=record.last_used_at,
        expiresAt=record.expires_at,
    )


def tree_node(node: TreeNode) -> Json:
    return without_absent(
        snapshot=snapshot(node.snapshot),
        siblings=[snapshot(each) for each in node.siblings],
        count=f"{len(node.siblings) + 1}{'+' if node.has_more_siblings else ''}",
    )


def drive(status: DriveStatus) -> Json:
    record, holder = status.drive, status.holder
    return without_absent(
        id=record.id,
        name=record.name,
        projectId=record.project,
        region=record.region,
        maxSizeBytes=record.max_size_bytes,
        sizeBytes=status.size_bytes,
        version=record.head,
        readers=status.readers,
        keepVersions=record.keep_versions,
        idleExpiration=record.idle_expiration_ms,
        parentDriveId=record.parent_id,
        rootDriveId=record.root_id,
        currentSessionId=holder and holder.session_id,
        currentSandboxName=holder and holder.sandbox_name,
        createdAt=record.created_at,
        updatedAt=record.updated_at,
        lastUsedAt=record.last_used_at,
    )


def drive_version(record: records.DriveVersion) -> Json:
    return without_absent(
        version=record.number,
        sizeBytes=record.size_bytes,
        origin=record.origin,
        source=record.source,
        createdAt=record.created_at,
    )


def _machine(record: records.Sandbox | records.Session, resources: Resources) -> Json:
    return {
        "status": record.status,
        "vcpus": resources.vcpus,
        "memory": resources.memory_mib,
        "processes": resources.processes,
        "diskBytes": resources.disk_bytes,
        "image": record.image_name,
        "runtime": record.image_name if record.image_name in RUNTIMES else None,
        "cwd": record.cwd,
        "createdAt": record.created_at,
        "updatedAt": record.updated_at,
    }


def _mount(request: records.MountRequest) -> Json:
    return without_absent(
        drive=request.drive,
        mode="read-write" if request.writable else "snapshot",
        version=request.version,
        discard=request.keep_paths == () or None,
        keepPaths=request.keep_paths or None,
    )


def _vercel_stop_reason(ending: records.Ending) -> str:
    return _VERCEL_STOP_REASONS.get(ending.reason.code, "error")


def _reason(reason: records.Reason) -> Json:
    return {"code": reason.code, "message": reason.message}
