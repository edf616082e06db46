"""A command's output as a response: text in ndjson, or exact bytes in frames."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Iterable
from itertools import groupby

from starlette.requests import Request

from pinfold.control.command import CommandHandle
from pinfold.control.fairness import Pace
from pinfold.control.spool import Chunk, Dropped, SpoolReader
from pinfold.model import frames
from pinfold.model.execution import Stream as OutputStream
from pinfold.model.frames import FrameKind
from pinfold.model.records import Command
from pinfold.model.units import format_size
from pinfold.server import present
from pinfold.server.streaming import NDJSON, Stream

_KEEP_ALIVE_S = 15


class _Frames:
    media_type = frames.CONTENT_TYPE

    def command(self, record: Command, cursor: int) -> bytes:
        return self._record({"command": present.command(record)}, cursor)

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

    def last_words(self, record: Command) -> bytes:
        return b""

    def _record(self, document: object, cursor: int) -> bytes:
        payload = present.encode(document)
        return frames.HEADER.pack(FrameKind.RECORD, cursor, len(payload)) + payload


class _Text:
    media_type = NDJSON

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder(errors="replace") for stream in OutputStream}

    def command(self, record: Command, cursor: int) -> bytes:
        return present.encode({"command": present.command(record)}) + b"\n"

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

    def last_words(self, record: Command) -> bytes:
        lines = [self._line(s, each.decode(b"", final=True)) for s, each in self._decoders.items()]
        # Vercel's clients drop exitReason, and a bare 137 says nothing of why.
        limited = record.reason and record.reason.code in ("out_of_memory", "process_limit")
        if record.reason and limited and record.exit_code:
            lines.append(self._notice(record.reason.message))
        return b"".join(lines)

    def _notice(self, text: str) -> bytes:
        return self._line(OutputStream.STDERR, f"pinfold: {text}\n")

    def _line(self, stream: OutputStream, text: str) -> bytes:
        return (
            present.encode({"stream": stream.name.lower(), "data": text}) + b"\n" if text else b""
        )


def waited(request: Request, command: CommandHandle, *, logs: bool) -> Stream:
    """The command, its output if that is wanted, and the command again once it has exited."""
    form = _form(request)
    started = Command(*(getattr(command.record, name) for name in _FIELDS_AT_START))
    first = form.command(started, 0)
    if not logs:
        return Stream(_exit_only(form, command), form.media_type, first=first)
    reader = command.spool.reader()
    chunks = _output(request, form, command, reader, follow=True, closing_record=True)
    return Stream(chunks, form.media_type, first=first, on_end=reader.close)


def logs(request: Request, command: CommandHandle, reader: SpoolReader, *, follow: bool) -> Stream:
    form = _form(request)
    # Vercel's clients take anything but output here as fatal.
    chunks = _output(
        request, form, command, reader, follow=follow, closing_record=isinstance(form, _Frames)
    )
    return Stream(chunks, form.media_type, on_end=reader.close)


_FIELDS_AT_START = ("id", "sandbox_id", "session_id", "argv", "cwd", "started_at")


def _form(request: Request) -> _Frames | _Text:
    return _Frames() if frames.CONTENT_TYPE in request.headers.get("accept", "") else _Text()


async def _output(
    request: Request,
    form: _Frames | _Text,
    command: CommandHandle,
    reader: SpoolReader,
    *,
    follow: bool,
    closing_record: bool,
) -> AsyncGenerator[bytes]:
    pace = Pace(request.app.state.plane.fairness, command.record.session_id)
    stop_at = None if follow else command.spool.cursor
    while not reader.at_end and (stop_at is None or reader.cursor < stop_at):
        await reader.wait(_KEEP_ALIVE_S)
        if pieces := reader.read():
            yield (chunk := form.output(pieces))
            # With a quick client nothing above ever waits, and other requests would starve.
            await asyncio.sleep(0)
            await pace.after_chunk(len(chunk))
        elif not reader.at_end:
            yield form.keep_alive(reader.cursor)
    reader.close(cut_off=False)
    ending = form.last_words(command.record) if reader.at_end else b""
    yield ending + (form.command(command.record, reader.cursor) if closing_record else b"")


async def _exit_only(form: _Frames | _Text, command: CommandHandle) -> AsyncGenerator[bytes]:
    while command.record.exit_code is None:
        try:
            await asyncio.wait_for(command.wait(), _KEEP_ALIVE_S)
        except TimeoutError:
            yield form.keep_alive(0)
    yield form.command(command.record, 0)
