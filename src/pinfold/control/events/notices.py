"""A notice is an event's content, together with who may see the event."""

from dataclasses import dataclass
from typing import Literal

from pinfold.model.records import Drive, Reason, Sandbox, Session, Snapshot
from pinfold.model.services import Service
from pinfold.model.tokens import Caller, Token
from pinfold.model.units import format_duration, now_ms

EventType = Literal[
    "sandbox.created",
    "sandbox.updated",
    "sandbox.paused",
    "sandbox.deleted",
    "session.started",
    "session.extended",
    "session.stopped",
    "service.failed",
    "snapshot.created",
    "snapshot.expiring",
    "snapshot.deleted",
    "drive.created",
    "drive.updated",
    "drive.committed",
    "drive.expiring",
    "drive.deleted",
    "token.created",
    "token.revoked",
    "limit.near",
    "limit.cleared",
    "events.dropped",
]
LimitKind = Literal["drive", "sandbox", "project", "disk"]


@dataclass(frozen=True, slots=True)
class Audience:
    """An audience is who may see something: operators, and the tokens of the project or sandbox."""

    project: str | None = None
    sandbox_id: str | None = None

    def includes(self, caller: Caller) -> bool:
        if caller.operator:
            return True
        own = caller.sandbox is None or caller.sandbox.id == self.sandbox_id
        return own and caller.project == self.project


@dataclass(frozen=True, slots=True, kw_only=True)
class NearLimit:
    """This warning says that a drive, a sandbox, a project or the disk is near a limit."""

    kind: LimitKind
    name: str
    project: str | None
    used: int
    limit: int
    message: str
    audience: Audience
    quota: str | None = None
    since: int = 0


@dataclass(frozen=True, slots=True)
class Notice:
    """A notice is an event's content, with the things that it is about."""

    type: EventType
    audience: Audience
    project: str | None
    message: str
    sandbox: str | None = None
    session_id: str | None = None
    drive: str | None = None
    version: int | None = None
    snapshot_id: str | None = None
    token_id: str | None = None
    service: str | None = None
    reason: Reason | None = None
    warning: NearLimit | None = None


def of_sandbox(kind: EventType, sandbox: Sandbox) -> Notice:
    message = f"The sandbox {sandbox.name!r} {_was(kind)}."
    audience = Audience(sandbox.project, sandbox.id)
    return Notice(kind, audience, sandbox.project, message, sandbox=sandbox.name)


def of_session(kind: EventType, session: Session, what: str) -> Notice:
    return Notice(
        kind,
        Audience(session.project, session.sandbox_id),
        session.project,
        f"The sandbox {session.sandbox_name!r} {what}",
        sandbox=session.sandbox_name,
        session_id=session.id,
        reason=session.ending.reason if session.ending else None,
    )


def of_failed_service(session: Session, service: Service, why: Reason, in_a_row: int) -> Notice:
    times = f" {in_a_row:,} times in a row" if in_a_row > 1 else ""
    return Notice(
        "service.failed",
        Audience(session.project, session.sandbox_id),
        session.project,
        f"The service {service.name!r} of {session.sandbox_name!r} failed{times}. {why.message}",
        sandbox=session.sandbox_name,
        session_id=session.id,
        service=service.name,
    )


def of_snapshot(kind: EventType, snapshot: Snapshot, what: str | None = None) -> Notice:
    origin = f" of {snapshot.sandbox_name!r}" if snapshot.sandbox_name else ""
    return Notice(
        kind,
        Audience(snapshot.project, snapshot.sandbox_id),
        snapshot.project,
        f"The snapshot {snapshot.id}{origin} {what or _was(kind)}.",
        sandbox=snapshot.sandbox_name,
        snapshot_id=snapshot.id,
    )


def of_drive(kind: EventType, drive: Drive, what: str | None = None) -> Notice:
    message = f"The drive {drive.name!r} {what or _was(kind)}."
    return Notice(kind, Audience(drive.project), drive.project, message, drive=drive.name)


def of_expiring_snapshot(snapshot: Snapshot) -> Notice:
    advice = "To put that off, resume or create a sandbox from it"
    expires = _expires(snapshot.expires_at or 0)
    return of_snapshot("snapshot.expiring", snapshot, f"{expires}. {advice}")


def of_expiring_drive(drive: Drive) -> Notice:
    advice = "To keep it, mount it or change its idle expiration"
    expires = _expires(drive.last_used_at + drive.idle_expiration_ms)
    return of_drive("drive.expiring", drive, f"{expires}. {advice}")


def of_commit(drive: Drive, writer: Session | None, source: str = "an earlier one") -> Notice:
    """Return the notice of a drive's new latest version. One with no writer came from `source`."""
    origin = repr(writer.sandbox_name) if writer else source
    return Notice(
        "drive.committed",
        Audience(drive.project, writer.sandbox_id if writer else None),
        drive.project,
        f"The drive {drive.name!r} got version {drive.head}, from {origin}.",
        sandbox=writer.sandbox_name if writer else None,
        session_id=writer.id if writer else None,
        drive=drive.name,
        version=drive.head,
    )


def of_token(kind: EventType, token: Token, what: str) -> Notice:
    """Return a notice for those who may list the token. No project sees an operator's token."""
    label = f" ({token.name})" if token.name else ""
    return Notice(
        kind,
        Audience(None if token.operator else token.project),
        token.project,
        f"The token {token.id}{label} {what}.",
        sandbox=token.sandbox_name,
        token_id=token.id,
    )


def of_limit(kind: EventType, warning: NearLimit, message: str) -> Notice:
    return Notice(
        kind,
        warning.audience,
        warning.project,
        message,
        sandbox=warning.name if warning.kind == "sandbox" else None,
        drive=warning.name if warning.kind == "drive" else None,
        warning=warning,
    )


def _expires(moment: int) -> str:
    left_ms = moment - now_ms()
    return f"expires in {format_duration(left_ms)}" if left_ms > 0 else "is due to be deleted"


def _was(kind: EventType) -> str:
    return f"was {kind.partition('.')[2]}"
