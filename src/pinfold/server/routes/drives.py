"""Drives and their history."""

import dataclasses
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import Field
from pydantic.alias_generators import to_snake
from starlette.responses import Response

from pinfold.control.storage.drives import DriveOptions
from pinfold.model.errors import ConflictError
from pinfold.model.records import Drive
from pinfold.server import fields, present, shapes
from pinfold.server.call import Call, CallContext, NamePrefix, Paging
from pinfold.server.middleware.access import require_project
from pinfold.server.present import answer, described
from pinfold.server.routes import DRIVES, EXTRAS, OLDER_DRIVES, TAR, binary_body, binary_response
from pinfold.server.streaming import Stream, while_connected

router = APIRouter(tags=["drives"])

DRIVE = DRIVES + "/{name}"
OLDER_DRIVE = OLDER_DRIVES + "/{name}"
DRIVE_EXTRAS = EXTRAS + "/drives/{name}"
MAX_CHANGES = 100_000

One = described("OneDrive", drive=shapes.Drive)
Many = described("Drives", drives=list[shapes.Drive], pagination=shapes.Pagination)
Versions = described("Versions", versions=list[shapes.DriveVersion], pagination=shapes.Pagination)
Diff = described("Diff", base=int, version=int, changes=list[shapes.Change], truncated=bool)
Version = Annotated[int | None, Query(ge=1, le=2**31)]


class DriveBody(fields.Body):
    project_id: str | None = None
    region: fields.Region | None = None
    max_size_bytes: fields.Bytes | None = None
    keep_versions: Annotated[int, Field(ge=1, le=10_000, strict=True)] | None = None
    idle_expiration: fields.Expiration | None = None

    def options(self) -> DriveOptions:
        return DriveOptions(
            self.region, self.max_size_bytes, self.keep_versions, self.idle_expiration
        )


class DriveForkBody(fields.Body):
    name: fields.Name
    version: fields.Count | None = None


class RestoreBody(fields.Body):
    version: fields.Count


def _present(call: CallContext, drive: Drive) -> present.Json:
    status = call.plane.drives.status(drive)
    volume = status.holder and status.holder.volume
    live_size = call.plane.limits.growth.shown_size(volume) if volume else None
    return present.drive(status) | present.without_absent(liveSizeBytes=live_size)


@router.get(DRIVES, response_model=Many)
@router.get(OLDER_DRIVES, response_model=Many)
async def list_drives(
    call: Call,
    page: Paging,
    sort_by: Annotated[
        Literal["createdAt", "updatedAt", "name"], Query(alias="sortBy")
    ] = "createdAt",
    prefix: NamePrefix = None,
) -> Response:
    page = dataclasses.replace(page, sort_by=to_snake(sort_by))
    found = call.plane.drives.page(call.project, prefix, page)
    return answer(**present.page("drives", found, lambda each: _present(call, each)))


@router.post(DRIVE, response_model=One, responses={201: {"model": One}})
@router.post(OLDER_DRIVE, response_model=One, responses={201: {"model": One}})
async def get_or_create_drive(
    call: Call, name: fields.Name, body: DriveBody | None = None
) -> Response:
    body = body or DriveBody()
    require_project(call.caller, body.project_id)
    drive, is_new = await call.plane.drives.get_or_create(call.project, name, body.options())
    return answer(201 if is_new else 200, drive=_present(call, drive))


@router.get(DRIVE, response_model=One)
@router.get(OLDER_DRIVE, response_model=One)
async def get_drive(call: Call, name: str) -> Response:
    return answer(drive=_present(call, call.plane.drives.get(call.project, name)))


@router.delete(DRIVE, response_model=One)
async def delete_drive_by_id(call: Call, name: str) -> Response:
    """Takes no name, so that a stale id cannot delete another drive that was named after it."""
    drive = call.plane.drives.get(call.project, name)
    if drive.id != name:
        raise ConflictError(f"{name!r} is the name of the drive {drive.id}. This call takes an id.")
    return await delete_drive(call, drive.id)


@router.delete(OLDER_DRIVE, response_model=One)
async def delete_drive(call: Call, name: str) -> Response:
    return answer(drive=_present(call, await call.plane.drives.delete(call.project, name)))


@router.post(DRIVE + "/fork", response_model=One)
@router.post(OLDER_DRIVE + "/fork", response_model=One)
async def fork_drive(call: Call, name: str, body: DriveForkBody) -> Response:
    drive = await call.plane.drives.fork(call.project, name, body.name, body.version)
    return answer(drive=_present(call, drive))


@router.patch(DRIVE_EXTRAS, response_model=One)
async def update_drive(call: Call, name: str, body: DriveBody) -> Response:
    require_project(call.caller, body.project_id)
    drive = await call.plane.drives.update(call.project, name, body.options())
    return answer(drive=_present(call, drive))


@router.get(DRIVE_EXTRAS + "/versions", response_model=Versions)
async def list_versions(call: Call, name: str, page: Paging) -> Response:
    drives = call.plane.drives
    page = dataclasses.replace(page, sort_by="number")
    found = drives.versions(drives.get(call.project, name), page)
    return answer(**present.page("versions", found, present.drive_version))


@router.get(DRIVE_EXTRAS + "/diff", response_model=Diff)
async def diff_versions(
    call: Call,
    name: str,
    base: Annotated[int | None, Query(ge=0, le=2**31)] = None,
    version: Version = None,
    limit: Annotated[int, Query(ge=1, le=MAX_CHANGES)] = 10_000,
) -> Response:
    drives = call.plane.drives
    comparing = drives.diff(drives.get(call.project, name), base, version, limit=limit)
    base, version, diff = await while_connected(call.request.receive, comparing)
    changes = [{"path": change.path, "kind": change.kind} for change in diff.changes]
    return answer(base=base, version=version, changes=changes, truncated=diff.truncated)


@router.post(DRIVE_EXTRAS + "/restore", response_model=One)
async def restore_version(call: Call, name: str, body: RestoreBody) -> Response:
    drive = await call.plane.drives.restore(call.project, name, body.version)
    return answer(drive=_present(call, drive))


@router.get(DRIVE_EXTRAS + "/export", **binary_response(TAR))
async def export_drive(call: Call, name: str, version: Version = None) -> Response:
    archive = call.plane.transfers.export_drive(call.project, name, version)
    return await Stream.once_started(archive, TAR)


@router.post(DRIVE_EXTRAS + "/import", response_model=One, **binary_body(TAR))
async def import_drive(call: Call, name: fields.Name) -> Response:
    archive = call.upload(2 * call.plane.settings.limits.drive_size)
    drive = await call.plane.transfers.import_drive(call.project, name, archive)
    return answer(drive=_present(call, drive))
