"""These routes read and write a sandbox's files. The guest runs each call inside the sandbox."""

import contextlib
import posixpath
import stat
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from fastapi import Header
from pydantic import Field
from starlette.responses import Response

from pinfold.control.accounts.actor import Actor
from pinfold.model.errors import InvalidRequestError, PinfoldError, error_body
from pinfold.model.io.tar_streams import read_archive, write_archive
from pinfold.model.machine.execution import FileChange, FileEntry
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.answers import Answer, Reader, Shape, encode, without_absent
from pinfold.server.routing.call import Call, CallContext
from pinfold.server.routing.routes import BYTES, NDJSON, SESSION, SESSION_EXTRAS, TAR, Routes
from pinfold.server.routing.streaming import Stream

routes = Routes("files")

FS, FS_EXTRAS = SESSION + "/fs", SESSION_EXTRAS + "/fs"
GZIP = "application/gzip"
_Type = Literal["file", "directory", "symlink", "other"]
_NamePattern = Annotated[
    fields.Text, fields.matching(r"[^/]{1,255}", "use a pattern for one name, with no slash")
]
_TYPES: dict[int, _Type] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}


class Entry(Shape[FileEntry]):
    """An entry describes a file, a directory, or a symlink with its `target`."""

    read = Reader[FileEntry]()
    name: str
    type: _Type = read(lambda e: _TYPES.get(stat.S_IFMT(e.mode), "other"))
    size: int
    mode: int = read(lambda e: stat.S_IMODE(e.mode))
    uid: int
    gid: int
    modified_at: int = read(lambda e: e.mtime_ns // 1_000_000)
    target: str | None = read(lambda e: e.target or None)


Done = Answer("Done")
OneEntry = Answer("OneEntry", entry=Entry)
Entries = Answer("Entries", entries=list[Entry])


class PathBody(fields.Body):
    """This names a path. The call acts as the image's user, as root with `sudo`, or as `user`."""

    path: fields.Path
    cwd: fields.Text | None = None
    """Where a relative path starts. By default that is the session's working directory."""
    sudo: bool = False
    user: fields.Identifier | None = None

    async def resolve(self, call: CallContext, session_id: str) -> tuple[Actor, str]:
        """Return whom the call acts as, and the absolute path."""
        actor = await call.actor(session_id, user=self.user, sudo=self.sudo)
        return actor, actor.absolute(self.path, self.cwd)


class MkdirBody(PathBody):
    """This names a directory to make, with its parents unless `recursive` is false."""

    recursive: bool = True


class StatBody(PathBody):
    """This names a path to describe. With `follow` false, a symlink is described itself."""

    follow: bool = True


class RemoveBody(PathBody):
    """This names a path to remove. A directory that has entries needs `recursive`."""

    recursive: bool = False


class WatchBody(PathBody):
    """This names a directory to watch, with all below it unless `recursive` is false."""

    recursive: bool = True
    exclude: Annotated[list[_NamePattern], Field(max_length=64)] = Field(default_factory=list)
    """Shell patterns such as `node_modules` or `*.pyc`, for names to leave out at any depth."""
    timeout: fields.Count | None = None
    """How many milliseconds to watch for. By default, until the client leaves."""


@routes.add("POST", FS + "/read", reads(Scope.USER, "file.read"), streams=BYTES)
async def read_file(call: Call, session_id: str, body: PathBody) -> Response:
    """Get the bytes of a regular file."""
    actor, path = await body.resolve(call, session_id)
    return await Stream.once_started(actor.files.read(path), BYTES)


@routes.add("POST", FS + "/write", acts(Scope.USER, "file.write"), Done, uploads=[GZIP, TAR])
async def write_files(
    call: Call,
    session_id: str,
    x_cwd: Annotated[fields.Text | None, Header()] = None,
    cwd: fields.Text | None = None,
    sudo: bool = False,
    user: fields.Identifier | None = None,
) -> Response:
    """Extract a tar archive under the directory in `x-cwd`, or in `cwd` if no header can spell it.

    The archive may hold files, directories, symlinks and hard links. Parents are made. Modes (less
    setuid and setgid) and non-zero times are kept; owners are not. Names with `..` are refused.

    A file changes only once all of it has arrived, unless its directory is closed to the user; then
    it is written as it comes. A read-only file is refused, unless it is sent again unchanged. The
    PAX header `PINFOLD.keepmode` keeps the mode of a file that exists.
    """
    actor = await call.actor(session_id, user=user, sudo=sudo)
    session = actor.session
    limit = call.plane.settings.limits.upload
    if not session.has_drives:
        limit = min(limit, session.record.resources.disk_bytes)
    # Headers and padding come on top of the content.
    pieces = read_archive(call.upload(2 * limit), max_bytes=limit)
    await actor.files.unpack(actor.absolute("", cwd or x_cwd), pieces)
    return Done()


@routes.add("POST", FS + "/mkdir", acts(Scope.USER, "file.mkdir"), Done)
async def make_directory(call: Call, session_id: str, body: MkdirBody) -> Response:
    """Make a directory."""
    actor, path = await body.resolve(call, session_id)
    await actor.files.mkdir(path, parents=body.recursive)
    return Done()


@routes.add("POST", FS_EXTRAS + "/stat", reads(Scope.USER, "file.stat"), OneEntry)
async def stat_path(call: Call, session_id: str, body: StatBody) -> Response:
    """Describe what is at a path."""
    actor, path = await body.resolve(call, session_id)
    entry = await actor.files.stat(path, follow=body.follow)
    return OneEntry(entry=Entry.of(entry, name=posixpath.basename(path)))


@routes.add("POST", FS_EXTRAS + "/list", reads(Scope.USER, "file.list"), Entries)
async def list_directory(call: Call, session_id: str, body: PathBody) -> Response:
    """List a directory's entries, sorted by name."""
    actor, path = await body.resolve(call, session_id)
    entries = await actor.files.entries(path)
    return Entries(entries=Entry.each(sorted(entries, key=lambda e: e.name)))


@routes.add("POST", FS_EXTRAS + "/remove", acts(Scope.USER, "file.remove"), Done)
async def remove_path(call: Call, session_id: str, body: RemoveBody) -> Response:
    """Remove a file, a symlink or a directory."""
    actor, path = await body.resolve(call, session_id)
    if posixpath.basename(path) in ("", ".."):
        raise InvalidRequestError("path: name the thing to remove itself, not / or `..`.")
    await actor.files.remove(path, recursive=body.recursive)
    return Done()


@routes.add("POST", FS_EXTRAS + "/archive", reads(Scope.USER, "file.archive"), streams=TAR)
async def archive_directory(call: Call, session_id: str, body: PathBody) -> Response:
    """Get a tar archive of a directory, with names relative to it."""
    actor, path = await body.resolve(call, session_id)
    return await Stream.once_started(write_archive(actor.files.pack(path)), TAR)


@routes.add("POST", FS_EXTRAS + "/watch", reads(Scope.USER, "file.watch"), streams=NDJSON)
async def watch_directory(call: Call, session_id: str, body: WatchBody) -> Response:
    """Stream the changes in a directory. The watch is in place by the time the status is sent.

    A change has a `kind` (`created`, `modified`, `removed`, `renamed` or `overflow`), a relative
    `path`, `isDirectory` and, if renamed, an `oldPath`. After `overflow`, some were missed. Empty
    objects keep the stream alive. The last record has `ended` after the `timeout`, or an `error`.
    """
    actor, path = await body.resolve(call, session_id)
    batches = actor.files.watch(
        path, recursive=body.recursive, exclude=body.exclude, duration_ms=body.timeout
    )
    return await Stream.once_started(_change_records(batches), NDJSON)


async def _change_records(batches: AsyncGenerator[list[FileChange]]) -> AsyncGenerator[bytes]:
    async with contextlib.aclosing(batches):
        yield _lines(await anext(batches, []))
        try:
            async for batch in batches:
                yield _lines(batch)
        except PinfoldError as error:
            yield encode({"error": {"status": error.status, **error_body(error)}}) + b"\n"
        else:
            yield encode({"ended": True}) + b"\n"


def _lines(changes: list[FileChange]) -> bytes:
    records = [
        without_absent(kind=kind, path=path, isDirectory=is_directory, oldPath=old_path)
        for kind, path, is_directory, old_path in changes
    ]
    return b"".join(encode(each) + b"\n" for each in records or [{}])
