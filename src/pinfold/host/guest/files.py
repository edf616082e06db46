"""File calls are carried out inside the sandbox, each by an applet of the guest."""

import asyncio
import contextlib
import errno
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from stat import S_IFREG
from typing import get_args

from pinfold.host.guest import wire
from pinfold.host.guest.channel import Channel, InputClosedError
from pinfold.host.guest.link import Guest, session_ended
from pinfold.model.errors import (
    InvalidRequestError,
    NotFoundError,
    PinfoldError,
    StorageFullError,
    TooLargeError,
)
from pinfold.model.io.streams import ChunkReader, batched
from pinfold.model.machine.execution import (
    ChangeKind,
    EtcFiles,
    Exit,
    FileChange,
    FileEntry,
    Identity,
    Program,
    Stream,
    TreePiece,
)

MAX_PATH_BYTES = 4095
MAX_LISTED_ENTRIES = 100_000
MAX_LISTED_CHARACTERS = 8 << 20
_BATCH_BYTES = 64 << 10
MAX_CHANGES_PER_S = 10_000
"""A watch is read no faster than this, so that a sandbox cannot take the server's time with it."""
_CHANGES_AT_ONCE = 256
_CHANGE_KINDS: tuple[ChangeKind | None, ...] = (None, *get_args(ChangeKind))
_WATCH_LIMITS = {
    "ENOSPC": "It has more directories than the sandbox can watch. Exclude some, or end other "
    "watches.",
    "EMFILE": "The sandbox has too many watches. End some, or the programs that watch files there.",
}
_ADVICE = {
    errno.ENXIO: "Not a regular file",
    errno.ESTALE: "It shrank while it was being read",
    errno.EACCES: "Permission denied (a file call has only the rights of its user)",
}


class _KilledError(InvalidRequestError):
    """An applet was killed before it could finish its file call."""

    default_code = "file_error"


class _UnknownAppletError(InvalidRequestError):
    """The guest lacks an applet, because it has been running since before an upgrade."""


@dataclass(frozen=True, slots=True)
class Files:
    """Reads and changes a sandbox's files with the rights of `identity`. Paths are absolute."""

    guest: Guest
    identity: Identity
    durable: bool = False
    """Whether a change must be on disk before the call returns."""

    async def read(self, path: str) -> AsyncGenerator[bytes]:
        """Yield a file's bytes. An empty first chunk signals that the file was opened."""
        async with self._output("read", path) as reader:
            await _read_entry(reader)
            yield b""
            while chunk := await reader.read_some(wire.MAX_EVENT_BYTES):
                yield chunk

    async def stat(self, path: str, *, follow: bool) -> FileEntry:
        async with self._output("stat", path, follow) as reader:
            return await _read_entry(reader)

    async def entries(self, path: str) -> list[FileEntry]:
        entries: list[FileEntry] = []
        characters = 0
        async with self._output("list", path) as reader:
            while not await reader.at_end():
                entries.append(entry := await _read_entry(reader))
                characters += len(entry.name) + len(entry.target)
                if len(entries) > MAX_LISTED_ENTRIES or characters > MAX_LISTED_CHARACTERS:
                    raise TooLargeError(
                        f"path: {path!r} has over {MAX_LISTED_ENTRIES:,} entries, or over 8M of "
                        "names. List it with a command such as find."
                    )
        return entries

    async def pack(self, path: str) -> AsyncGenerator[TreePiece]:
        async with self._output("pack", path) as reader:
            while not await reader.at_end():
                yield (entry := await _read_entry(reader))
                if entry.has_content:
                    async for chunk in reader.stream(entry.size):
                        yield chunk

    async def pack_layer(self) -> AsyncGenerator[bytes]:
        """Yield what a microVM has changed in its image, as a layer's archive."""
        async with self._output("layer") as reader:
            while chunk := await reader.read_some(wire.MAX_EVENT_BYTES):
                yield chunk

    async def watch(
        self, path: str, *, recursive: bool, exclude: Iterable[str], duration_ms: int | None
    ) -> AsyncGenerator[list[FileChange]]:
        """Yield a directory's changes in batches. The first comes once the watch is in place.

        An empty batch comes every few seconds while nothing happens.
        """
        duration = str(duration_ms or 0)
        try:
            async with self._output("watch", path, recursive, duration, *exclude) as reader:
                while not await reader.at_end():
                    batch = [await _read_change(reader)]
                    while reader.has_buffered and len(batch) < _CHANGES_AT_ONCE:
                        batch.append(await _read_change(reader))
                    yield [change for change in batch if change]
                    await asyncio.sleep(len(batch) / MAX_CHANGES_PER_S)
        except PinfoldError as error:
            if advice := _WATCH_LIMITS.get(error.details.get("errno", "")):
                raise TooLargeError(f"{path!r}: {advice}", code="watch_limit") from None
            raise

    async def unpack(self, path: str, pieces: AsyncIterable[TreePiece]) -> None:
        """Write a tree under `path`. A failure keeps the files that had arrived whole."""
        async with self._applet("unpack", path, self.durable, stdin=True) as channel:
            finishing = asyncio.create_task(self._follow_upload(channel, begun := asyncio.Event()))
            try:
                await begun.wait()
                # If it closes its input, the applet has failed and will say why.
                with contextlib.suppress(InputClosedError):
                    async for batch in batched(_encode(pieces), _BATCH_BYTES):
                        await channel.write(batch)
            except PinfoldError:
                # Let the applet clean up before the error reaches the caller.
                channel.end_input()
                await asyncio.wait([finishing], timeout=5)
                raise
            else:
                await finishing
            finally:
                finishing.cancel()
                await asyncio.gather(finishing, return_exceptions=True)

    async def _follow_upload(self, channel: Channel, begun: asyncio.Event) -> None:
        async with self.guest.uploads.running(channel.number) as note_paused:
            begun.set()
            async for _ in _stdout(channel):
                note_paused()

    async def mkdir(self, path: str, *, parents: bool) -> None:
        await self._call("mkdir", path, parents, self.durable)

    async def remove(self, path: str, *, recursive: bool) -> None:
        await self._call("remove", path, recursive, self.durable)

    async def prepare(
        self, *, user: str, cwd: str, extras: EtcFiles, public_cas: Callable[[], bytes]
    ) -> None:
        """Fit /etc to this session, and make the working directory if it is missing."""
        if await self.guest.prepare(user, cwd, extras):
            return

        async def bundle() -> AsyncIterator[TreePiece]:
            content = public_cas()
            yield FileEntry(extras.bundle.lstrip("/"), S_IFREG | 0o644, len(content))
            yield content

        # As in the guest, a sandbox whose files are broken must still start.
        with contextlib.suppress(InvalidRequestError, NotFoundError, StorageFullError):
            await self.unpack("/", bundle())
            await self.guest.prepare(user, cwd, extras)

    async def claim(self, path: str, *, user: str) -> None:
        """Give a directory to `user`, unless it belongs to another account that is not root."""
        await self._call("claim", path, user)

    @contextlib.asynccontextmanager
    async def locked(self, path: str) -> AsyncIterator[None]:
        """Hold an `fcntl` lock on a file during the block."""
        async with self._output("lock", path) as said:
            await said.read(1)
            yield

    async def make_home(self, path: str, *, uid: int, gid: int) -> bool:
        """Make a home directory and say whether it is new. One that the user owns is kept."""
        async with self._output("home", path, str(uid), str(gid)) as said:
            return not await said.at_end()

    async def share(self, path: str, *, uid: int, writers: int, readers: int) -> None:
        """Give a directory to two groups, with what it holds and whatever is made in it later."""
        await self._call("share", path, str(uid), str(writers), str(readers))

    async def withdraw(self, path: str, *, user: str, heir: int, gids: Iterable[int]) -> bool:
        """Revoke a user's write access to a group's directory. Return False on too old a guest.

        `heir` gets the user's files there, and the user's processes with a revoked gid are killed.
        """
        try:
            await self._call("withdraw", path, user, str(heir), *map(str, gids))
        except _UnknownAppletError:
            return False
        return True

    async def end_processes(self) -> None:
        """Kill all processes that belong to this user."""
        await self._call("end")

    async def _call(self, *arguments: str | bool) -> None:
        async with self._applet(*arguments) as channel:
            async for _ in _stdout(channel):
                pass

    @contextlib.asynccontextmanager
    async def _output(self, *arguments: str | bool) -> AsyncIterator[ChunkReader]:
        async with (
            self._applet(*arguments) as channel,
            contextlib.aclosing(_stdout(channel)) as out,
        ):
            try:
                yield ChunkReader(out)
            except EOFError:
                raise _file_error("The file call's answer was cut short.") from None

    @contextlib.asynccontextmanager
    async def _applet(self, *arguments: str | bool, stdin: bool = False) -> AsyncIterator[Channel]:
        words = [str(int(each)) if isinstance(each, bool) else each for each in arguments]
        program = Program(["pinfold-guest", *words], self.identity, "/", {}, stdin=stdin)
        channel = await self.guest.run_applet(program)
        try:
            yield channel
        except _KilledError:
            if self.guest.terminating:
                raise session_ended() from None
            raise
        finally:
            channel.release()


async def _stdout(channel: Channel) -> AsyncGenerator[bytes]:
    """Yield an applet's output, and then raise its failure if it had one."""
    complaint = b""
    async for event in channel.events():
        if isinstance(event, Exit):
            if event.code:
                raise _explain(event, os.fsdecode(complaint))
        elif event.stream == Stream.STDOUT:
            yield bytes(event.data)
        else:
            complaint = (complaint + event.data)[: 2 * MAX_PATH_BYTES]


async def _read_entry(reader: ChunkReader) -> FileEntry:
    fields = wire.ENTRY.unpack(await reader.read(wire.ENTRY.size))
    mode, uid, gid, name_length, target_length, _, size, mtime_ns = fields
    if max(name_length, target_length) > MAX_PATH_BYTES + 1:
        raise _file_error("The file call's answer made no sense.")
    text = await reader.read(name_length + target_length)
    name, target = os.fsdecode(text[:name_length]), os.fsdecode(text[name_length:])
    return FileEntry(name, mode & 0xFFFF, size, mtime_ns, target, uid, gid)


async def _read_change(reader: ChunkReader) -> FileChange | None:
    number, is_directory, length, old_length = wire.CHANGE.unpack(
        await reader.read(wire.CHANGE.size)
    )
    if number >= len(_CHANGE_KINDS) or max(length, old_length) > MAX_PATH_BYTES:
        raise _file_error("The file call's answer made no sense.")
    text = await reader.read(length + old_length)
    path, old_path = os.fsdecode(text[:length]), os.fsdecode(text[length:])
    if path.startswith("/") or old_path.startswith("/") or "/../" in f"/{path}/{old_path}/":
        raise _file_error("The file call's answer made no sense.")
    kind = _CHANGE_KINDS[number]
    return kind and FileChange(kind, path or ".", is_directory, old_path or None)


async def _encode(pieces: AsyncIterable[TreePiece]) -> AsyncIterator[bytes]:
    async for piece in pieces:
        yield wire.upload_entry(piece) if isinstance(piece, FileEntry) else piece
    yield wire.END_OF_UPLOAD


def _file_error(message: str) -> PinfoldError:
    return InvalidRequestError(message, code="file_error")


def _explain(end: Exit, complaint: str) -> PinfoldError:
    if end.code == 2:
        return _UnknownAppletError("The session is too old for this. Stop it, then resume it.")
    text, _, path = complaint.partition(" ")
    number = int(text) if text.isascii() and text.isdigit() and len(text) < 4 else 0
    if number not in errno.errorcode:
        cause = (end.cause or f"exit code {end.code}").replace("_", " ")
        return _KilledError(f"The file call was killed inside the sandbox: {cause}.")
    message = f"{path!r}: {_ADVICE.get(number, os.strerror(number))}."
    details = {"errno": errno.errorcode[number]}
    if number == errno.ENOENT:
        return NotFoundError(message, details=details)
    if number in (errno.ENOSPC, errno.EDQUOT):
        return StorageFullError(f"{message} Delete files there to make room.", details=details)
    return InvalidRequestError(message, code="file_error", details=details)
