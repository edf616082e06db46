"""A reader takes a command's output from its spool, from any cursor on."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from pinfold.control.commands.spool import Spool
from pinfold.control.commands.spool_holds import Hold
from pinfold.control.commands.spool_segments import RECORD, Segment, headers
from pinfold.host.linux.files import closing_fd
from pinfold.model.io.streams import FileRange
from pinfold.model.machine.execution import Stream
from pinfold.model.units import KIB

_STALLED_AFTER_S = 10
_LEAST_RANGE_BYTES = 64 * KIB
_RECORDS_PER_READ = 256
_SKIMMED_BYTES = 16 * KIB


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


class SpoolReader:
    """Reads a spool in order. Reading advances an unnamed hold; a named one needs `confirm`."""

    def __init__(self, spool: Spool, hold: Hold, *, returning: bool = True) -> None:
        """Start at the hold's cursor. The caller must call `close`."""
        hold.cursor = min(hold.cursor, spool.cursor)
        self._spool = spool
        self.hold = spool.holds.add(hold, returning=returning)
        self.cursor = int(self.hold.cursor)
        # This locates the next record: its segment, its place in that file, and its cursor.
        self._place: tuple[Segment, int, int] | None = None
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
            if segment := self._spool.segment_at(self.cursor)[0]:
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

    def _place_in(self, segment: Segment) -> tuple[int, int]:
        """Return where the next record starts in the segment's file, and its cursor."""
        return self._place[1:] if self._place and self._place[0] is segment else (0, segment.start)

    def _find_large(self, fd: int, segment: Segment, most: int) -> StoredChunk | None:
        first, start = self._place_in(segment)
        for stream, length, _ in headers(os.pread(fd, RECORD.size, first)):
            done, after = self.cursor - start, first + RECORD.size + length
            size = min(length - done, most)
            if size >= _LEAST_RANGE_BYTES and after <= segment.file_bytes:
                if done + size == length:
                    self._place = segment, after, start + length
                self._advance(self.cursor + size)
                data = FileRange(fd, first + RECORD.size + done, size)
                return StoredChunk(stream, data, self.cursor)
        return None

    def _read_block(self, most: int, end: int) -> list[Chunk | Dropped]:
        segment, next_start = self._spool.segment_at(self.cursor)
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
        self, fd: int, segment: Segment, most: int, end: int
    ) -> list[Chunk | Dropped] | None:
        """Read the next chunks from one segment, or return None if it has no more."""
        first, start = self._place_in(segment)
        # What lies before the cursor is wanted only for its headers.
        wanted = most if start == self.cursor else min(most, _SKIMMED_BYTES)
        # After a crash of the machine, the record before may have run past the file's end.
        size = min(wanted + RECORD.size, max(segment.file_bytes - first, 0))
        block = memoryview(os.pread(fd, size, first))
        chunks: list[Chunk | Dropped] = []
        offset = 0
        for count, (stream, length, _) in enumerate(headers(block)):
            offset += RECORD.size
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
