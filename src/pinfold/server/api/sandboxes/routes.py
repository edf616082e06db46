"""These routes create, find, change, fork, pause, stop and delete sandboxes.

Changing one takes a token for the whole project, since its options name drives, snapshots, secrets
and limits.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal, cast

from fastapi import Query
from pydantic.alias_generators import to_snake
from starlette.responses import Response

from pinfold.control.catalog.search import SandboxFilter
from pinfold.control.sandboxes.creation import StartingPoint
from pinfold.control.sandboxes.stops import Stop
from pinfold.control.services.definitions import define_all
from pinfold.model import records
from pinfold.model.errors import InvalidRequestError
from pinfold.model.protocol.choices import SnapshotDisposal
from pinfold.server.api.sandboxes.options import CreateBody, ForkBody, Sandbox, UpdateBody
from pinfold.server.api.sessions import Route, Session, preview_routes
from pinfold.server.api.storage.snapshots import Snapshot
from pinfold.server.routing.access import Scope, acts, reads, require_project, require_sandbox
from pinfold.server.routing.answers import Answer, Json, Pagination, Reason
from pinfold.server.routing.call import MAX_PAGE, Call, CallContext, NamePrefix, Paging
from pinfold.server.routing.routes import SANDBOXES, SESSION, SESSION_EXTRAS, Routes

routes = Routes("sandboxes")

SANDBOX = SANDBOXES + "/{name}"
SortBy = Literal["createdAt", "name", "statusUpdatedAt", "currentSnapshotId"]
Full = Answer(
    "SandboxWithSession", sandbox=Sandbox, session=Session, routes=list[Route], resumed=(bool, None)
)
OneSandbox = Answer("OneSandbox", sandbox=Sandbox, routes=(list[Route], None))
Sandboxes = Answer("Sandboxes", sandboxes=list[Sandbox], pagination=Pagination)
Stopped = Answer("Stopped", session=Session, sandbox=Sandbox, snapshot=(Snapshot, None))


def _present_each(call: CallContext, sandboxes: Sequence[records.Sandbox]) -> list[Json]:
    stops = call.plane.sandboxes.stops(sandboxes)
    return [_present(call, *each) for each in zip(sandboxes, stops, strict=True)]


def _present(call: CallContext, sandbox: records.Sandbox, stop: Stop | None = None) -> Json:
    """Build a sandbox's JSON. Pass a `stop` that is at hand, to save reading it."""
    stop = stop or call.plane.sandboxes.stops([sandbox])[0]
    live = call.plane.sessions.live.get(sandbox.session_id)
    shown = Sandbox.of(
        sandbox,
        expires_at=live.record.deadline if live and sandbox.status == "running" else None,
        pinfold_files_expire_at=stop.files_expire_at,
        pinfold_stop_reason=Reason.maybe(stop.reason),
        pinfold_paused=stop.is_paused,
        routes=preview_routes(call, sandbox.id),
    )
    return cast("Json", shown)


def _full(call: CallContext, sandbox: records.Sandbox, *, resumed: bool | None = None) -> Response:
    session = Session.of(call.plane.sandboxes.session_of(sandbox))
    shown = _present(call, sandbox)
    return Full(sandbox=shown, session=session, routes=shown["routes"], resumed=resumed)


@routes.add(
    "POST",
    (SANDBOXES, "/v3/sandboxes"),
    acts(Scope.PROJECT, "sandbox.create", "sandbox.created"),
    Full,
)
async def create_sandbox(call: Call, body: CreateBody | None = None) -> Response:
    """Create a sandbox and boot its first session.

    As on Vercel, `/v3` clones a git `source` into a subdirectory, and `/v2` straight into the
    working directory. If a fetch fails, the answer is 400 `source_failed` and there is no sandbox.
    """
    body = body or CreateBody()
    require_project(call.caller, body.project_id)
    start = StartingPoint(body.image or body.runtime)
    if source := body.source:
        fetched = source.fetched(in_subdirectory=call.request.url.path != SANDBOXES)
        snapshot_id = None if fetched else source.snapshot_id
        start = StartingPoint(start.image, snapshot_id, fetched, source.inherit_network_policy)
    if body.services:
        requests = [each.request() for each in body.services]
        start = dataclasses.replace(start, services=partial(define_all, requests))
    with call.attending():
        sandbox = await call.plane.creation.create(call.project, body.name, body.changes(), start)
    return _full(call, sandbox)


@routes.add("GET", SANDBOXES, reads(Scope.PROJECT), Sandboxes)
async def list_sandboxes(
    call: Call,
    page: Paging,
    sort_by: Annotated[SortBy, Query(alias="sortBy")] = "createdAt",
    prefix: NamePrefix = None,
    tags: Annotated[list[str] | None, Query(max_length=5, description="Each is KEY:VALUE.")] = None,
    snapshot_ids: Annotated[
        list[str] | None, Query(alias="pinfoldSnapshotId", max_length=MAX_PAGE)
    ] = None,
) -> Response:
    """List sandboxes. Those still being created lead the first page, on top of its `limit`.

    `pinfoldSnapshotId`, which may be repeated, keeps those whose current snapshot is one of these.
    """
    if any(":" not in tag for tag in tags or ()):
        raise InvalidRequestError("tags: write it as KEY:VALUE.")
    page = dataclasses.replace(page, sort_by=to_snake(sort_by).removeprefix("current_"))
    pairs = tuple(tag.partition(":")[::2] for tag in tags or ())
    wanted = SandboxFilter(prefix or "", pairs, tuple(snapshot_ids or ()))
    found = await call.plane.sandboxes.page(call.project, page, wanted)
    return Sandboxes(sandboxes=_present_each(call, found.items), pagination=Pagination.of(found))


@routes.add("GET", SANDBOX, reads(Scope.USER, "sandbox.resume"), Full)
async def get_sandbox(call: Call, name: str, resume: bool = False) -> Response:
    """Get a sandbox and its latest session.

    `resume=true` boots a session if none runs, and waits for a sandbox that is being created. Only
    such a call is audited, and a read-only token cannot make it.
    """
    if not resume:
        sandbox = await call.plane.sandboxes.look_up(call.project, name)
        require_sandbox(call.caller, sandbox.id)
        return _full(call, sandbox, resumed=False)
    with call.attending():
        sandbox, resumed = await call.plane.sandboxes.resume(call.project, name)
    require_sandbox(call.caller, sandbox.id)  # The name may have changed hands during the wait.
    return _full(call, sandbox, resumed=resumed)


@routes.add("PATCH", SANDBOX, acts(Scope.PROJECT, "sandbox.update"), OneSandbox)
async def update_sandbox(call: Call, name: str, body: UpdateBody) -> Response:
    """Change a sandbox's options. Resources, timeout and `env` apply from the next session."""
    require_project(call.caller, body.project_id)
    sandbox = await call.plane.sandboxes.update(
        call.project, name, body.changes(), snapshot_id=body.current_snapshot_id
    )
    shown = _present(call, sandbox)
    return OneSandbox(sandbox=shown, routes=None if body.ports is None else shown["routes"])


@routes.add("DELETE", SANDBOX, acts(Scope.PROJECT, "sandbox.delete"), OneSandbox)
async def delete_sandbox(
    call: Call,
    name: str,
    orphans: Annotated[bool, Query(alias="deleteOrphanSnapshots")] = False,
    automatic: Annotated[bool | None, Query(alias="deleteAutomaticSnapshots")] = None,
) -> Response:
    """Stop a sandbox and remove it. A create or resume of it fails with 409 `sandbox_deleted`.

    `deleteOrphanSnapshots=true` also deletes its snapshots that no other sandbox would resume from.
    `deleteAutomaticSnapshots=true` deletes only the automatic ones, and `false` keeps them forever.
    """
    snapshots: SnapshotDisposal = "all" if orphans else "none"
    if automatic is not None and not orphans:
        snapshots = "automatic" if automatic else "keep"
    sandbox = await call.plane.sandboxes.delete(call.project, name, snapshots=snapshots)
    await call.plane.tokens.revoke_sandbox(sandbox.id)
    # Its sessions have gone with it, so only a snapshot could say anything of its stop.
    stop = None if sandbox.snapshot_id else Stop(reason=None, files_expire_at=None)
    return OneSandbox(sandbox=_present(call, sandbox, stop))


@routes.add("POST", SANDBOX + "/fork", acts(Scope.PROJECT, "sandbox.fork", "sandbox.created"), Full)
async def fork_sandbox(call: Call, name: str, body: ForkBody | None = None) -> Response:
    """Make a new sandbox from this one's current snapshot. Its `mounts` are not inherited."""
    body = body or ForkBody()
    require_project(call.caller, body.project_id)
    with call.attending():
        sandbox = await call.plane.creation.fork(
            call.project,
            name,
            body.name,
            body.changes(),
            image=body.image,
            live=body.live,
            with_memory=body.with_memory,
        )
    return _full(call, sandbox)


@routes.add("POST", SESSION + "/stop", acts(Scope.SANDBOX, "sandbox.stop"), Stopped)
async def stop_session(call: Call, session_id: str) -> Response:
    """End a session. If that saves the sandbox's files, the answer has their `snapshot`.

    A paused session loses its saved processes.
    """
    return _stopped(call, *await call.plane.sandboxes.stop(call.project, session_id))


@routes.add("POST", SESSION_EXTRAS + "/pause", acts(Scope.SANDBOX, "sandbox.pause"), Stopped)
async def pause_session(call: Call, session_id: str) -> Response:
    """End the session of a pausable sandbox, and save its processes for the next one.

    If they cannot be saved, it runs on, and the answer is 409 `dump_failed`.
    """
    return _stopped(call, *await call.plane.sandboxes.pause(call.project, session_id))


def _stopped(call: CallContext, sandbox: records.Sandbox, session: records.Session) -> Response:
    saved = None
    if session.ending and session.ending.snapshot and session.latest_snapshot_id:
        saved = call.plane.snapshots.find(call.project, session.latest_snapshot_id)
    shown = _present(call, sandbox)
    return Stopped(session=Session.of(session), sandbox=shown, snapshot=Snapshot.maybe(saved))
