"""Finding, extending and stopping sessions."""

from fastapi import APIRouter
from starlette.responses import Response

from pinfold.server import fields, present, shapes
from pinfold.server.call import Call, Paging
from pinfold.server.middleware.access import require_sandbox
from pinfold.server.present import answer, described
from pinfold.server.routes import SANDBOXES, SESSION
from pinfold.server.routes.sandboxes import present_sandbox

router = APIRouter(tags=["sessions"])

One = described("OneSession", session=shapes.Session, routes=(list[shapes.Route], None))
Many = described("Sessions", sessions=list[shapes.Session], pagination=shapes.Pagination)
Stopped = described(
    "Stopped", session=shapes.Session, sandbox=shapes.Sandbox, snapshot=(shapes.Snapshot, None)
)


class ExtendBody(fields.Body):
    duration: fields.Timeout


@router.get(SANDBOXES + "/sessions", response_model=Many)
async def list_sessions(call: Call, page: Paging, name: str | None = None) -> Response:
    if own := call.caller.sandbox:
        name = own.name
    sandbox = call.plane.sandboxes.get(call.project, name) if name else None
    require_sandbox(call.caller, sandbox.id if sandbox else None)
    found = call.plane.sessions.page(call.project, sandbox, page)
    return answer(**present.page("sessions", found, present.session))


@router.get(SESSION, response_model=One)
async def get_session(call: Call, session_id: str) -> Response:
    session = call.plane.sessions.get(call.project, session_id)
    return answer(session=present.session(session), routes=call.routes(session.sandbox_id))


@router.post(SESSION + "/stop", response_model=Stopped)
async def stop_session(call: Call, session_id: str) -> Response:
    sandbox, session = await call.plane.sandboxes.stop(call.project, session_id)
    snapshot = None
    if session.ending and session.ending.snapshot and session.latest_snapshot_id:
        snapshot = call.plane.snapshots.find(call.project, session.latest_snapshot_id)
    return answer(
        session=present.session(session),
        sandbox=present_sandbox(call, sandbox),
        snapshot=snapshot and present.snapshot(snapshot),
    )


@router.post(SESSION + "/extend-timeout", response_model=One)
async def extend_timeout(call: Call, session_id: str, body: ExtendBody) -> Response:
    session = await call.plane.sandboxes.extend(call.project, session_id, body.duration)
    return answer(session=present.session(session))
