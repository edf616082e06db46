"""These routes manage drives and their versions."""

import dataclasses
from typing import Annotated, Literal

from fastapi import Query
from pydantic.alias_generators import to_snake
from starlette.responses import Response

from pinfold.control.storage.drives import DriveOptions, DriveStatus
from pinfold.model import records
from pinfold.model.errors import ConflictError
from pinfold.model.machine import storage
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads, require_project
from pinfold.server.routing.answers import Answer, Pagination, Reader, Shape
from pinfold.server.routing.call import Call, CallContext, NamePrefix, Paging
from pinfold.server.routing.routes import EXTRAS, TAR, Routes
from pinfold.server.routing.streaming import Stream, while_connected

routes = Routes("drives")

DRIVES, OLDER_DRIVES = "/v1/drives", "/v2/sandboxes/drives"
"""`@vercel/drives` looks for drives at the first path, and Vercel's other clients at the second."""
DRIVE, OLDER_DRIVE = DRIVES + "/{name}", OLDER_DRIVES + "/{name}"
DRIVE_EXTRAS = EXTRAS + "/drives/{name}"
MAX_CHANGES = 100_000


class Drive(Shape[DriveStatus]):
    """A drive is a directory that outlives sandboxes, with a version for each commit."""

    read = Reader[DriveStatus]()
    id: str = read(lambda s: s.drive.id)
    name: str = read(lambda s: s.drive.name)
    project_id: str = read(lambda s: s.drive.project)
    region: str = read(lambda s: s.drive.region)
    max_size_bytes: int = read(lambda s: s.drive.max_size_bytes)
    size_bytes: int
    live_size_bytes: int | None
    """The size of its running writer's files. `sizeBytes` is that of the latest version."""
    version: int = read(lambda s: s.drive.head)
    """The latest version, or 0 until the first commit."""
    readers: int
    keep_versions: int = read(lambda s: s.drive.keep_versions)
    idle_expiration: int = read(lambda s: s.drive.idle_expiration_ms)
    parent_drive_id: str | None = read(lambda s: s.drive.parent_id)
    root_drive_id: str | None = read(lambda s: s.drive.root_id)
    current_session_id: str | None = read(lambda s: s.holder.session_id if s.holder else None)
    current_sandbox_name: str | None = read(lambda s: s.holder.sandbox_name if s.holder else None)
    """The sandbox that holds the write lease."""
    created_at: int = read(lambda s: s.drive.created_at)
    updated_at: int = read(lambda s: s.drive.updated_at)
    last_used_at: int = read(lambda s: s.drive.last_used_at)


class DriveVersion(Shape[records.DriveVersion]):
    """A version holds a drive's files as one commit left them."""

    read = Reader[records.DriveVersion]()
    version: int = read(lambda v: v.number)
    size_bytes: int
    origin: Literal["session", "restore", "fork", "import", "upload"]
    source: str | None
    """The sandbox that wrote it, the version that it restores, or the drive it was forked from."""
    created_at: int


class Change(Shape[storage.Change]):
    """A change is a path that differs between two versions of a drive."""

    path: str
    kind: Literal["added", "changed", "removed"]


OneDrive = Answer("OneDrive", drive=Drive)
Drives = Answer("Drives", drives=list[Drive], pagination=Pagination)
Versions = Answer("Versions", versions=list[DriveVersion], pagination=Pagination)
Diff = Answer("Diff", base=int, version=int, changes=list[Change], truncated=bool)
SortBy = Annotated[Literal["createdAt", "updatedAt", "name"], Query(alias="sortBy")]
Version = Annotated[int | None, Query(ge=1, le=2**31)]


class DriveBody(fields.Body):
    """These are a drive's settings. Each one is optional."""

    project_id: str | None = None
    region: fields.Region | None = None
    max_size_bytes: fields.Bytes | None = None
    keep_versions: Annotated[int, fields.between(1, 10_000)] | None = None
    idle_expiration: fields.Expiration | None = None

    def options(self) -> DriveOptions:
        return DriveOptions(
            self.region, self.max_size_bytes, self.keep_versions, self.idle_expiration
        )


class DriveForkBody(fields.Body):
    """This names the new drive, and the `version` to copy if that is not the latest."""

    name: fields.Name
    version: fields.Count | None = None


class RestoreBody(fields.Body):
    """This names the version to restore."""

    version: fields.Count


def _present(call: CallContext, drive: records.Drive) -> Drive:
    status = call.plane.drives.status(drive)
    volume = status.holder and status.holder.volume
    live_size = call.plane.volume_sizes.shown_size(volume) if volume else None
    return Drive.of(status, live_size_bytes=live_size)


@routes.add("GET", (OLDER_DRIVES, DRIVES), reads(Scope.PROJECT), Drives)
async def list_drives(
    call: Call, page: Paging, sort_by: SortBy = "createdAt", prefix: NamePrefix = None
) -> Response:
    """List the project's drives."""
    page = dataclasses.replace(page, sort_by=to_snake(sort_by))
    found = call.plane.drives.page(call.project, prefix, page)
    shown = [_present(call, each) for each in found.items]
    return Drives(drives=shown, pagination=Pagination.of(found))


@routes.add(
    "POST", (OLDER_DRIVE, DRIVE), acts(Scope.PROJECT, "drive.create"), OneDrive, statuses=(200, 201)
)
async def get_or_create_drive(
    call: Call, name: fields.Name, body: DriveBody | None = None
) -> Response:
    """Get a drive, or create it with the body's settings and answer 201."""
    body = body or DriveBody()
    require_project(call.caller, body.project_id)
    drive, is_new = await call.plane.drives.get_or_create(call.project, name, body.options())
    return OneDrive(201 if is_new else 200, drive=_present(call, drive))


@routes.add("GET", (OLDER_DRIVE, DRIVE), reads(Scope.PROJECT), OneDrive)
async def get_drive(call: Call, name: str) -> Response:
    """Get a drive by its name or its id."""
    return OneDrive(drive=_present(call, call.plane.drives.get(call.project, name)))


@routes.add("DELETE", DRIVE, acts(Scope.PROJECT, "drive.delete"), OneDrive)
async def delete_drive_by_id(call: Call, name: str) -> Response:
    """Delete a drive by its id alone, so that a stale id cannot hit a drive named after it."""
    drive = call.plane.drives.get(call.project, name)
    if drive.id != name:
        raise ConflictError(f"{name!r} is the name of the drive {drive.id}. This call takes an id.")
    return await delete_drive(call, drive.id)


@routes.add("DELETE", OLDER_DRIVE, acts(Scope.PROJECT, "drive.delete"), OneDrive)
async def delete_drive(call: Call, name: str) -> Response:
    """Delete a drive by its name or its id.

    One that has a writer gets 409 `drive_attached`. One that a sandbox needs in order to resume
    gets 409 `drive_mounted`, whose error has `drive` and up to five `sandboxes`.
    """
    return OneDrive(drive=_present(call, await call.plane.drives.delete(call.project, name)))


@routes.add(
    "POST",
    (OLDER_DRIVE + "/fork", DRIVE + "/fork"),
    acts(Scope.PROJECT, "drive.fork", "drive.created"),
    OneDrive,
)
async def fork_drive(call: Call, name: str, body: DriveForkBody) -> Response:
    """Make a new drive from a version of this one. A taken name gets 409 `conflict`."""
    drive = await call.plane.drives.fork(call.project, name, body.name, body.version)
    return OneDrive(drive=_present(call, drive))


@routes.add("PATCH", DRIVE_EXTRAS, acts(Scope.PROJECT, "drive.update"), OneDrive)
async def update_drive(call: Call, name: str, body: DriveBody) -> Response:
    """Change a drive's settings. A new size applies to a running writer too."""
    require_project(call.caller, body.project_id)
    drive = await call.plane.drives.update(call.project, name, body.options())
    return OneDrive(drive=_present(call, drive))


@routes.add("GET", DRIVE_EXTRAS + "/versions", reads(Scope.PROJECT), Versions)
async def list_versions(call: Call, name: str, page: Paging) -> Response:
    """List the versions that a drive keeps."""
    drives = call.plane.drives
    page = dataclasses.replace(page, sort_by="number")
    found = drives.versions(drives.get(call.project, name), page)
    return Versions(versions=DriveVersion.each(found.items), pagination=Pagination.of(found))


@routes.add("GET", DRIVE_EXTRAS + "/diff", reads(Scope.PROJECT), Diff)
async def diff_versions(
    call: Call,
    name: str,
    base: Annotated[int | None, Query(ge=0, le=2**31)] = None,
    version: Version = None,
    limit: Annotated[int, Query(ge=1, le=MAX_CHANGES)] = 10_000,
) -> Response:
    """List the paths that changed from `base` to `version`.

    By default `version` is the latest, and `base` the one before it. A `base` of 0 is empty.
    """
    drives = call.plane.drives
    comparing = drives.diff(drives.get(call.project, name), base, version, limit=limit)
    base, version, diff = await while_connected(call.request.receive, comparing)
    changes = Change.each(diff.changes)
    return Diff(base=base, version=version, changes=changes, truncated=diff.truncated)


@routes.add("POST", DRIVE_EXTRAS + "/restore", acts(Scope.PROJECT, "drive.restore"), OneDrive)
async def restore_version(call: Call, name: str, body: RestoreBody) -> Response:
    """Make an earlier version the latest, as a new version."""
    drive = await call.plane.drives.restore(call.project, name, body.version)
    return OneDrive(drive=_present(call, drive))


@routes.add("GET", DRIVE_EXTRAS + "/export", reads(Scope.PROJECT, "drive.export"), streams=TAR)
async def export_drive(call: Call, name: str, version: Version = None) -> Response:
    """Get an archive of a drive's latest version, or of `version`."""
    archive = call.plane.archives.export_drive(call.project, name, version)
    return await Stream.once_started(archive, TAR)


@routes.add(
    "POST", DRIVE_EXTRAS + "/import", acts(Scope.PROJECT, "drive.import"), OneDrive, uploads=[TAR]
)
async def import_drive(call: Call, name: fields.Name) -> Response:
    """Make a new drive from the exported archive in the body."""
    archive = call.upload(2 * call.plane.settings.limits.drive_size)
    drive = await call.plane.archives.import_drive(call.project, name, archive)
    return OneDrive(drive=_present(call, drive))
