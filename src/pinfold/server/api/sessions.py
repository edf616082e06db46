"""These routes find sessions and extend their timeouts. Stopping one is a sandbox's route."""

from typing import Literal

from starlette.responses import Response

from pinfold.control.network.previews import Preview
from pinfold.model import records
from pinfold.model.machine.engines import Accelerator, EngineName
from pinfold.model.machine.images import RUNTIMES
from pinfold.server.api.network_policy import NetworkPolicy
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads, require_sandbox
from pinfold.server.routing.answers import Answer, Pagination, Reader, Reason, Shape
from pinfold.server.routing.call import Call, CallContext, Paging
from pinfold.server.routing.routes import SANDBOXES, SESSION, Routes

routes = Routes("sessions")

_INTERACTIVE_PORT = 1023
"""A placeholder port that Vercel's CLI requires and hides. The CLI exposes no port this low."""
_StopReason = Literal["requested", "snapshot", "timeout", "error"]
_VERCEL_STOP_REASONS: dict[str, _StopReason] = {
    "stopped": "requested",
    "paused": "requested",
    "deleted": "requested",
    "server_stopped": "requested",
    "snapshot": "snapshot",
    "timeout": "timeout",
    "idle": "timeout",
}
"""Vercel's word for each code of Pinfold's own. Every other code is an "error"."""


def _config(record: records.Sandbox | records.Session) -> records.SandboxConfig | records.Session:
    return record.config if isinstance(record, records.Sandbox) else record


class Machine(Shape[records.Sandbox | records.Session]):
    """A sandbox and a session both have these fields."""

    read = Reader[records.Sandbox | records.Session]()
    vcpus: int = read(lambda m: _config(m).resources.vcpus)
    memory: int = read(lambda m: _config(m).resources.memory_mib)
    processes: int = read(lambda m: _config(m).resources.processes)
    disk_bytes: int = read(lambda m: _config(m).resources.disk_bytes)
    engine: EngineName = read(lambda m: _config(m).engine)
    pausable: bool = read(lambda m: _config(m).pausable)
    timeout: int = read(lambda m: _config(m).timeout_ms)
    region: str = read(lambda m: _config(m).region)
    image: str = read(lambda m: m.image_name)
    runtime: str | None = read(lambda m: m.image_name if m.image_name in RUNTIMES else None)
    cwd: str
    status: records.SessionStatus
    """`pending` means that the sandbox is still being created. Calls to its session get 410."""
    network_policy: NetworkPolicy = read(lambda m: NetworkPolicy.of(_config(m).network))
    created_at: int
    updated_at: int
    expires_at: int | None
    """When the running session will time out."""


class Transfer(Shape[records.Session]):
    """This counts the bytes that a session received from the network, and sent to it."""

    read = Reader[records.Session]()
    ingress: int = read(lambda s: s.received_bytes or 0)
    egress: int = read(lambda s: s.sent_bytes or 0)


class Session(Machine):
    """A session is one run of a sandbox, from its boot to its stop."""

    read = Reader[records.Session]()
    expires_at: int | None = read(lambda s: s.deadline if s.status == "running" else None)
    id: str
    project_id: str = read(lambda s: s.project)
    interactive_port: int = read(lambda _: _INTERACTIVE_PORT)
    source_sandbox_name: str = read(lambda s: s.sandbox_name)
    source_snapshot_id: str | None
    requested_at: int
    started_at: int = read(lambda s: s.created_at)
    requested_stop_at: int | None
    stopped_at: int | None
    snapshotted_at: int | None = read(
        lambda s: s.stopped_at if s.ending and s.ending.snapshot else None
    )
    duration: int | None = read(lambda s: s.stopped_at and max(0, s.stopped_at - s.created_at))
    active_cpu_duration_ms: int | None = read(lambda s: s.cpu_ms)
    network_transfer: Transfer | None = read(
        lambda s: None if s.sent_bytes is None else Transfer.of(s)
    )
    stop_reason: _StopReason | None = read(
        lambda s: _VERCEL_STOP_REASONS.get(s.ending.reason.code, "error") if s.ending else None
    )
    pinfold_stop_reason: Reason | None = read(
        lambda s: Reason.of(s.ending.reason) if s.ending else None
    )
    """Why it stopped, more exactly than `stopReason` can say."""
    pinfold_restore: Reason | None = read(lambda s: Reason.maybe(s.restore))
    """If it was to carry on saved processes, the code is `restored` or `processes_lost`."""
    accelerator: Accelerator | None


class Route(Shape[Preview]):
    """A route is the address at which one of a sandbox's `ports` can be visited."""

    url: str
    subdomain: str
    port: int


class ExtendBody(fields.Body):
    """This says how many milliseconds to add to a session's timeout."""

    duration: fields.Timeout


OneSession = Answer("OneSession", session=Session, routes=(list[Route], None))
Sessions = Answer("Sessions", sessions=list[Session], pagination=Pagination)


def preview_routes(call: CallContext, sandbox_id: str) -> list[Route]:
    url = call.connection.app.state.preview_url
    return [Route.of(each, url=url(each)) for each in call.plane.previews.of(sandbox_id)]


@routes.add("GET", SANDBOXES + "/sessions", reads(Scope.SANDBOX), Sessions)
async def list_sessions(call: Call, page: Paging, name: str | None = None) -> Response:
    """List the project's sessions, or those of the sandbox `name`."""
    if own := call.caller.sandbox:
        name = own.name
    sandbox = call.plane.sandboxes.get(call.project, name) if name else None
    require_sandbox(call.caller, sandbox.id if sandbox else None)
    found = call.plane.sessions.page(call.project, sandbox, page)
    return Sessions(sessions=Session.each(found.items), pagination=Pagination.of(found))


@routes.add("GET", SESSION, reads(Scope.USER), OneSession)
async def get_session(call: Call, session_id: str) -> Response:
    """Get a session, running or not, with the routes of its sandbox."""
    session = call.plane.sessions.get(call.project, session_id)
    return OneSession(session=Session.of(session), routes=preview_routes(call, session.sandbox_id))


@routes.add("POST", SESSION + "/extend-timeout", acts(Scope.SANDBOX, "sandbox.extend"), OneSession)
async def extend_timeout(call: Call, session_id: str, body: ExtendBody) -> Response:
    """Extend a running session. Past the longest allowed, it gets `sandbox_timeout_invalid`."""
    session = await call.plane.sandboxes.extend(call.project, session_id, body.duration)
    return OneSession(session=Session.of(session))
