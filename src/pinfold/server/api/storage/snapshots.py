"""These routes take, find, delete, export and import snapshots."""

from typing import Annotated, Literal

from fastapi import Query
from starlette.responses import Response

from pinfold.control.catalog.search import SnapshotFilter
from pinfold.control.storage import snapshots
from pinfold.model import records
from pinfold.model.machine.engines import EngineName
from pinfold.server.api.sessions import Session
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.answers import Answer, Pagination, Reader, Shape
from pinfold.server.routing.call import Call, Paging
from pinfold.server.routing.routes import EXTRAS, SANDBOXES, SESSION, TAR, Routes
from pinfold.server.routing.streaming import Stream

routes = Routes("snapshots")

SNAPSHOTS = SANDBOXES + "/snapshots"
SNAPSHOT = SNAPSHOTS + "/{snapshot_id}"
_MAX_NODES = 10
_Status = Literal["created", "deleted"]


class Snapshot(Shape[records.Snapshot]):
    """A snapshot holds a sandbox's files as they were at one moment."""

    read = Reader[records.Snapshot]()
    id: str
    source_session_id: str = read(lambda s: s.session_id)
    source_sandbox_name: str | None = read(lambda s: s.sandbox_name)
    region: str
    status: _Status = read(lambda s: "created" if s.volume else "deleted")
    size_bytes: int
    image: str = read(lambda s: s.image_name)
    image_digest: str
    engine: EngineName
    creation_method: Literal["automatic", "manual", "imported"] = read(
        lambda s: "automatic" if s.method == "fork" else s.method
    )
    pinfold_label: str | None = read(lambda s: s.label)
    pinfold_memory_bytes: int | None = read(lambda s: s.memory_bytes)
    """The part of its size that saved processes take, if it has any."""
    parent_id: str | None
    created_at: int
    updated_at: int
    last_used_at: int
    expires_at: int | None


class TreeNode(Shape[snapshots.TreeNode]):
    """A node is a snapshot with its siblings. `count` counts them all; `+` means there are more."""

    read = Reader[snapshots.TreeNode]()
    snapshot: Snapshot = read(lambda n: Snapshot.of(n.snapshot))
    siblings: list[Snapshot] = read(lambda n: Snapshot.each(n.siblings))
    count: str = read(lambda n: f"{len(n.siblings) + 1}{'+' if n.has_more_siblings else ''}")


OneSnapshot = Answer("OneSnapshot", snapshot=Snapshot)
Taken = Answer("SnapshotTaken", snapshot=Snapshot, session=Session)
Snapshots = Answer("Snapshots", snapshots=list[Snapshot], pagination=Pagination)
Tree = Answer("SnapshotTree", snapshots=list[TreeNode], anchor=TreeNode, pagination=Pagination)


class SnapshotBody(fields.Body):
    """This describes a snapshot to take. An `expiration` of 0 means never."""

    expiration: fields.Expiration | None = None
    stop: bool = True
    label: fields.TagValue | None = None
    """A label of up to 256 characters, which comes back as the snapshot's `pinfoldLabel`."""
    with_memory: bool = False
    """Save a pausable sandbox's processes too. With `stop`, it is then paused."""


@routes.add(
    "POST", SESSION + "/snapshot", acts(Scope.PROJECT, "snapshot.create", "snapshot.created"), Taken
)
async def take_snapshot(call: Call, session_id: str, body: SnapshotBody | None = None) -> Response:
    """Make a session's files the sandbox's current snapshot. It stops unless `stop` is false."""
    body = body or SnapshotBody()
    snapshot, session = await call.plane.sandboxes.snapshot(
        call.project,
        session_id,
        expiration_ms=body.expiration,
        stop=body.stop,
        label=body.label,
        with_memory=body.with_memory,
    )
    return Taken(snapshot=Snapshot.of(snapshot), session=Session.of(session))


@routes.add("GET", SNAPSHOTS, reads(Scope.PROJECT), Snapshots)
async def list_snapshots(
    call: Call,
    page: Paging,
    name: str | None = None,
    status: Annotated[_Status | None, Query(alias="pinfoldStatus")] = None,
    family_of: Annotated[fields.Identifier | None, Query(alias="pinfoldFamilyOf")] = None,
) -> Response:
    """List the project's snapshots, or those of the sandbox `name`.

    `pinfoldStatus` keeps those of one status. `pinfoldFamilyOf` takes a snapshot's id, and keeps
    that snapshot, its ancestors and all that descend from them.
    """
    wanted = SnapshotFilter(name, status == "deleted" if status else None, family_of)
    found = await call.plane.snapshots.page(call.project, page, wanted)
    return Snapshots(snapshots=Snapshot.each(found.items), pagination=Pagination.of(found))


@routes.add("GET", SNAPSHOTS + "/tree", reads(Scope.PROJECT), Tree)
async def snapshot_tree(
    call: Call,
    snapshot_id: Annotated[str, Query(alias="snapshotId")],
    limit: Annotated[int, Query(ge=1, le=100)] = _MAX_NODES,
    order: Annotated[Literal["asc", "desc"], Query(alias="sortOrder")] = "desc",
) -> Response:
    """List a snapshot's ancestors, or with `sortOrder=asc` its newest line of descendants."""
    anchor, nodes = call.plane.snapshots.tree(
        call.project, snapshot_id, limit=min(limit, _MAX_NODES), ancestors=order == "desc"
    )
    shown = TreeNode.each(nodes.items)
    return Tree(snapshots=shown, pagination=Pagination.of(nodes), anchor=TreeNode.of(anchor))


@routes.add("GET", SNAPSHOT, reads(Scope.PROJECT), OneSnapshot)
async def get_snapshot(call: Call, snapshot_id: str) -> Response:
    """Get a snapshot."""
    return OneSnapshot(snapshot=Snapshot.of(call.plane.snapshots.get(call.project, snapshot_id)))


@routes.add("DELETE", SNAPSHOT, acts(Scope.PROJECT, "snapshot.delete"), OneSnapshot)
async def delete_snapshot(
    call: Call, snapshot_id: str, when_unused: Annotated[bool, Query(alias="whenUnused")] = False
) -> Response:
    """Delete a snapshot. It stays listed as `deleted`.

    With `whenUnused=true` it goes only once no sandbox would resume from it, and counts as
    automatic until then.
    """
    service = call.plane.snapshots
    delete = service.delete_when_unused if when_unused else service.delete
    return OneSnapshot(snapshot=Snapshot.of(await delete(call.project, snapshot_id)))


@routes.add(
    "GET",
    EXTRAS + "/snapshots/{snapshot_id}/export",
    reads(Scope.PROJECT, "snapshot.export"),
    streams=TAR,
)
async def export_snapshot(call: Call, snapshot_id: str) -> Response:
    """Get an archive of a snapshot, with its image."""
    archive = call.plane.archives.export_snapshot(call.project, snapshot_id)
    return await Stream.once_started(archive, TAR)


@routes.add(
    "POST",
    EXTRAS + "/snapshots/import",
    acts(Scope.PROJECT, "snapshot.import", "snapshot.created"),
    OneSnapshot,
    uploads=[TAR],
)
async def import_snapshot(call: Call) -> Response:
    """Make a snapshot from the exported archive in the body."""
    limits = call.plane.settings.limits
    archive = call.upload(2 * (limits.image + limits.disk))
    snapshot = await call.plane.archives.import_snapshot(call.project, archive)
    return OneSnapshot(snapshot=Snapshot.of(snapshot))
