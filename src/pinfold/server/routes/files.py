"""A sandbox's files. Each call is carried out inside it, by its guest."""

import dataclasses
import posixpath
from typing import Annotated

from fastapi import APIRouter, Header
from starlette.responses import Response

from pinfold.model.errors import InvalidRequestError
from pinfold.model.tar import read_archive, write_archive
from pinfold.server import fields, present, shapes
from pinfold.server.call import Call
from pinfold.server.present import answer, described
from pinfold.server.routes import BYTES, SESSION, SESSION_EXTRAS, TAR, binary_body, binary_response
from pinfold.server.streaming import Stream

router = APIRouter(tags=["files"])

Done = described("Done")
One = described("OneEntry", entry=shapes.Entry)
Many = described("Entries", entries=list[shapes.Entry])


class PathBody(fields.Body):
    path: fields.Path
    cwd: fields.Text | None = None
    sudo: bool = False
    user: fields.Identifier | None = None


class MkdirBody(PathBody):
    recursive: bool = True


class StatBody(PathBody):
    follow: bool = True


class RemoveBody(PathBody):
    recursive: bool = False


@router.post(SESSION + "/fs/read", **binary_response(BYTES))
async def read_file(call: Call, session_id: str, body: PathBody) -> Response:
    actor = await call.actor(session_id, user=body.user, sudo=body.sudo)
    chunks = actor.files.read(actor.absolute(body.path, body.cwd))
    return await Stream.once_started(chunks, BYTES)


@router.post(SESSION + "/fs/write", response_model=Done, **binary_body("application/gzip", TAR))
async def write_files(
    call: Call,
    session_id: str,
    x_cwd: Annotated[fields.Text | None, Header()] = None,
    cwd: fields.Text | None = None,
    sudo: bool = False,
    user: fields.Identifier | None = None,
) -> Response:
    actor = await call.actor(session_id, user=user, sudo=sudo)
    session = actor.session
    limit = call.plane.settings.limits.upload
    if not session.has_drives:
        limit = min(limit, session.record.resources.disk_bytes)
    # Headers and padding come on top of the content.
    pieces = read_archive(call.upload(2 * limit), max_bytes=limit)
    await actor.files.unpack(actor.absolute("", cwd or x_cwd), pieces)
    return answer()


@router.post(SESSION + "/fs/mkdir", response_model=Done)
async def make_directory(call: Call, session_id: str, body: MkdirBody) -> Response:
    actor = await call.actor(session_id, user=body.user, sudo=body.sudo)
    path = actor.absolute(body.path, body.cwd)
    await actor.files.mkdir(path, parents=body.recursive)
    return answer()


@router.post(SESSION_EXTRAS + "/fs/stat", response_model=One)
async def stat_path(call: Call, session_id: str, body: StatBody) -> Response:
    actor = await call.actor(session_id, user=body.user, sudo=body.sudo)
    path = actor.absolute(body.path, body.cwd)
    entry = await actor.files.stat(path, follow=body.follow)
    return answer(entry=present.entry(dataclasses.replace(entry, name=posixpath.basename(path))))


@router.post(SESSION_EXTRAS + "/fs/list", response_model=Many)
async def list_directory(call: Call, session_id: str, body: PathBody) -> Response:
    actor = await call.actor(session_id, user=body.user, sudo=body.sudo)
    entries = await actor.files.entries(actor.absolute(body.path, body.cwd))
    return answer(entries=[present.entry(each) for each in sorted(entries, key=lambda e: e.name)])


@router.post(SESSION_EXTRAS + "/fs/remove", response_model=Done)
async def remove_path(call: Call, session_id: str, body: RemoveBody) -> Response:
    actor = await call.actor(session_id, user=body.user, sudo=body.sudo)
    path = actor.absolute(body.path, body.cwd)
    if posixpath.basename(path) in ("", ".."):
        raise InvalidRequestError("path: name the thing to remove itself, not / or `..`.")
    await actor.files.remove(path, recursive=body.recursive)
    return answer()


@router.post(SESSION_EXTRAS + "/fs/archive", **binary_response(TAR))
async def archive_directory(call: Call, session_id: str, body: PathBody) -> Response:
    actor = await call.actor(session_id, user=body.user, sudo=body.sudo)
    pieces = actor.files.pack(actor.absolute(body.path, body.cwd))
    return await Stream.once_started(write_archive(pieces), TAR)
