"""Creating, finding, changing, forking and deleting sandboxes."""

import dataclasses
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic.alias_generators import to_snake
from starlette.responses import Response

from pinfold.control.sandboxes.creation import StartingPoint
from pinfold.model.errors import InvalidRequestError
from pinfold.model.records import Sandbox, SnapshotsToDelete
from pinfold.server import present, shapes
from pinfold.server.call import Call, CallContext, NamePrefix, Paging
from pinfold.server.middleware.access import require_project, require_sandbox
from pinfold.server.present import answer, described
from pinfold.server.routes import SANDBOXES
from pinfold.server.sandbox_bodies import CreateBody, ForkBody, UpdateBody

router = APIRouter(tags=["sandboxes"])

Full = described(
    "SandboxWithSession",
    sandbox=shapes.Sandbox,
    session=shapes.Session,
    routes=list[shapes.Route],
    resumed=(bool, None),
)
One = described("OneSandbox", sandbox=shapes.Sandbox, routes=(list[shapes.Route], None))
Many = described("Sandboxes", sandboxes=list[shapes.Sandbox], pagination=shapes.Pagination)
SortBy = Literal["createdAt", "name", "statusUpdatedAt", "currentSnapshotId"]


def present_sandbox(call: CallContext, sandbox: Sandbox) -> present.Json:
    live = call.plane.sessions.live.get(sandbox.session_id)
    running = live.record if live and sandbox.status == "running" else None
    stopped_with = sandbox.snapshot_id if sandbox.status in ("stopped", "failed") else None
    snapshot = call.plane.snapshots.find(call.project, stopped_with) if stopped_with else None
    return present.sandbox(sandbox, running, snapshot, call.routes(sandbox.id))


def _full(call: CallContext, sandbox: Sandbox, *, resumed: bool | None = None) -> Response:
    session = present.session(call.plane.sandboxes.session_of(sandbox))
    shown = present_sandbox(call, sandbox)
    return answer(sandbox=shown, session=session, routes=shown["routes"], resumed=resumed)


@router.post("/v3/sandboxes", response_model=Full)
@router.post(SANDBOXES, response_model=Full)
async def create_sandbox(call: Call, body: CreateBody | None = None) -> Response:
    body = body or CreateBody()
    require_project(call.caller, body.project_id)
    start = StartingPoint(body.image or body.runtime)
    if source := body.source:
        # As on Vercel, the older route clones straight into the working directory.
        fetched = source.fetched(in_subdirectory=call.request.url.path != SANDBOXES)
        snapshot_id = None if fetched else source.snapshot_id
        start = StartingPoint(start.image, snapshot_id, fetched, source.inherit_network_policy)
    with call.attending():
        sandbox = await call.plane.creation.create(call.project, body.name, body.changes(), start)
    return _full(call, sandbox)


@router.get(SANDBOXES, response_model=Many)
async def list_sandboxes(
    call: Call,
    page: Paging,
    sort_by: Annotated[SortBy, Query(alias="sortBy")] = "createdAt",
    prefix: NamePrefix = None,
    tags: Annotated[list[str] | None, Query(max_length=5)] = None,
) -> Response:
    if any(":" not in tag for tag in tags or ()):
        raise InvalidRequestError("tags: write it as KEY:VALUE.")
    page = dataclasses.replace(page, sort_by=to_snake(sort_by).removeprefix("current_"))
    wanted = [tag.partition(":")[::2] for tag in tags or ()]
    found = await call.plane.sandboxes.page(call.project, page, prefix=prefix, tags=wanted)
    return answer(**present.page("sandboxes", found, lambda each: present_sandbox(call, each)))


@router.get(SANDBOXES + "/{name}", response_model=Full)
async def get_sandbox(call: Call, name: str, resume: bool = False) -> Response:
    if not resume:
        sandbox = await call.plane.sandboxes.look_up(call.project, name)
        require_sandbox(call.caller, sandbox.id)
        return _full(call, sandbox, resumed=False)
    with call.attending():
        sandbox, resumed = await call.plane.sandboxes.resume(call.project, name)
    require_sandbox(call.caller, sandbox.id)  # The name may have changed hands during the wait.
    return _full(call, sandbox, resumed=resumed)


@router.patch(SANDBOXES + "/{name}", response_model=One)
async def update_sandbox(call: Call, name: str, body: UpdateBody) -> Response:
    require_project(call.caller, body.project_id)
    sandbox = await call.plane.sandboxes.update(
        call.project, name, body.changes(), snapshot_id=body.current_snapshot_id
    )
    shown = present_sandbox(call, sandbox)
    return answer(sandbox=shown, routes=None if body.ports is None else shown["routes"])


@router.delete(SANDBOXES + "/{name}", response_model=One)
async def delete_sandbox(
    call: Call,
    name: str,
    orphans: Annotated[bool, Query(alias="deleteOrphanSnapshots")] = False,
    automatic: Annotated[bool | None, Query(alias="deleteAutomaticSnapshots")] = None,
) -> Response:
    snapshots: SnapshotsToDelete = "all" if orphans else "automatic" if automatic else "none"
    keep = automatic is False and not orphans
    sandbox = await call.plane.sandboxes.delete(call.project, name, snapshots=snapshots, keep=keep)
    await call.plane.tokens.revoke_sandbox(sandbox.id)
    return answer(sandbox=present_sandbox(call, sandbox))


@router.post(SANDBOXES + "/{name}/fork", response_model=Full)
async def fork_sandbox(call: Call, name: str, body: ForkBody | None = None) -> Response:
    body = body or ForkBody()
    require_project(call.caller, body.project_id)
    with call.attending():
        sandbox = await call.plane.creation.fork(
            call.project, name, body.name, body.changes(), image=body.image, live=body.live
        )
    return _full(call, sandbox)
