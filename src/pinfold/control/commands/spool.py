"""The spool keeps the start and the latest part of a command's output on disk, for all readers.

The spool is a directory of segments. Each is named by its cursor, the count of output bytes before
it, and holds records of a header and data. Past the cap, the second-oldest is deleted, unless a
reader still needs it: then the command waits, as it would on a full pipe.
"""

import asyncio
import bisect
import contextlib
import logging
import math
import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from pinfold.control.commands.spool_holds import Hold, Holds, write_note
from pinfold.host.linux.files import closing_fd
from pinfold.model.io.streams import FileRange
from pinfold.model.machine.execution import Output, Stream
from pinfold.model.units import KIB, MIB

log = logging.getLogger(__name__)

SEGMENT_BYTES = 8 * MIB
MAX_SEGMENTS = 8
HURRIED_FACTOR = 4
"""A spool may hold this many times its cap for a stalled reader, to let its command exit."""
CHECKPOINT = "screen"
"""The name of a terminal's saved screen, the only file beside the segments big enough to count."""
_LINGERED = "lingered"
_RETRY_S = 0.5
_STALLED_AFTER_S = 10
_JOINED_BYTES = MIB
_LEAST_RANGE_BYTES = 64 * KIB
_RECORDS_PER_READ = 256
_SKIMMED_BYTES = 16 * KIB
_MOST_PARTS = 256
_RECORD = struct.Struct("<BIQ")
"""A record's header has the stream, the data's length, and where to attach to the guest next."""
_Parts = list[bytes | bytearray | memoryview]


class Chunk(NamedTuple):
    """A chunk is a piece of output as a reader gets it."""

    stream: Stream
    data: bytes | memoryview
    cursor: int
    """The position in the output at which the next read starts."""


class StoredChunk(NamedTuple):
    """A stored chunk is one that has been found in its segment, but not read."""

    stream: Stream
    data: FileRange
    cursor: int


class Dropped(NamedTuple):
    """This marker tells a reader that `size` bytes before `cursor` are no longer kept."""

    size: int
    cursor: int


@dataclass(slots=True)
class _Segment:
    """A segment is one file of a spool, which holds the output from the cursor `start` on."""

    start: int
    path: Path
    file_bytes: int = 0


class Budget(Protocol):
    """A budget decides whether a spool may grow. A sandbox's `OutputBudget` is one."""

    def admit(self, spool: "Spool", size: int) -> bool: ...

    def admits_checkpoint(self, spool: "Spool", size: int) -> bool: ...


class Spool:
    """Appends one command's output to its segments, and drops old ones that no reader needs."""

    def __init__(self, directory: Path, budget: Budget | None = None) -> None:
        self._budget = budget
        self.directory = directory
        """The spool's directory. Other files in it start with a letter, and are deleted with it."""
        self._changed = asyncio.Event()
        self.holds = Holds(directory, self._changed.set)
        self.cursor = 0
        self.attach_offset = 0
        self.exit_cursor: int | None = None
        """The cursor at which the command exited. What follows is from its daemons."""
        self.lingered = False
        self.finished = False
        self.checkpoint_bytes = 0
        self.appended_at = time.monotonic()

        # The sandbox's budget adjusts these two.
        self.segment_bytes = SEGMENT_BYTES
        self.cap_bytes = MAX_SEGMENTS * SEGMENT_BYTES

        self._segments: list[_Segment] = []
        self._file_bytes = 0
        self._hurried_until = -math.inf
        self._never_waits = self._refused = self._torn = False

    @classmethod
    def load(
        cls, directory: Path, budget: Budget | None = None, *, exit_cursor: int | None = None
    ) -> "Spool":
        """Open a spool that was written earlier, up to its last whole record.

        Finding that record reads a segment, unless the output is known to end at `exit_cursor`.
        """
        spool = cls(directory, budget)
        with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
            for entry in entries:
                if entry.name.isdecimal():
                    size = entry.stat().st_size
                    spool._segments.append(_Segment(int(entry.name), Path(entry.path), size))
                elif entry.name == CHECKPOINT:
                    spool.checkpoint_bytes = entry.stat().st_size
                spool.lingered |= entry.name == _LINGERED
        spool._segments.sort(key=lambda segment: segment.start)
        if exit_cursor is None or spool.lingered:
            spool._find_end()
        spool.exit_cursor = exit_cursor
        spool.cursor = max(spool.cursor, exit_cursor or 0)
        spool._file_bytes = sum(segment.file_bytes for segment in spool._segments)
        return spool

    @property
    def disk_bytes(self) -> int:
        return self._file_bytes + self.checkpoint_bytes

    @property
    def is_empty(self) -> bool:
        return self._file_bytes <= _RECORD.size

    @property
    def hurried(self) -> bool:
        return time.monotonic() < self._hurried_until

    @property
    def written_at(self) -> int | None:
        """Return the time of the latest output in milliseconds, or None if there is none."""
        with contextlib.suppress(IndexError, FileNotFoundError):
            return self._segments[-1].path.stat().st_mtime_ns // 1_000_000
        return None

    async def until(self, ready: Callable[[], bool], timeout: float = math.inf) -> None:
        """Wait until `ready()` or the timeout, rechecking when the output or its holds change."""
        deadline = time.monotonic() + timeout
        while not ready() and (left := deadline - time.monotonic()) > 0:
            await self._change(left)

    async def append(self, outputs: Sequence[Output]) -> None:
        """Append output, waiting until its readers, its sandbox's budget and the disk leave room.

        Output is lost only if a write fails while the command is being ended. Readers see the gap.
        """
        size = sum(len(output.data) for output in outputs)
        parts = _as_records(outputs)
        while True:
            if size > self.segment_bytes and (half := len(outputs) // 2):
                await self.append(outputs[:half])
                await self.append(outputs[half:])
                return
            if self._make_room(sum(map(len, parts))) or self._never_waits:
                written = self._write(parts, new_segment=self._needs_segment())
                if written or self.hurried:
                    break
            await self._change(_RETRY_S)
        self._torn = not written
        self.cursor += size
        self.attach_offset, self.appended_at = outputs[-1].end, time.monotonic()
        self._changed.set()

    def mark_exit(self, *, lingers: bool = False) -> None:
        """Note that the command has exited. If it `lingers`, more may be appended."""
        self.exit_cursor = self.cursor
        self.lingered, self.finished = lingers, not lingers
        if lingers:
            write_note(self.directory / _LINGERED, {})
        self._changed.set()

    def finish(self) -> None:
        self.finished = True
        self._changed.set()

    def hurry(self, seconds: float = math.inf) -> None:
        """Raise the spool's cap for `seconds`, so that a stalled reader cannot block an exit."""
        self._hurried_until = max(self._hurried_until, time.monotonic() + seconds)
        self._changed.set()

    def stop_waiting(self) -> None:
        """Accept further output without waiting. The guest is gone, so at most 1 MiB remains."""
        self._never_waits = True
        self.hurry()

    def reader(self, hold: Hold, *, returning: bool = True) -> "SpoolReader":
        """Return a reader that starts at the hold's cursor. The caller must close it."""
        hold.cursor = min(hold.cursor, self.cursor)
        return SpoolReader(self, self.holds.add(hold, returning=returning))

    def drop_segment(self) -> bool:
        """Delete the least useful segment. Return False if it must stay, as for a reader."""
        if self.is_empty:
            return False
        index = self._next_to_drop()
        segment, end = self._segments[index], self._end_of(index)
        if self.holds.block(end):
            return False
        # A restarted server learns from the last record where to carry on.
        if segment is self._segments[-1] and not self.finished:
            marker = _RECORD.pack(Stream.STDOUT, 0, self.attach_offset)
            if not self._write([marker], new_segment=True):
                return False
        self._segments.pop(index).path.unlink(missing_ok=True)
        self._file_bytes -= segment.file_bytes
        return True

    def admits_checkpoint(self, size: int) -> bool:
        return not self._budget or self._budget.admits_checkpoint(self, size)

    def drop_checkpoint(self) -> None:
        (self.directory / CHECKPOINT).unlink(missing_ok=True)
        self.checkpoint_bytes = 0

    def press_readers(self) -> None:
        """Ask the readers that hold the next segment due for deletion to advance past it."""
        if not self.is_empty:
            self.holds.press(self._end_of(self._next_to_drop()))

    def _next_to_drop(self) -> int:
        return int(len(self._segments) > 2 and self._segments[0].start == 0)

    def _end_of(self, index: int) -> int:
        return self._segments[index + 1].start if index + 1 < len(self._segments) else self.cursor

    def _needs_segment(self) -> bool:
        last = self._segments[-1] if self._segments else None
        return last is None or self._torn or last.file_bytes >= self.segment_bytes

    def _make_room(self, size: int) -> bool:
        while self._needs_segment() and self._file_bytes >= self.cap_bytes:
            if not self.drop_segment():
                self.press_readers()
                if not self.hurried or self._file_bytes >= HURRIED_FACTOR * self.cap_bytes:
                    return False
                break
        return not self._budget or self._budget.admit(self, size)

    def _write(self, parts: _Parts, *, new_segment: bool) -> bool:
        """Write records, or return False if the disk refuses. A retry overwrites any fragment."""
        if self._segments and self._segments[-1].start == self.cursor:
            new_segment = False
        if new_segment:
            segment = _Segment(self.cursor, self.directory / str(self.cursor))
        else:
            segment = self._segments[-1]
        size = sum(map(len, parts))
        try:
            if new_segment:
                self.directory.mkdir(parents=True, exist_ok=True)
            with closing_fd(os.open(segment.path, os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
                if os.pwritev(fd, parts, segment.file_bytes) < size:
                    raise OSError("only a part was written")
        except OSError as error:
            if not self._refused:
                log.warning("the disk refuses the output of %s: %s", self.directory.name, error)
            self._refused = True
            return False
        if new_segment:
            self._segments.append(segment)
        segment.file_bytes += size
        self._file_bytes += size
        self._refused = False
        return True

    def _find_end(self) -> None:
        while self._segments:
            last = self._segments[-1]
            self.cursor, last.file_bytes = last.start, 0
            block = last.path.read_bytes()
            for _, length, end in _headers(block):
                if last.file_bytes + _RECORD.size + length <= len(block):
                    self.cursor += length
                    self.attach_offset = end
                    last.file_bytes += _RECORD.size + length
            if last.file_bytes:
                return
            self._segments.pop().path.unlink()

    async def _change(self, timeout: float) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(timeout) else timeout):
                await self._changed.wait()


class SpoolReader:
    """Reads a spool in order. Reading advances an unnamed hold; a named one needs `confirm`."""

    def __init__(self, spool: Spool, hold: Hold) -> None:
        self._spool = spool
        self.hold = hold
        self.cursor = int(hold.cursor)
        # This locates the next record: its segment, its place in that file, and its cursor.
        self._place: tuple[_Segment, int, int] | None = None
        self._closed = False

    @property
    def at_end(self) -> bool:
        """Return whether the reader has read up to the command's exit."""
        return self._spool.exit_cursor is not None and self.cursor >= self._spool.exit_cursor

    async def wait(self, timeout: float) -> None:
        """Wait until there is more to read, the command has exited, or `timeout` seconds pass."""
        await self._spool.until(lambda: self.cursor < self._spool.cursor or self.at_end, timeout)

    def read(self, most: int, *, end: int | None = None) -> list[Chunk | Dropped]:
        """Return up to `most` bytes before `end`. The list is empty only if none are left."""
        end = self._spool.cursor if end is None else min(end, self._spool.cursor)
        found: list[Chunk | Dropped] = []
        while not found and self.cursor < end:
            found = self._read_block(most, end)
        if found:
            self._advance(found[-1].cursor)
        return found

    @contextlib.contextmanager
    def stored(self, most: int, *, end: int | None = None) -> Iterator[StoredChunk | None]:
        """Take the next bytes without reading them. Their file stays open during the block.

        Give None, and take nothing, unless a large record comes next. Then `read` is the way on.
        """
        with contextlib.ExitStack() as files:
            chunk = None
            if segment := self._segment()[0]:
                with contextlib.suppress(FileNotFoundError):
                    fd = files.enter_context(closing_fd(os.open(segment.path, os.O_RDONLY)))
                    most = most if end is None else min(most, end - self.cursor)
                    chunk = self._find_large(fd, segment, most)
            yield chunk

    def close(self, *, cut_off: bool = False, unconfirmed: bool = False) -> None:
        """End the hold, unless its reader may yet come back. Only the first call counts."""
        if self._closed:
            return
        spool, self._closed = self._spool, True
        if unconfirmed or (cut_off and (self.hold.name or not spool.finished)):
            idle_s = time.monotonic() - self.hold.active_at
            stalled = self.cursor < spool.cursor and idle_s > _STALLED_AFTER_S
            spool.holds.leave(self.hold, unaware=unconfirmed or stalled)
        else:
            spool.holds.remove(self.hold)

    def _advance(self, cursor: int) -> None:
        self.cursor = cursor
        self._spool.holds.move(self.hold, 0 if self.hold.name else cursor)

    def _segment(self) -> tuple[_Segment | None, int]:
        """Return the last segment that starts by the cursor, and where the next one starts."""
        segments = self._spool._segments
        following = bisect.bisect_right(segments, self.cursor, key=lambda each: each.start)
        next_start = segments[following].start if following < len(segments) else self._spool.cursor
        return segments[following - 1] if following else None, next_start

    def _place_in(self, segment: _Segment) -> tuple[int, int]:
        """Return where the next record starts in the segment's file, and its cursor."""
        return self._place[1:] if self._place and self._place[0] is segment else (0, segment.start)

    def _find_large(self, fd: int, segment: _Segment, most: int) -> StoredChunk | None:
        first, start = self._place_in(segment)
        for stream, length, _ in _headers(os.pread(fd, _RECORD.size, first)):
            done, after = self.cursor - start, first + _RECORD.size + length
            size = min(length - done, most)
            if size >= _LEAST_RANGE_BYTES and after <= segment.file_bytes:
                if done + size == length:
                    self._place = segment, after, start + length
                self._advance(self.cursor + size)
                data = FileRange(fd, first + _RECORD.size + done, size)
                return StoredChunk(stream, data, self.cursor)
        return None

    def _read_block(self, most: int, end: int) -> list[Chunk | Dropped]:
        segment, next_start = self._segment()
        if segment:
            with (
                contextlib.suppress(FileNotFoundError),
                closing_fd(os.open(segment.path, os.O_RDONLY)) as fd,
            ):
                if (chunks := self._read_records(fd, segment, most, end)) is not None:
                    return chunks
        resume = min(next_start, end)
        return [Dropped(resume - self.cursor, resume)]

    def _read_records(
        self, fd: int, segment: _Segment, most: int, end: int
    ) -> list[Chunk | Dropped] | None:
        """Read the next chunks from one segment, or return None if it has no more."""
        first, start = self._place_in(segment)
        # What lies before the cursor is wanted only for its headers.
        wanted = most if start == self.cursor else min(most, _SKIMMED_BYTES)
        # After a crash of the machine, the record before may have run past the file's end.
        size = min(wanted + _RECORD.size, max(segment.file_bytes - first, 0))
        block = memoryview(os.pread(fd, size, first))
        chunks: list[Chunk | Dropped] = []
        offset = 0
        for count, (stream, length, _) in enumerate(_headers(block)):
            offset += _RECORD.size
            begin, stop = max(self.cursor - start, 0), min(end - start, length)
            if count == _RECORDS_PER_READ or (chunks and offset + stop > len(block)):
                break
            if begin < stop:
                data: bytes | memoryview = block[offset + begin : offset + stop]
                if offset + stop > len(block):
                    data = os.pread(fd, min(most, stop - begin), first + offset + begin)
                if not data:
                    return None
                chunks.append(Chunk(stream, data, start + begin + len(data)))
                if begin + len(data) < length:
                    break
            elif start >= end:
                break
            offset, start = offset + length, start + length
            self._place = segment, first + offset, start
        return chunks if offset else None


def _as_records(outputs: Sequence[Output]) -> _Parts:
    """Pack outputs as records, joining neighbours of one stream, since each record costs time."""
    parts: _Parts = []
    header_at, length, stream = 0, 0, None
    for output in outputs:
        if output.stream != stream or length + len(output.data) > _JOINED_BYTES:
            header_at, length, stream = len(parts), 0, output.stream
            parts.append(b"")
        length += len(output.data)
        parts[header_at] = _RECORD.pack(output.stream, length, output.end)
        parts.append(output.data)
    return parts if len(parts) <= _MOST_PARTS else [b"".join(parts)]


def _headers(block: bytes | memoryview) -> Iterator[tuple[Stream, int, int]]:
    """Yield the header of each record that begins in `block`. The last one's data may not fit."""
    offset = 0
    while offset + _RECORD.size <= len(block):
        stream, length, end = _RECORD.unpack_from(block, offset)
        # After a crash of the machine, a file's end may be missing or all zeroes.
        if stream not in (Stream.STDOUT, Stream.STDERR):
            return
        yield Stream(stream), length, end
        offset += _RECORD.size + length
