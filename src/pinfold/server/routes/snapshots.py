"""Taking, finding, deleting, exporting and importing snapshots."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from starlette.responses import Response

from pinfold.server import fields, present, shapes
from pinfold.server.call import Call, Paging
from pinfold.server.present import answer, described
from pinfold.server.routes import EXTRAS, SANDBOXES, SESSION, TAR, binary_body, binary_response
from pinfold.server.streaming import Stream

router = APIRouter(tags=["snapshots"])

SNAPSHOTS = SANDBOXES + "/snapshots"
_MAX_NODES = 10
One = described("OneSnapshot", snapshot=shapes.Snapshot)
Taken = described("SnapshotTaken", snapshot=shapes.Snapshot, session=shapes.Session)
Many = described("Snapshots", snapshots=list[shapes.Snapshot], pagination=shapes.Pagination)
Tree = described(
    "SnapshotTree",
    snapshots=list[shapes.TreeNode],
    anchor=shapes.TreeNode,
    pagination=shapes.Pagination,
)


class SnapshotBody(fields.Body):
    expiration: fields.Expiration | None = None
    stop: bool = True
    label: fields.TagValue | None = None


@router.post(SESSION + "/snapshot", response_model=Taken)
async def take_snapshot(call: Call, session_id: str, body: SnapshotBody | None = None) -> Response:
    body = body or SnapshotBody()
    snapshot, session = await call.plane.sandboxes.snapshot(
        call.project, session_id, expiration_ms=body.expiration, stop=body.stop, label=body.label
    )
    return answer(snapshot=present.snapshot(snapshot), session=present.session(session))


@router.get(SNAPSHOTS, response_model=Many)
async def list_snapshots(call: Call, page: Paging, name: str | None = None) -> Response:
    found = call.plane.snapshots.page(call.project, name, page)
    return answer(**present.page("snapshots", found, present.snapshot))


@router.get(SNAPSHOTS + "/tree", response_model=Tree)
async def snapshot_tree(
    call: Call,
    snapshot_id: Annotated[str, Query(alias="snapshotId")],
    limit: Annotated[int, Query(ge=1, le=100)] = _MAX_NODES,
    order: Annotated[Literal["asc", "desc"], Query(alias="sortOrder")] = "desc",
) -> Response:
    anchor, nodes = call.plane.snapshots.tree(
        call.project, snapshot_id, limit=min(limit, _MAX_NODES), ancestors=order == "desc"
    )
    page = present.page("snapshots", nodes, present.tree_node)
    return answer(**page, anchor=present.tree_node(anchor))


@router.get(SNAPSHOTS + "/{snapshot_id}", response_model=One)
async def get_snapshot(call: Call, snapshot_id: str) -> Response:
    return answer(snapshot=present.snapshot(call.plane.snapshots.get(call.project, snapshot_id)))


@router.delete(SNAPSHOTS + "/{snapshot_id}", response_model=One)
async def delete_snapshot(
    call: Call, snapshot_id: str, when_unused: Annotated[bool, Query(alias="whenUnused")] = False
) -> Response:
    snapshots = call.plane.snapshots
    delete = snapshots.delete_when_unused if when_unused else snapshots.delete
    return answer(snapshot=present.snapshot(await delete(call.project, snapshot_id)))


@router.get(EXTRAS + "/snapshots/{snapshot_id}/export", **binary_response(TAR))
async def export_snapshot(call: Call, snapshot_id: str) -> Response:
    archive = call.plane.transfers.export_snapshot(call.project, snapshot_id)
    return await Stream.once_started(archive, TAR)


@router.post(EXTRAS + "/snapshots/import", response_model=One, **binary_body(TAR))
async def import_snapshot(call: Call) -> Response:
    limits = call.plane.settings.limits
    archive = call.upload(2 * (limits.image + limits.disk))
    snapshot = await call.plane.transfers.import_snapshot(call.project, archive)
    return answer(snapshot=present.snapshot(snapshot))
