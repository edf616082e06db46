"""A command's output is streamed from its spool, as text in ndjson or as exact bytes in frames."""

import asyncio
import codecs
import contextlib
import math
import secrets
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from signal import SIGSYS
from typing import Literal

from pinfold.control.commands.command import CommandHandle, paused_error
from pinfold.control.commands.fairness import Pace
from pinfold.control.commands.spool_holds import Hold
from pinfold.control.commands.spool_reader import Chunk, Dropped, SpoolReader, StoredChunk
from pinfold.model import records
from pinfold.model.errors import PinfoldError, SandboxPausedError, error_body
from pinfold.model.machine.execution import Stream as OutputStream
from pinfold.model.protocol import frames
from pinfold.model.protocol.frames import FrameKind
from pinfold.model.units import KIB, MIB, format_size
from pinfold.server.routing.answers import Reader, Reason, Shape, encode
from pinfold.server.routing.bulk import Parts
from pinfold.server.routing.call import CallContext
from pinfold.server.routing.routes import NDJSON
from pinfold.server.routing.streaming import Stream, while_connected

_STALLED_READER_S = 60
"""How long a reader of the logs that has stalled may hold a command up."""
_KEEP_ALIVE_S = 15
_CONFIRMATIONS_PER_CAP = 2
_UNCONFIRMED_BYTES = 64 * KIB
"""The most output that needs no confirmation, since this much is sent without being buffered."""

_new_decoder = partial(codecs.getincrementaldecoder("utf-8"), errors="replace")

Daemons = Literal["skip", "replay", "follow"]
"""What a reader gets of the output that comes after the command's exit."""


class Command(Shape[records.Command]):
    """A command is a program that was started in a session."""

    read = Reader[records.Command]()
    id: str
    name: str = read(lambda c: c.argv[0])
    args: list[str] = read(lambda c: c.argv[1:])
    """Its arguments. Past 65,536 characters they are cut short, and the last one says so."""
    cwd: str
    session_id: str
    started_at: int
    exit_code: int | None
    """The command's exit code, which is null while it runs."""
    duration_ms: int | None
    exit_reason: Reason | None = read(lambda c: Reason.maybe(c.reason))
    """Why Pinfold or the kernel ended it: the code is `timeout`, `out_of_memory`, `process_limit`,
    `needs_microvm` or `session_ended`."""
    user: str | None
    """Whom it runs as, unless that is the image's user."""
    service: str | None
    """The service that it is a run of, if any."""


def may_keep_alive(call: CallContext) -> bool:
    """Return whether waiting may extend the session: only if the token may extend it directly."""
    return call.caller.user is None and not call.caller.read_only


def admit_follower(
    call: CallContext, sandbox_id: str, command_id: str | None = None
) -> Callable[[], None]:
    """Count the caller against the limits on followers, and return a function that uncounts it."""
    return call.plane.followers.admit(sandbox_id, command_id, call.caller.user)


class _Frames:
    """Encodes output as binary frames, whose cursors let a client resume."""

    media_type = frames.CONTENT_TYPE
    small_read, large_read = 64 * KIB, MIB

    def command(self, record: records.Command, cursor: int, *, confirm: bool = False) -> bytes:
        asking = {"confirm": True} if confirm else {}
        return self._record({"command": Command.of(record), **asking}, cursor)

    def error(self, error: PinfoldError, cursor: int) -> bytes:
        return self._record({"error": {"status": error.status, **error_body(error)}}, cursor)

    def confirm(self, cursor: int) -> bytes:
        return self._record({"confirm": True}, cursor)

    def output(self, pieces: Iterable[Chunk | StoredChunk | Dropped]) -> Parts:
        parts: Parts = []
        for piece in pieces:
            if isinstance(piece, Dropped):
                parts.append(self._record({"dropped": piece.size}, piece.cursor))
            else:
                parts += frames.HEADER.pack(piece.stream, piece.cursor, len(piece.data)), piece.data
        return parts

    def keep_alive(self, cursor: int) -> bytes:
        return self._record({}, cursor)

    def _record(self, document: object, cursor: int) -> bytes:
        payload = encode(document)
        return frames.HEADER.pack(FrameKind.RECORD, cursor, len(payload)) + payload


class _Text:
    """Encodes output as lines of JSON, which is what Vercel's clients read."""

    media_type = NDJSON
    small_read, large_read = 16 * KIB, 256 * KIB
    """The sizes of reads: smaller than for frames, since JSON may take six bytes for one."""

    def __init__(self) -> None:
        self._decoders: dict[OutputStream, codecs.IncrementalDecoder] = defaultdict(_new_decoder)

    def command(self, record: records.Command, cursor: int) -> bytes:
        return encode({"command": Command.of(record)}) + b"\n"

    def output(self, pieces: Iterable[Chunk | Dropped]) -> Parts:
        lines: Parts = []
        for stream, run in groupby(pieces, lambda p: p.stream if isinstance(p, Chunk) else None):
            if stream is None:
                size = format_size(sum(piece.size for piece in run if isinstance(piece, Dropped)))
                lines.append(self._notice(f"{size} of output is no longer kept."))
            else:
                data = b"".join(piece.data for piece in run if isinstance(piece, Chunk))
                lines.append(self._line(stream, self._decoders[stream].decode(data)))
        return lines

    def keep_alive(self, cursor: int) -> bytes:
        return b'{"stream":"stdout","data":""}\n'

    def error(self, error: PinfoldError, cursor: int) -> bytes:
        return encode({"stream": "error", "data": error_body(error)}) + b"\n"

    def flush(self, record: records.Command) -> bytes:
        lines = [self._line(s, each.decode(b"", final=True)) for s, each in self._decoders.items()]
        # Vercel's clients drop exitReason, and a bare 137 or 159 says nothing of why.
        limited = record.reason and record.reason.code in ("out_of_memory", "process_limit")
        if record.reason and record.exit_code and (limited or record.exit_code == 128 + SIGSYS):
            lines.append(self._notice(record.reason.message))
        return b"".join(lines)

    def _notice(self, text: str) -> bytes:
        return self._line(OutputStream.STDERR, f"pinfold: {text}\n")

    def _line(self, stream: OutputStream, text: str) -> bytes:
        return encode({"stream": stream.name.lower(), "data": text}) + b"\n" if text else b""


class CommandFollower:
    """A follower is one request that waits for a command's exit, or streams its output.

    A follower with a `name` confirms what it has received, and may come back for the rest.
    """

    def __init__(
        self, call: CallContext, command: CommandHandle, name: str | None, keep_alive: bool
    ) -> None:
        wants_frames = frames.CONTENT_TYPE in call.request.headers.get("accept", "")
        self._call = call
        self._command = command
        self._spool = command.spool
        self._form = _Frames() if wants_frames else _Text()
        self._name = name if wants_frames else None  # Text has no cursors to confirm.
        self._keeps_alive = keep_alive and may_keep_alive(call)
        self._chunk_bytes = 0

    def stream_run(self, *, logs: bool, on_end: Callable[[], None]) -> Stream:
        """Stream the command, its output if `logs` is set, and the command again once it exits."""
        now = self._command.record
        started = records.Command(
            now.id, now.sandbox_id, now.session_id, now.argv, now.cwd, now.started_at
        )
        first = self._form.command(started, 0)
        if not logs:
            return Stream(self._exit_only(), self._form.media_type, first=first, on_end=on_end)
        reader = SpoolReader(self._spool, Hold(0, math.inf, self._name, self._keeps_alive))
        chunks = self._chunks(reader, lambda: self._spool.exit_cursor, closing_record=True)
        return self._stream(reader, chunks, on_end, first)

    def stream_logs(self, cursor: int, *, follow: bool, daemons: Daemons) -> Stream:
        """Stream the command's output from `cursor` on."""
        spool, so_far = self._spool, self._spool.cursor

        def end() -> int | None:
            if daemons == "skip" and spool.exit_cursor is not None:
                return spool.exit_cursor if follow else min(spool.exit_cursor, so_far)
            if not follow:
                return so_far
            if daemons == "follow":
                return spool.cursor if spool.finished else None
            return None if spool.exit_cursor is None else max(spool.exit_cursor, so_far)

        on_end = self._admit()
        reader = SpoolReader(spool, Hold(cursor, _STALLED_READER_S, self._name, self._keeps_alive))
        # Vercel's clients take anything but output here as fatal.
        chunks = self._chunks(reader, end, closing_record=isinstance(self._form, _Frames))
        return self._stream(reader, chunks, on_end)

    async def wait_for_exit(self) -> None:
        if self._command.record.exit_code is not None:
            return
        on_end = self._admit()
        hold = self._hold_for_exit()
        try:
            await while_connected(self._call.request.receive, self._command.wait())
        except asyncio.CancelledError:
            # The server is shutting down, and the next one must know that someone waits.
            if hold.name:
                self._spool.holds.leave(hold, unaware=True)
            raise
        finally:
            if not hold.absent:
                self._spool.holds.remove(hold)
            on_end()

    def _admit(self) -> Callable[[], None]:
        return admit_follower(self._call, self._command.record.sandbox_id, self._command.record.id)

    def _hold_for_exit(self) -> Hold:
        """Add a hold that pins no output. One that keeps the session alive survives a restart."""
        name = secrets.token_hex(8) if self._keeps_alive else None
        return self._spool.holds.add(Hold(math.inf, 0, name, self._keeps_alive), returning=False)

    def _stream(
        self,
        reader: SpoolReader,
        chunks: AsyncGenerator[bytes | Parts],
        on_end: Callable[[], None],
        first: bytes = b"",
    ) -> Stream:
        def close() -> None:
            reader.close(cut_off=True)
            on_end()

        return Stream(chunks, self._form.media_type, first=first, on_end=close)

    async def _exit_only(self) -> AsyncGenerator[bytes]:
        hold = self._hold_for_exit()
        try:
            while self._command.record.exit_code is None:
                try:
                    await asyncio.wait_for(self._command.wait(), _KEEP_ALIVE_S)
                except TimeoutError:
                    yield self._form.keep_alive(0)
            last = self._form.command(self._command.record, 0)
        except SandboxPausedError as error:
            last = self._form.error(error, 0)
        finally:
            self._spool.holds.remove(hold)
        yield last

    async def _chunks(
        self, reader: SpoolReader, end: Callable[[], int | None], *, closing_record: bool
    ) -> AsyncGenerator[bytes | Parts]:
        """Yield the output up to the cursor that `end` gives, at a pace that is fair to others."""
        form, spool, followers = self._form, self._spool, self._call.plane.followers
        sandbox_id, asked_at = self._command.record.sandbox_id, reader.cursor
        pace = Pace(self._call.plane.fairness, self._command.record.session_id)

        def is_done() -> bool:
            return (last := end()) is not None and reader.cursor >= last

        def should_ask() -> bool:
            """Return whether the client should confirm its output, so the spool can drop it."""
            if not self._name or reader.cursor == asked_at:
                return False
            is_awaited = reader.hold.pressed and reader.cursor == spool.cursor
            is_due = reader.cursor - asked_at >= spool.cap_bytes // _CONFIRMATIONS_PER_CAP
            return is_awaited or is_due

        def has_more() -> bool:
            return reader.cursor < spool.cursor or is_done() or should_ask()

        while not is_done():
            await spool.until(has_more, _KEEP_ALIVE_S)
            if should_ask() and isinstance(form, _Frames):
                asked_at = reader.cursor
                yield form.confirm(reader.cursor)
            elif not has_more():
                yield form.keep_alive(reader.cursor)
            elif not is_done():
                is_behind = spool.cursor - reader.cursor > form.small_read
                if is_behind and followers.take_large_buffer(sandbox_id):
                    try:
                        with self._large_chunk(reader, end()) as chunk:
                            yield chunk
                        yield b""  # Sending this waits until the connection has taken it.
                    finally:
                        followers.return_large_buffer(sandbox_id)
                else:
                    yield self._next_chunk(reader, form.small_read, end())
                # With a quick client nothing above ever waits, and other requests would starve.
                if not is_done():
                    await asyncio.sleep(0)
                    await pace.after_chunk(self._chunk_bytes)
        yield self._last_chunk(reader, closing_record=closing_record)
        reader.close()

    def _next_chunk(self, reader: SpoolReader, most: int, end: int | None) -> Parts:
        chunk = self._form.output(reader.read(most, end=end))
        self._chunk_bytes = sum(map(len, chunk))
        return chunk

    @contextlib.contextmanager
    def _large_chunk(self, reader: SpoolReader, end: int | None) -> Iterator[Parts]:
        """Give the next chunk, which may refer to a file that is open only during the block."""
        if isinstance(form := self._form, _Frames):
            with reader.stored(form.large_read, end=end) as stored:
                if stored:
                    self._chunk_bytes = len(stored.data)
                    yield form.output([stored])
                    return
        yield self._next_chunk(reader, form.large_read, end)

    def _last_chunk(self, reader: SpoolReader, *, closing_record: bool) -> bytes:
        form, record = self._form, self._command.record
        if self._command.is_paused and record.exit_code is None:
            return form.error(paused_error(record), reader.cursor)
        if isinstance(form, _Frames):
            confirm = bool(self._name) and reader.cursor - reader.hold.cursor > _UNCONFIRMED_BYTES
            if confirm:
                reader.close(unconfirmed=True)
            return form.command(record, reader.cursor, confirm=confirm)
        ending = form.flush(record) if reader.at_end else b""
        return ending + (form.command(record, reader.cursor) if closing_record else b"")
