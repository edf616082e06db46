"""Reads, writes and copies the files of a sandbox."""

import io
import stat
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, final

from pinfold.model.errors import InvalidRequestError, NotFoundError, TooLargeError
from pinfold.model.units import format_size
from pinfold.sdk.content import Content, rewindable
from pinfold.sdk.files.drive_link import DriveLink
from pinfold.sdk.files.watching import AsyncWatch, Watch, watching
from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.session import SESSION, SESSION_EXTRAS, SandboxLink
from pinfold.sdk.transport.api import Call, Upload, read_body
from pinfold.sdk.transport.facade import Facade, entered_as, iterated, method, waited
from pinfold.sdk.values import (
    Duration,
    Size,
    StrPath,
    milliseconds,
    present,
    remote_path,
    size_in_bytes,
    strings,
)

# `packing` and `unpacking` are imported where they are used, since they would slow every start-up.


@dataclass(frozen=True, kw_only=True)
class FileInfo(Record):
    """Describes a file, directory or symlink in a sandbox. Its size is in bytes."""

    name: str
    type: str
    """The kind of entry: `file`, `directory`, `symlink` or `other`."""
    size: int
    mode: Annotated[int, Wire(convert=lambda mode: mode & 0o7777)]
    """The permission bits."""
    uid: int
    gid: int
    modified_at: datetime
    target: str | None
    """Where a symlink points."""


@final
class AsyncFiles:
    """`sandbox.files` reads and writes its files, as the image's user or as root with `sudo`.

    Relative paths start at the sandbox's working directory. A missing one raises `NotFoundError`.
    """

    def __init__(self, link: SandboxLink | DriveLink) -> None:
        self._link = link

    def __repr__(self) -> str:
        return f"<AsyncFiles of {self._link.name}>"

    async def read_chunks(
        self, path: StrPath, *, sudo: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """Stream a file of any size."""
        call = self._call(f"{SESSION}/fs/read", path, sudo)
        response = await self._link.resuming(self._link.api.open, call)
        async with aclosing(read_body(response)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def read_bytes(
        self, path: StrPath, *, sudo: bool = False, max_size: Size = "256M"
    ) -> bytes:
        """Read a whole file. Past `max_size`, this raises `TooLargeError`."""
        content, limit = io.BytesIO(), size_in_bytes(max_size)
        async with aclosing(self.read_chunks(path, sudo=sudo)) as chunks:
            async for chunk in chunks:
                if content.tell() + len(chunk) > limit:
                    raise TooLargeError(
                        f"{remote_path(path)} is larger than {format_size(limit)}. "
                        "Raise max_size, or use read_chunks or download."
                    )
                content.write(chunk)
        return content.getvalue()

    async def read_text(
        self, path: StrPath, *, encoding: str = "utf-8", sudo: bool = False, max_size: Size = "256M"
    ) -> str:
        """Read a whole file, decoded strictly and with its line endings as they are."""
        return (await self.read_bytes(path, sudo=sudo, max_size=max_size)).decode(encoding)

    async def write(
        self, path: StrPath, data: Content, *, mode: int | None = None, sudo: bool = False
    ) -> None:
        """Create or replace a file, and make its parents. The file changes once all `data` arrives.

        `data` is bytes, text, a file or an iterable. A stream that cannot seek is first copied to a
        local temporary file. Without `mode`, a file keeps its own, and a new one gets 0o644.
        """
        from pinfold.sdk.files.packing import pack_stream

        directory, name = _split(path, needs_name=True)
        async with rewindable(self._link.api.backend, data) as content:
            archive = partial(pack_stream, name, content, start=content.tell(), mode=mode)
            await self._send(directory, archive, sudo)

    async def upload(self, local: StrPath, remote: StrPath, *, sudo: bool = False) -> None:
        """Copy a file or a directory so that it becomes `remote`. Directories are merged.

        Modes, times and symlinks are kept. Sockets, FIFOs and devices in a directory are left out.
        """
        from pinfold.sdk.files.packing import pack_path

        source = Path(local)
        status = source.stat()
        kind = status.st_mode
        if stat.S_ISREG(kind) and not status.st_size:  # Files in /proc only claim to be empty.
            with await self._link.api.backend.offload(lambda: source.open("rb")) as content:
                await self.write(remote, content, mode=kind & 0o777, sudo=sudo)
            return
        if not (stat.S_ISREG(kind) or stat.S_ISDIR(kind)):
            raise InvalidRequestError(f"{source} is neither a regular file nor a directory.")
        directory, name = _split(remote, needs_name=stat.S_ISREG(kind))
        if stat.S_ISDIR(kind) and await self.exists(remote, sudo=sudo):
            # Extract into the existing directory, which keeps its mode. It may be a symlink or
            # another user's, as /tmp is.
            directory, name = remote_path(remote), ""
        await self._send(directory, partial(pack_path, name, source), sudo)

    async def download(
        self, remote: StrPath, local: StrPath, *, sudo: bool = False, max_size: Size = "64G"
    ) -> None:
        """Copy a file or a directory so that it becomes `local`. Directories are merged.

        The sandbox is treated as hostile. Nothing is written outside `local` or through a symlink
        in it, and no device, FIFO or setuid file is made. Each file is replaced only once all of it
        has arrived. The download fails past `max_size`, 1,000,000 entries or 256 levels. Symlinks
        are copied as they are and may point anywhere, so take care with what you open afterwards.
        """
        from pinfold.sdk.files.unpacking import extract, save_file

        entry = await self.stat(remote, sudo=sudo)
        destination, limit = Path(local), size_in_bytes(max_size)
        if entry.type == "directory":
            route = f"{SESSION_EXTRAS}/fs/archive"
            save = partial(extract, destination=destination, limit=limit)
        else:
            route, mtime = f"{SESSION}/fs/read", entry.raw["modifiedAt"] / 1000
            save = partial(
                save_file, destination=destination, mode=entry.mode, mtime=mtime, limit=limit
            )
        response = await self._link.resuming(self._link.api.open, self._call(route, remote, sudo))
        await self._link.api.save(response, save)

    async def mkdir(self, path: StrPath, *, parents: bool = True, sudo: bool = False) -> None:
        """Make a directory. With `parents`, behave like `mkdir -p`."""
        call = self._call(f"{SESSION}/fs/mkdir", path, sudo, recursive=parents)
        await self._link.json(call._replace(idempotent=parents))

    async def stat(
        self, path: StrPath, *, follow_symlinks: bool = True, sudo: bool = False
    ) -> FileInfo:
        """Describe a file or a directory."""
        call = self._call(f"{SESSION_EXTRAS}/fs/stat", path, sudo, follow=follow_symlinks)
        return parse(FileInfo, (await self._link.json(call))["entry"])

    async def exists(self, path: StrPath, *, sudo: bool = False) -> bool:
        """Tell whether `path` exists, following symlinks."""
        try:
            await self.stat(path, sudo=sudo)
        except NotFoundError:
            await self._link.refresh()  # Raises if it is the sandbox that is missing.
            return False
        except InvalidRequestError as error:
            if error.details.get("errno") in ("ENOTDIR", "ELOOP"):
                return False
            raise
        return True

    async def list(self, path: StrPath = ".", *, sudo: bool = False) -> Sequence[FileInfo]:
        """List the entries of a directory, sorted by name."""
        answer = await self._link.json(self._call(f"{SESSION_EXTRAS}/fs/list", path, sudo))
        entries = (parse(FileInfo, raw) for raw in answer["entries"])
        return sorted(entries, key=lambda entry: entry.name)

    async def remove(self, path: StrPath, *, recursive: bool = False, sudo: bool = False) -> None:
        """Remove a file, a symlink or an empty directory; with `recursive`, any directory."""
        call = self._call(f"{SESSION_EXTRAS}/fs/remove", path, sudo, recursive=recursive)
        await self._link.json(call._replace(idempotent=False))

    @asynccontextmanager
    async def watch(
        self,
        path: StrPath = ".",
        *,
        recursive: bool = True,
        exclude: Sequence[str] = (),
        timeout: Duration | None = None,
        sudo: bool = False,
    ) -> AsyncIterator[AsyncWatch]:
        """Watch a directory during the block, which gives every change made once it has begun.

        `exclude` has shell patterns for names to leave out at any depth, such as "node_modules".
        The changes end after `timeout`, if given. Symlinks in the directory are not followed, and
        a directory that the user cannot read is not entered.
        """
        options = present(
            recursive=recursive,
            exclude=strings(exclude, "exclude"),
            timeout=milliseconds(timeout, "timeout"),
        )
        call = self._call(f"{SESSION_EXTRAS}/fs/watch", path, sudo, **options)
        async with watching(await self._link.resuming(self._link.api.open, call)) as changes:
            yield changes

    async def _send(
        self, directory: str, archive: Callable[[], Iterator[bytes]], sudo: bool
    ) -> None:
        query = present(cwd=directory, sudo=sudo, user=self._link.user)
        body = Upload("application/x-tar", archive)
        await self._link.json(Call("POST", f"{SESSION}/fs/write", query, body))

    def _call(self, route: str, path: StrPath, sudo: bool, **fields: object) -> Call:
        body = present(path=remote_path(path), sudo=sudo, user=self._link.user, **fields)
        return Call("POST", route, body=body, idempotent=True)


def _split(path: StrPath, *, needs_name: bool) -> tuple[str, str]:
    """Split a path into a directory to extract in, and a relative name that has no `..`."""
    text = remote_path(path)
    if not text or "\0" in text or (needs_name and text.rpartition("/")[2] in ("", ".", "..")):
        raise InvalidRequestError(f"{text!r} cannot be the path of a file.")
    parts = [part for part in text.split("/") if part not in ("", ".")]
    start = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=0)
    directory = ("/" if text.startswith("/") else "") + "/".join(parts[:start])
    return directory or ".", "/".join(parts[start:])


@final
class Files(Facade[AsyncFiles]):
    """`sandbox.files` reads and writes its files, as the image's user or as root with `sudo`.

    Relative paths start at the sandbox's working directory. A missing one raises `NotFoundError`.
    """

    read_chunks = method(iterated(AsyncFiles.read_chunks))
    read_bytes = method(waited(AsyncFiles.read_bytes))
    read_text = method(waited(AsyncFiles.read_text))
    write = method(waited(AsyncFiles.write))
    upload = method(waited(AsyncFiles.upload))
    download = method(waited(AsyncFiles.download))
    mkdir = method(waited(AsyncFiles.mkdir))
    stat = method(waited(AsyncFiles.stat))
    exists = method(waited(AsyncFiles.exists))
    list = method(waited(AsyncFiles.list))
    remove = method(waited(AsyncFiles.remove))
    watch = method(entered_as(Watch, AsyncFiles.watch))
