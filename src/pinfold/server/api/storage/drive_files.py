"""These routes read and change a drive's files, with no sandbox. Paths start at the drive's top."""

import asyncio
import contextlib
import posixpath
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager

from starlette.responses import Response

from pinfold.control.storage.drive_files import Files, path_in_drive
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.tar_streams import read_archive, write_archive
from pinfold.model.machine.execution import FileEntry, TreePiece
from pinfold.server.api.files import GZIP, Done, Entries, Entry, OneEntry
from pinfold.server.api.storage.drives import DRIVE_EXTRAS
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.call import Call, CallContext
from pinfold.server.routing.routes import BYTES, TAR, Routes
from pinfold.server.routing.streaming import Stream

routes = Routes("drives")

FS = DRIVE_EXTRAS + "/fs"
_SILENCE_S = 120


class DrivePathBody(fields.Body):
    """This names a path in a `version` of a drive, by default the latest."""

    path: fields.Path
    version: fields.Count | None = None

    def opened(self, call: CallContext, name: str) -> AbstractAsyncContextManager[Files]:
        drive = call.plane.drives.get(call.project, name)
        return call.plane.drive_files.reading(drive, self.version)


class DriveStatBody(DrivePathBody):
    """This names a path to describe. With `follow` false, a symlink is described itself."""

    follow: bool = True


class DriveMkdirBody(fields.Body):
    """This names a directory to make, with its parents unless `recursive` is false."""

    path: fields.Path
    recursive: bool = True


class DriveRemoveBody(fields.Body):
    """This names a path to remove. A directory that has entries needs `recursive`."""

    path: fields.Path
    recursive: bool = False


@routes.add("POST", FS + "/stat", reads(Scope.PROJECT, "drive.stat"), OneEntry)
async def stat_drive_path(call: Call, name: str, body: DriveStatBody) -> Response:
    """Describe what is at a path of a drive."""
    path = path_in_drive(body.path)
    async with body.opened(call, name) as files:
        entry = await files.stat(path, follow=body.follow)
    leaf = "" if path == path_in_drive("") else posixpath.basename(path)
    return OneEntry(entry=Entry.of(entry, name=leaf))


@routes.add("POST", FS + "/list", reads(Scope.PROJECT, "drive.list"), Entries)
async def list_drive_directory(call: Call, name: str, body: DrivePathBody) -> Response:
    """List the entries of a drive's directory, sorted by name."""
    async with body.opened(call, name) as files:
        entries = await files.entries(path_in_drive(body.path))
    return Entries(entries=Entry.each(sorted(entries, key=lambda e: e.name)))


@routes.add("POST", FS + "/read", reads(Scope.PROJECT, "drive.read"), streams=BYTES)
async def read_drive_file(call: Call, name: str, body: DrivePathBody) -> Response:
    """Get the bytes of a drive's regular file."""

    async def chunks() -> AsyncGenerator[bytes]:
        async with (
            body.opened(call, name) as files,
            contextlib.aclosing(files.read(path_in_drive(body.path))) as content,
        ):
            async for chunk in content:
                yield chunk

    return await Stream.once_started(chunks(), BYTES)


@routes.add("POST", FS + "/archive", reads(Scope.PROJECT, "drive.archive"), streams=TAR)
async def archive_drive_directory(call: Call, name: str, body: DrivePathBody) -> Response:
    """Get a tar archive of a drive's directory, with names relative to it."""

    async def chunks() -> AsyncGenerator[bytes]:
        async with (
            body.opened(call, name) as files,
            contextlib.aclosing(write_archive(files.pack(path_in_drive(body.path)))) as archive,
        ):
            async for chunk in archive:
                yield chunk

    return await Stream.once_started(chunks(), TAR)


@routes.add("POST", FS + "/write", acts(Scope.PROJECT, "drive.write"), Done, uploads=[GZIP, TAR])
async def write_drive_files(call: Call, name: str, cwd: fields.Text = "/") -> Response:
    """Extract a tar archive under the directory `cwd` of a drive, as a session's `fs/write` does.

    This call, `mkdir` and `remove` each commit one version, or nothing if they fail. While the
    drive has a writer they get 409 `drive_attached`.
    """
    drive, path = call.plane.drives.get(call.project, name), path_in_drive(cwd)
    limit = min(call.plane.settings.limits.upload, drive.max_size_bytes)
    call.plane.admission.quotas.require_storage(call.project)
    # Headers and padding come on top of the content.
    pieces = read_archive(_without_stalls(call.upload(2 * limit)), max_bytes=limit)
    if not isinstance(first := await anext(pieces, None), FileEntry):
        return Done()

    async def all_pieces() -> AsyncIterator[TreePiece]:
        yield first
        async for piece in pieces:
            yield piece

    directory = path_in_drive(f"{cwd}/{posixpath.dirname(first.name)}")
    async with call.plane.drive_files.changing(drive, directory) as files:
        await files.unpack(path, all_pieces())
    return Done()


@routes.add("POST", FS + "/mkdir", acts(Scope.PROJECT, "drive.mkdir"), Done)
async def make_drive_directory(call: Call, name: str, body: DriveMkdirBody) -> Response:
    """Make a directory on a drive."""
    drive, path = call.plane.drives.get(call.project, name), path_in_drive(body.path)
    async with call.plane.drive_files.changing(drive, path) as files:
        await files.mkdir(path, parents=body.recursive)
    return Done()


@routes.add("POST", FS + "/remove", acts(Scope.PROJECT, "drive.remove"), Done)
async def remove_drive_path(call: Call, name: str, body: DriveRemoveBody) -> Response:
    """Remove a file, a symlink or a directory from a drive. Earlier versions keep it."""
    drive, path = call.plane.drives.get(call.project, name), path_in_drive(body.path)
    if path == path_in_drive(""):
        raise InvalidRequestError("path: name the thing to remove itself, not the drive's top.")
    async with call.plane.drive_files.changing(drive, posixpath.dirname(path)) as files:
        await files.remove(path, recursive=body.recursive)
    return Done()


async def _without_stalls(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Give up on a silent client, which would otherwise hold the drive's lease for good."""
    while True:
        try:
            async with asyncio.timeout(_SILENCE_S):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise InvalidRequestError(f"body: nothing came for {_SILENCE_S} seconds.") from None
        if chunk is None:
            return
        yield chunk
