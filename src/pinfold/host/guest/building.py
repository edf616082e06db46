"""Calls the applets that carry out a Dockerfile's steps. guest/applets/build has the other end."""

import asyncio
import contextlib
import errno
import os
import stat
import struct
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pinfold.host.guest.channel import Channel, InputClosedError
from pinfold.host.guest.link import Guest
from pinfold.model.errors import (
    InvalidRequestError,
    NotFoundError,
    PinfoldError,
    StorageFullError,
    TooLargeError,
)
from pinfold.model.machine.execution import ROOT, Exit, Output, Program, Stream
from pinfold.model.units import MIB, format_size

PARCEL = struct.Struct("<IIIIIIQQqq")
END_OF_PARCELS = bytes(PARCEL.size)
LOOSE, UNPACKED = 1, 4
MAX_ANSWER_BYTES = 64 * MIB
_MAX_COMPLAINT_BYTES = 8192
_ADVICE = {
    errno.ESRCH: "No such user or group in the image's /etc/passwd and /etc/group",
    errno.EXDEV: "No image holds files in /dev, /proc or /sys. Pick another place",
    errno.ERANGE: "Its owner's number is too high for a sandbox. Pick one with --chown",
    errno.EISDIR: "A directory is in the way of a file",
    errno.ENOTDIR: "A file is in the way of a directory",
}


class Order(NamedTuple):
    """An order asks for one path of an origin, under a name below the destination."""

    letters: str
    """`f` follows a last symlink and `r` recurses. With `l` the file may become the destination,
    and with `p` a directory that is there already stays as it is."""
    path: str
    name: str


@dataclass(frozen=True, slots=True)
class Placement:
    """A placement says where files go, and which owner and mode they get instead of their own."""

    destination: str
    """An absolute path, which ends with a slash if it must be a directory."""
    owner: str = ""
    mode: str = ""
    link: bool = False
    staging: bool = False
    """Whether the files go below /dev, where they are in no layer."""

    @property
    def words(self) -> tuple[str, ...]:
        return self.destination, self.owner, self.mode, "l" * self.link + "s" * self.staging


def parcel(
    name: str,
    mode: int,
    content: bytes = b"",
    *,
    uid: int = 0,
    gid: int = 0,
    flags: int = 0,
    seconds: int = 0,
) -> bytes:
    """Encode a file or directory for `place`. A `mode` without a type is a regular file's."""
    encoded, mode = os.fsencode(name), mode if stat.S_IFMT(mode) else mode | stat.S_IFREG
    fields = mode, uid, gid, flags, len(encoded), 0, 0, len(content), seconds, 0
    return PARCEL.pack(*fields) + encoded + content


async def survey(guest: Guest, origin: str, path: str, depth: int = 0) -> list[str]:
    """List a path and what lies below it. Each item is `d`, `f` or `o` for the type, and a path.

    The first path is where `path` leads in the sandbox. The others are relative to that.
    """
    return await call_applet(guest, "survey", origin, path, str(depth))


def gather(guest: Guest, origin: str, orders: Iterable[Order]) -> AsyncGenerator[bytes]:
    """Stream the parcels that `orders` ask for, with their end. Close it to stop early."""
    return _output(guest, ["gather", origin], _once(_encode(orders)))


async def place(guest: Guest, placement: Placement, parcels: AsyncIterable[bytes] | bytes) -> None:
    """Write a stream of parcels. Given as bytes, they need no end."""
    stream = _once(parcels + END_OF_PARCELS) if isinstance(parcels, bytes) else parcels
    await call_applet(guest, "place", *placement.words, stdin=stream)


async def copy(guest: Guest, origin: str, orders: Iterable[Order], placement: Placement) -> None:
    """Gather and place within one sandbox, so that the server never handles the bytes."""
    await call_applet(guest, "copy", *placement.words, origin, stdin=_once(_encode(orders)))


def run(
    guest: Guest,
    program: Program,
    hostname: str,
    stdin: AsyncIterable[bytes] | None = None,
    *,
    cas: str = "",
) -> AsyncGenerator[Output | Exit]:
    """Run a program as Docker's RUN does, and yield its events. What it leaves is killed.

    Each JVM that it starts trusts the certificates in the file `cas` until the program ends.
    """
    settings = program.identity.user, program.cwd, hostname, str(int(stdin is not None)), cas
    env = {f"x{name}": value for name, value in program.env.items()} | {"PINFOLD_GUEST": "1"}
    return _events(guest, ["run", *settings, *program.argv], stdin, env)


async def call_applet(
    guest: Guest, *arguments: str | bool, stdin: AsyncIterable[bytes] | None = None
) -> list[str]:
    """Run an applet as root, and return the strings that it answers with."""
    words = [str(int(each)) if isinstance(each, bool) else each for each in arguments]
    answer = bytearray()
    async with contextlib.aclosing(_output(guest, words, stdin)) as chunks:
        async for chunk in chunks:
            answer += chunk
            if len(answer) > MAX_ANSWER_BYTES:
                raise TooLargeError(
                    f"The names to choose from add up to over {format_size(MAX_ANSWER_BYTES)}. "
                    "Name a smaller directory, or do without wildcards and --exclude."
                )
    return os.fsdecode(bytes(answer)).split("\0")[:-1]


async def _output(
    guest: Guest, words: list[str], stdin: AsyncIterable[bytes] | None
) -> AsyncGenerator[bytes]:
    complaint = b""
    async with contextlib.aclosing(_events(guest, words, stdin, {})) as events:
        async for event in events:
            if isinstance(event, Exit):
                if event.code:
                    raise _explain(event, os.fsdecode(complaint))
            elif event.stream == Stream.STDOUT:
                yield bytes(event.data)
            else:
                complaint = (complaint + event.data)[:_MAX_COMPLAINT_BYTES]


async def _events(
    guest: Guest, words: list[str], stdin: AsyncIterable[bytes] | None, env: Mapping[str, str]
) -> AsyncGenerator[Output | Exit]:
    """Yield an applet's events while `stdin` is fed to it. An error of `stdin` comes first."""
    program = Program(["pinfold-guest", *words], ROOT, "/", env, stdin=stdin is not None)
    channel = await guest.run_applet(program)
    feeding = asyncio.create_task(_feed(channel, stdin)) if stdin is not None else None
    try:
        async for event in channel.events():
            if isinstance(event, Exit) and feeding and feeding.done():
                feeding.result()
            yield event
    finally:
        channel.release()
        if feeding:
            feeding.cancel()
            await asyncio.gather(feeding, return_exceptions=True)


async def _feed(channel: Channel, chunks: AsyncIterable[bytes]) -> None:
    try:
        # If it closes its input, the applet has failed and will say why.
        with contextlib.suppress(InputClosedError):
            async for chunk in chunks:
                await channel.write(chunk)
    finally:
        channel.end_input()


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data


def _encode(orders: Iterable[Order]) -> bytes:
    return os.fsencode("".join(f"{word}\0" for order in orders for word in order))


def _explain(end: Exit, complaint: str) -> PinfoldError:
    text, _, path = complaint.partition(" ")
    number = int(text) if text.isascii() and text.isdigit() and len(text) < 4 else 0
    if number not in errno.errorcode:
        cause = (end.cause or f"exit code {end.code}").replace("_", " ")
        return InvalidRequestError(f"The step was killed inside its sandbox: {cause}.")
    message = f"{path!r}: {_ADVICE.get(number, os.strerror(number))}."
    if number in (errno.ENOSPC, errno.EDQUOT):
        return StorageFullError(message)
    return (NotFoundError if number == errno.ENOENT else InvalidRequestError)(message)
