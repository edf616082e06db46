"""A command's output is streamed from its spool, as text in ndjson or as exact bytes in frames."""

import asyncio
import codecs
import math
import secrets
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from pinfold.control.commands.command import CommandHandle
from pinfold.control.commands.fairness import Pace
from pinfold.control.commands.spool import Chunk, Dropped, SpoolReader
from pinfold.control.commands.spool_holds import Hold
from pinfold.model import records
from pinfold.model.machine.execution import Stream as OutputStream
from pinfold.model.protocol import frames
from pinfold.model.protocol.frames import FrameKind
from pinfold.model.units import KIB, MIB, format_size
from pinfold.server.api.commands.shape import Command
from pinfold.server.routing.answers import encode
from pinfold.server.routing.call import CallContext
from pinfold.server.routing.routes import NDJSON
from pinfold.server.routing.streaming import Stream, while_connected

_STALLED_READER_S = 60
"""How long a reader of the logs that has stalled may hold a command up."""
_KEEP_ALIVE_S = 15
_CONFIRMATIONS_PER_CAP = 2
_UNCONFIRMED_BYTES = 64 * KIB
"""This much output leaves the server as it is written, so it is not worth a request to confirm."""

Daemons = Literal["skip", "replay", "follow"]
"""What a reader gets of the output that comes after the command's exit."""


@dataclass(frozen=True, slots=True)
class FollowOptions:
    """These options say how a client follows a command, or waits for its exit."""

    name: str | None = None
    """A client with a name confirms what it has received, and may come back for the rest."""
    keeps_alive: bool = False


def may_keep_alive(call: CallContext) -> bool:
    """Return whether waiting may extend the session: only for a token that may do so outright."""
    return call.caller.user is None and not call.caller.read_only


def admit_follower(
    call: CallContext, sandbox_id: str, command_id: str | None = None
) -> Callable[[], None]:
    """Count the caller against the limits on followers, and return what ends that."""
    return call.plane.followers.admit(sandbox_id, command_id, call.caller.user)


class _Frames:
    """This encodes output as binary frames, whose cursors let a client resume."""

    media_type = frames.CONTENT_TYPE
    small_read, large_read = 64 * KIB, MIB

    def command(self, record: records.Command, cursor: int, *, confirm: bool = False) -> bytes:
        asking = {"confirm": True} if confirm else {}
        return self._record({"command": Command.of(record), **asking}, cursor)

    def confirm(self, cursor: int) -> bytes:
        return self._record({"confirm": True}, cursor)

    def output(self, pieces: Iterable[Chunk | Dropped]) -> bytes:
        parts: list[bytes | memoryview] = []
        for piece in pieces:
            if isinstance(piece, Dropped):
                parts.append(self._record({"dropped": piece.size}, piece.cursor))
            else:
                parts += frames.HEADER.pack(piece.stream, piece.cursor, len(piece.data)), piece.data
        return b"".join(parts)

    def keep_alive(self, cursor: int) -> bytes:
        return self._record({}, cursor)

    def _record(self, document: object, cursor: int) -> bytes:
        payload = encode(document)
        return frames.HEADER.pack(FrameKind.RECORD, cursor, len(payload)) + payload


class _Text:
    """This encodes output as lines of JSON, which is what Vercel's clients read."""

    media_type = NDJSON
    small_read, large_read = 16 * KIB, 256 * KIB
    """Reads are smaller than for frames, since JSON may take six bytes for one."""

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder(errors="replace") for stream in OutputStream}

    def command(self, record: records.Command, cursor: int) -> bytes:
        return encode({"command": Command.of(record)}) + b"\n"

    def output(self, pieces: Iterable[Chunk | Dropped]) -> bytes:
        lines = []
        for stream, run in groupby(pieces, lambda p: p.stream if isinstance(p, Chunk) else None):
            if stream is None:
                size = format_size(sum(piece.size for piece in run if isinstance(piece, Dropped)))
                lines.append(self._notice(f"{size} of output is no longer kept."))
            else:
                data = b"".join(piece.data for piece in run if isinstance(piece, Chunk))
                lines.append(self._line(stream, self._decoders[stream].decode(data)))
        return b"".join(lines)

    def keep_alive(self, cursor: int) -> bytes:
        return b'{"stream":"stdout","data":""}\n'

    def flush(self, record: records.Command) -> bytes:
        lines = [self._line(s, each.decode(b"", final=True)) for s, each in self._decoders.items()]
        # Vercel's clients drop exitReason, and a bare 137 says nothing of why.
        limited = record.reason and record.reason.code in ("out_of_memory", "process_limit")
        if record.reason and limited and record.exit_code:
            lines.append(self._notice(record.reason.message))
        return b"".join(lines)

    def _notice(self, text: str) -> bytes:
        return self._line(OutputStream.STDERR, f"pinfold: {text}\n")

    def _line(self, stream: OutputStream, text: str) -> bytes:
        return encode({"stream": stream.name.lower(), "data": text}) + b"\n" if text else b""


def waited(
    call: CallContext,
    command: CommandHandle,
    options: FollowOptions,
    *,
    logs: bool,
    on_end: Callable[[], None],
) -> Stream:
    """Stream the command, its output if `logs` is set, and the command again once it exits."""
    form = _form(call)
    started = records.Command(*(getattr(command.record, name) for name in _FIELDS_AT_START))
    first = form.command(started, 0)
    if not logs:
        chunks = _exit_only(form, command, options)
        return Stream(chunks, form.media_type, first=first, on_end=on_end)
    stream = _SpoolStream(call, form, command, _hold(form, options, 0, math.inf), on_end)
    chunks = stream.chunks(lambda: command.spool.exit_cursor, closing_record=True)
    return Stream(chunks, form.media_type, first=first, on_end=stream.close)


def logs(
    call: CallContext,
    command: CommandHandle,
    options: FollowOptions,
    *,
    cursor: int,
    follow: bool,
    daemons: Daemons,
) -> Stream:
    """Stream a command's output from `cursor` on."""
    form, spool = _form(call), command.spool
    so_far = spool.cursor

    def end() -> int | None:
        if daemons == "skip" and spool.exit_cursor is not None:
            return spool.exit_cursor if follow else min(spool.exit_cursor, so_far)
        if not follow:
            return so_far
        if daemons == "follow":
            return spool.cursor if spool.finished else None
        return None if spool.exit_cursor is None else max(spool.exit_cursor, so_far)

    on_end = admit_follower(call, command.record.sandbox_id, command.record.id)
    hold = _hold(form, options, cursor, _STALLED_READER_S)
    stream = _SpoolStream(call, form, command, hold, on_end)
    # Vercel's clients take anything but output here as fatal.
    chunks = stream.chunks(end, closing_record=isinstance(form, _Frames))
    return Stream(chunks, form.media_type, on_end=stream.close)


async def wait_for_exit(call: CallContext, command: CommandHandle, options: FollowOptions) -> None:
    if command.record.exit_code is not None:
        return
    on_end = admit_follower(call, command.record.sandbox_id, command.record.id)
    hold = command.spool.holds.add(_waiting_hold(options), returning=False)
    try:
        await while_connected(call.request.receive, command.wait())
    except asyncio.CancelledError:
        # The server is shutting down, and the next one must know that someone waits.
        if hold.name:
            command.spool.holds.leave(hold, unaware=True)
        raise
    finally:
        if not hold.absent:
            command.spool.holds.remove(hold)
        on_end()


_FIELDS_AT_START = ("id", "sandbox_id", "session_id", "argv", "cwd", "started_at")


def _form(call: CallContext) -> _Frames | _Text:
    return _Frames() if frames.CONTENT_TYPE in call.request.headers.get("accept", "") else _Text()


def _hold(form: _Frames | _Text, options: FollowOptions, cursor: int, patience_s: float) -> Hold:
    """Make a reader's hold on the spool. Text has no cursors, so its reader cannot be named."""
    name = options.name if isinstance(form, _Frames) else None
    return Hold(cursor, patience_s, name, options.keeps_alive)


def _waiting_hold(options: FollowOptions) -> Hold:
    """Make a hold that keeps no output. If it keeps the session alive, it outlasts a restart."""
    name = secrets.token_hex(8) if options.keeps_alive else None
    return Hold(math.inf, 0, name, options.keeps_alive)


class _SpoolStream:
    """A spool stream reads the spool for one response, at a pace that is fair to others."""

    def __init__(
        self,
        call: CallContext,
        form: _Frames | _Text,
        command: CommandHandle,
        hold: Hold,
        on_end: Callable[[], None],
    ) -> None:
        self._form = form
        self._command = command
        self._spool = command.spool
        self._followers = call.plane.followers
        self._pace = Pace(call.plane.fairness, command.record.session_id)
        self._reader: SpoolReader = command.spool.reader(hold)
        self._on_end = on_end
        self._asked_at = self._reader.cursor
        self._chunk_bytes = 0

    async def chunks(
        self, end: Callable[[], int | None], *, closing_record: bool
    ) -> AsyncGenerator[bytes]:
        """Yield the output up to the cursor that `end` gives, once that is known."""
        form, reader, spool = self._form, self._reader, self._spool
        sandbox_id = self._command.record.sandbox_id

        def is_done() -> bool:
            return (last := end()) is not None and reader.cursor >= last

        def has_more() -> bool:
            return reader.cursor < spool.cursor or is_done() or self._should_ask()

        while not is_done():
            await spool.until(has_more, _KEEP_ALIVE_S)
            if self._should_ask() and isinstance(form, _Frames):
                self._asked_at = reader.cursor
                yield form.confirm(reader.cursor)
            elif not has_more():
                yield form.keep_alive(reader.cursor)
            elif not is_done():
                is_behind = spool.cursor - reader.cursor > form.small_read
                if is_behind and self._followers.take_large_buffer(sandbox_id):
                    try:
                        yield self._next_chunk(form.large_read, end())
                        yield b""  # Sending this waits until the connection has taken it.
                    finally:
                        self._followers.return_large_buffer(sandbox_id)
                else:
                    yield self._next_chunk(form.small_read, end())
                # With a quick client nothing above ever waits, and other requests would starve.
                await asyncio.sleep(0)
                await self._pace.after_chunk(self._chunk_bytes)
        yield self._last_chunk(closing_record=closing_record)
        reader.close()

    def close(self) -> None:
        self._reader.close(cut_off=True)
        self._on_end()

    def _next_chunk(self, most: int, end: int | None) -> bytes:
        chunk = self._form.output(self._reader.read(most, end=end))
        self._chunk_bytes = len(chunk)
        return chunk

    def _last_chunk(self, *, closing_record: bool) -> bytes:
        form, reader, record = self._form, self._reader, self._command.record
        if isinstance(form, _Frames):
            confirm = (
                bool(reader.hold.name) and reader.cursor - reader.hold.cursor > _UNCONFIRMED_BYTES
            )
            if confirm:
                reader.close(unconfirmed=True)
            return form.command(record, reader.cursor, confirm=confirm)
        ending = form.flush(record) if reader.at_end else b""
        return ending + (form.command(record, reader.cursor) if closing_record else b"")

    def _should_ask(self) -> bool:
        """Return whether the client is to confirm what it has, so that the spool may drop that."""
        hold, cursor = self._reader.hold, self._reader.cursor
        if not hold.name or cursor == self._asked_at:
            return False
        is_awaited = hold.pressed and cursor == self._spool.cursor
        return (
            is_awaited or cursor - self._asked_at >= self._spool.cap_bytes // _CONFIRMATIONS_PER_CAP
        )


async def _exit_only(
    form: _Frames | _Text, command: CommandHandle, options: FollowOptions
) -> AsyncGenerator[bytes]:
    hold = command.spool.holds.add(_waiting_hold(options), returning=False)
    try:
        while command.record.exit_code is None:
            try:
                await asyncio.wait_for(command.wait(), _KEEP_ALIVE_S)
            except TimeoutError:
                yield form.keep_alive(0)
    finally:
        command.spool.holds.remove(hold)
    yield form.command(command.record, 0)
