"""What the server says about things, as immutable data.

Each record has `raw`, the API's own JSON, which may hold fields that this client does not know.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from pinfold.model.units import MIB
from pinfold.sdk.storage.mounts import Mount, mount_from
from pinfold.sdk.values import Json

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def moment(epoch_ms: int) -> datetime:
    """A sandbox can give a file any time at all, so times past the calendar's ends are clamped."""
    try:
        return _EPOCH + timedelta(milliseconds=epoch_ms)
    except OverflowError:
        return (datetime.max if epoch_ms > 0 else datetime.min).replace(tzinfo=UTC)


def optional_moment(epoch_ms: int | None) -> datetime | None:
    return None if epoch_ms is None else moment(epoch_ms)


@dataclass(frozen=True, kw_only=True)
class Reason:
    """Why a command or a session ended. `code` is stable; `message` is for people."""

    code: str
    message: str


def reason(raw: Json | None) -> Reason | None:
    return Reason(code=raw["code"], message=raw["message"]) if raw else None


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    name: str
    status: str
    session_id: str
    """Of the running session, or else the last one."""
    image: str | None
    runtime: str | None
    engine: str
    vcpus: int
    memory: int
    """In bytes."""
    disk: int
    """The limit on its own files, in bytes."""
    timeout: timedelta
    """How long each new session may last."""
    persistent: bool
    snapshot_id: str | None
    """Its current snapshot, which it resumes from."""
    mounts: Mapping[str, Mount]
    ports: tuple[int, ...]
    """Those that have a preview URL."""
    private_previews: bool
    tags: Mapping[str, str]
    created_at: datetime
    expires_at: datetime | None
    files_expire_at: datetime | None
    """When a stopped sandbox's snapshot expires, if it was given an expiry."""
    raw: Json = field(repr=False, compare=False)


def sandbox_info(raw: Json) -> SandboxInfo:
    return SandboxInfo(
        name=raw["name"],
        status=raw["status"],
        session_id=raw["currentSessionId"],
        image=raw.get("image"),
        runtime=raw.get("runtime"),
        engine=raw["engine"],
        vcpus=raw["vcpus"],
        memory=raw["memory"] * MIB,
        disk=raw["diskBytes"],
        timeout=timedelta(milliseconds=raw["timeout"]),
        persistent=raw["persistent"],
        snapshot_id=raw.get("currentSnapshotId"),
        mounts={path: mount_from(each) for path, each in raw.get("mounts", {}).items()},
        ports=tuple(each["port"] for each in raw.get("routes", ())),
        private_previews=raw.get("privatePreviews", False),
        tags=raw.get("tags", {}),
        created_at=moment(raw["createdAt"]),
        expires_at=optional_moment(raw.get("expiresAt")),
        files_expire_at=optional_moment(raw.get("pinfoldFilesExpireAt")),
        raw=raw,
    )


@dataclass(frozen=True, kw_only=True)
class SessionInfo:
    """One boot of a sandbox."""

    id: str
    status: str
    cwd: str
    timeout: timedelta
    """With every extension so far."""
    created_at: datetime
    expires_at: datetime | None
    stopped_at: datetime | None
    stop_reason: Reason | None
    accelerator: str | None
    """For a microVM: `kvm` or `emulation`."""
    raw: Json = field(repr=False, compare=False)


def session_info(raw: Json) -> SessionInfo:
    return SessionInfo(
        id=raw["id"],
        status=raw["status"],
        cwd=raw["cwd"],
        timeout=timedelta(milliseconds=raw["timeout"]),
        created_at=moment(raw["createdAt"]),
        expires_at=optional_moment(raw.get("expiresAt")),
        stopped_at=optional_moment(raw.get("stoppedAt")),
        stop_reason=reason(raw.get("pinfoldStopReason")),
        accelerator=raw.get("accelerator"),
        raw=raw,
    )


@dataclass(frozen=True, kw_only=True)
class CommandInfo:
    id: str
    session_id: str
    argv: tuple[str, ...]
    cwd: str
    started_at: datetime
    duration: timedelta | None
    exit_code: int | None
    """None while it runs; 128 + n after death by signal n."""
    exit_reason: Reason | None
    """Set if Pinfold or the kernel ended it."""
    user: str | None
    """Whom it ran as, unless that was the administrator."""
    raw: Json = field(repr=False, compare=False)


def command_info(raw: Json) -> CommandInfo:
    return CommandInfo(
        id=raw["id"],
        session_id=raw["sessionId"],
        argv=(raw["name"], *raw["args"]),
        cwd=raw["cwd"],
        started_at=moment(raw["startedAt"]),
        duration=timedelta(milliseconds=raw["durationMs"]) if "durationMs" in raw else None,
        exit_code=raw["exitCode"],
        exit_reason=reason(raw.get("exitReason")),
        user=raw.get("user"),
        raw=raw,
    )
