"""A command's output on disk: its start and its latest part, for any number of readers.

The spool is a directory of segments. Each is named by its cursor, the count of output bytes before
it, and holds records of a header and data. Past the cap the second-oldest segment goes, unless a
reader still needs it: then the command waits, as it would on a full pipe.
"""

import asyncio
import bisect
import contextlib
import itertools
import logging
import math
import os
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pinfold.host.linux.files import closing_fd
from pinfold.model.execution import Output, Stream
from pinfold.model.units import MIB

log = logging.getLogger(__name__)

SEGMENT_BYTES = 8 * MIB
MAX_SEGMENTS = 8
RECONNECT_GRACE_S = 10
_JOINED_BYTES = MIB // 4
_READ_BYTES = MIB + 4096
"""More than the largest record."""
_RECORDS_PER_READ = 256
_MOST_PARTS = 256
_RECORD = struct.Struct("<BIQ")
"""The stream, the length of the data, and where to attach to the guest after it."""


class Chunk(NamedTuple):
    stream: Stream
    data: bytes | memoryview
    cursor: int
    """Where to read on from."""


class Dropped(NamedTuple):
    size: int
    cursor: int


@dataclass(slots=True)
class _Segment:
    start: int
    file_bytes: int


@dataclass(slots=True, eq=False)
class _Hold:
    cursor: int
    until: float


class Spool:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        """Files whose names start with a letter may be put here, and go when the output does."""
        self._segments: list[_Segment] = []
        self._holds: set[_Hold] = set()
        self._changed = asyncio.Event()
        self._torn = False
        self.cursor = 0
        self.attach_offset = 0
        self.finished = False

    @classmethod
    def load(cls, directory: Path, *, final_cursor: int | None = None) -> "Spool":
        """One that was written earlier, up to its last whole record.

        Finding that means reading a segment, which knowing its `final_cursor` spares.
        """
        spool = cls(directory)
        with contextlib.suppress(FileNotFoundError):
            found = (_Segment(int(p.name), p.stat().st_size) for p in directory.glob("[0-9]*"))
            spool._segments = sorted(found, key=lambda segment: segment.start)
        spool.cursor = final_cursor or 0
        while final_cursor is None and spool._segments and not spool.attach_offset:
            last = spool._segments[-1]
            spool.cursor, last.file_bytes = last.start, 0
            for _, data, end in _records(spool._path(last).read_bytes()):
                spool.cursor += len(data)
                spool.attach_offset = end
                last.file_bytes += _RECORD.size + len(data)
            if not last.file_bytes:
                spool._segments.pop()
        return spool

    @property
    def disk_bytes(self) -> int:
        return sum(segment.file_bytes for segment in self._segments)

    @property
    def written_at(self) -> int | None:
        """When the latest output came, in milliseconds."""
        with contextlib.suppress(IndexError, FileNotFoundError):
            return self._path(self._segments[-1]).stat().st_mtime_ns // 1_000_000
        return None

    async def reaches(self, cursor: int) -> bool:
        """Wait until there is that much output. False if it ends first."""
        while self.cursor < cursor and not self.finished:
            await self._change(math.inf)
        return not self.finished

    async def append(self, outputs: Sequence[Output]) -> None:
        """Output that the disk refuses is dropped, and readers are told so."""
        if self._torn or not self._segments or self._segments[-1].file_bytes >= SEGMENT_BYTES:
            await self._add_segment()
        segment = self._segments[-1]
        parts = _as_records(outputs)
        size = sum(map(len, parts))
        try:
            if not segment.file_bytes:
                self.directory.mkdir(parents=True, exist_ok=True)
            with closing_fd(os.open(self._path(segment), os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
                self._torn = os.pwritev(fd, parts, segment.file_bytes) < size
        except OSError as error:
            if not self._torn:
                log.warning("dropping a command's output: %s", error)
            self._torn = True
        if not self._torn:
            segment.file_bytes += size
        self.cursor += sum(len(output.data) for output in outputs)
        self._changed.set()

    def finish(self) -> None:
        self.finished = True
        self._changed.set()

    def reader(self, cursor: int = 0, *, patience_s: float = math.inf) -> "SpoolReader":
        """The command waits for it, but only `patience_s` since it last read. Close it."""
        return SpoolReader(self, cursor, patience_s)

    def expect_reader(self, cursor: int = 0) -> None:
        """Drop nothing for a while: a reader was cut off, and may come back."""
        self._holds = {hold for hold in self._holds if hold.until > time.monotonic()}
        self._holds.add(_Hold(cursor, time.monotonic() + RECONNECT_GRACE_S))

    def stop_waiting(self, *, for_absent_only: bool) -> None:
        soon = time.monotonic() + RECONNECT_GRACE_S
        self._holds = {hold for hold in self._holds if for_absent_only and hold.until > soon}
        self._changed.set()

    async def _add_segment(self) -> None:
        if self._segments and not self._segments[-1].file_bytes:
            self._path(self._segments.pop()).unlink(missing_ok=True)
        if len(self._segments) >= MAX_SEGMENTS:
            while (wait := self._held_for(self._segments[2].start)) > 0:
                await self._change(wait)
            self._path(self._segments.pop(1)).unlink(missing_ok=True)
        self._segments.append(_Segment(self.cursor, 0))

    def _held_for(self, cursor: int) -> float:
        """The seconds for which some reader may yet want what lies before `cursor`."""
        until = max((hold.until for hold in self._holds if hold.cursor < cursor), default=0)
        return until - time.monotonic()

    async def _change(self, timeout: float) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(timeout) else timeout):
                await self._changed.wait()

    def _path(self, segment: _Segment) -> Path:
        return self.directory / str(segment.start)


class SpoolReader:
    def __init__(self, spool: Spool, cursor: int, patience_s: float) -> None:
        self._spool = spool
        self._patience_s = patience_s
        self._hold = _Hold(min(cursor, spool.cursor), time.monotonic() + patience_s)
        # The next record to look at: its segment, its place in that file, and its cursor.
        self._place: tuple[_Segment, int, int] | None = None
        # It may be the one that was expected.
        spool.stop_waiting(for_absent_only=True)
        spool._holds.add(self._hold)

    @property
    def cursor(self) -> int:
        return self._hold.cursor

    @property
    def at_end(self) -> bool:
        return self._spool.finished and self.cursor >= self._spool.cursor

    async def wait(self, timeout: float) -> None:
        """Until there is more to read, the output has ended, or `timeout` seconds have passed."""
        deadline = time.monotonic() + timeout
        while self.cursor >= self._spool.cursor and not self._spool.finished:
            if (left := deadline - time.monotonic()) <= 0:
                return
            await self._spool._change(left)

    def read(self) -> list[Chunk | Dropped]:
        """Some of what is there now; nothing only if this reader has caught up."""
        self._hold.until = time.monotonic() + self._patience_s
        found: list[Chunk | Dropped] = []
        while not found and self.cursor < self._spool.cursor:
            found = self._read_block()
        if found:
            self._hold.cursor = found[-1].cursor
            self._spool._changed.set()
        return found

    def close(self, *, cut_off: bool = True) -> None:
        """Twice is fine: the first call counts."""
        spool = self._spool
        if cut_off and self._hold in spool._holds and not spool.finished:
            # What was sent last may not have arrived, so it may come back for a little earlier.
            spool.expect_reader(0)
        spool._holds.discard(self._hold)
        spool._changed.set()

    def _read_block(self) -> list[Chunk | Dropped]:
        segments = self._spool._segments
        following = bisect.bisect_right(segments, self.cursor, key=lambda each: each.start)
        records = list(self._next_records(segments[following - 1])) if following else []
        if not records:
            resume = segments[following].start if following < len(segments) else self._spool.cursor
            return [Dropped(resume - self.cursor, resume)]
        return [
            Chunk(stream, data[max(0, len(data) - (end - self.cursor)) :], end)
            for stream, data, end in records
            if end > self.cursor
        ]

    def _next_records(self, segment: _Segment) -> Iterator[Chunk]:
        if not self._place or self._place[0] is not segment:
            self._place = segment, 0, segment.start
        _, offset, cursor = self._place
        try:
            with closing_fd(os.open(self._spool._path(segment), os.O_RDONLY)) as fd:
                block = os.pread(fd, min(_READ_BYTES, segment.file_bytes - offset), offset)
        except FileNotFoundError:
            return
        for stream, data, _ in itertools.islice(_records(block), _RECORDS_PER_READ):
            offset += _RECORD.size + len(data)
            cursor += len(data)
            self._place = segment, offset, cursor
            yield Chunk(stream, data, cursor)


def _as_records(outputs: Sequence[Output]) -> list[bytes]:
    """Neighbours of one stream share a record, since each record costs every reader time."""
    parts: list[bytes] = []
    header_at, length, stream = 0, 0, None
    for output in outputs:
        if output.stream != stream or length + len(output.data) > _JOINED_BYTES:
            header_at, length, stream = len(parts), 0, output.stream
            parts.append(b"")
        length += len(output.data)
        parts[header_at] = _RECORD.pack(output.stream, length, output.end)
        parts.append(output.data)
    return parts if len(parts) <= _MOST_PARTS else [b"".join(parts)]


def _records(block: bytes) -> Iterator[tuple[Stream, memoryview, int]]:
    view, offset = memoryview(block), 0
    while offset + _RECORD.size <= len(block):
        stream, length, end = _RECORD.unpack_from(block, offset)
        offset += _RECORD.size + length
        # After a crash of the machine, a file's end may be missing or all zeroes.
        if offset > len(block) or stream not in (Stream.STDOUT, Stream.STDERR):
            return
        yield Stream(stream), view[offset - length : offset], end
