"""The spool keeps the start and the latest part of a command's output on disk, for all readers.

The spool is a directory of segments. Past the cap, the second-oldest is deleted, unless a reader
still needs it: then the command waits, as it would on a full pipe.
"""

import asyncio
import bisect
import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from pinfold.control.commands.spool_holds import Holds, write_note
from pinfold.control.commands.spool_segments import RECORD, Parts, Segment, as_records, headers
from pinfold.host.linux.files import closing_fd
from pinfold.model.machine.execution import Output, Stream
from pinfold.model.units import MIB

log = logging.getLogger(__name__)

SEGMENT_BYTES = 8 * MIB
MAX_SEGMENTS = 8
HURRIED_FACTOR = 4
"""A spool may hold this many times its cap for a stalled reader, to let its command exit."""
CHECKPOINT = "screen"
"""The name of a terminal's saved screen, the only file beside the segments big enough to count."""
_LINGERED = "lingered"
_RETRY_S = 0.5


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

        self._segments: list[Segment] = []
        self._file_bytes = 0
        self._hurried_until = -math.inf
        self._never_waits = self._rotates = self._refused = self._torn = False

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
                    spool._segments.append(Segment(int(entry.name), Path(entry.path), size))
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
        return self._file_bytes <= RECORD.size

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
        parts = as_records(outputs)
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

    def rotate(self, cap_bytes: int) -> None:
        """Make this a log, which keeps `cap_bytes` and waits for no reader, budget or disk."""
        self.cap_bytes, self.segment_bytes = cap_bytes, cap_bytes // MAX_SEGMENTS
        self._budget, self._rotates = None, True
        self.stop_waiting()

    def segment_at(self, cursor: int) -> tuple[Segment | None, int]:
        """Return the last segment that starts by `cursor`, and where the next one starts."""
        index = bisect.bisect_right(self._segments, cursor, key=lambda each: each.start) - 1
        return self._segments[index] if index >= 0 else None, self._end_of(index)

    def drop_segment(self) -> bool:
        """Delete the least useful segment. Return False if it must stay, as for a reader."""
        if self.is_empty:
            return False
        index = self._next_to_drop()
        segment, end = self._segments[index], self._end_of(index)
        if not self._rotates and self.holds.block(end):
            return False
        # A restarted server learns from the last record where to carry on.
        if segment is self._segments[-1] and not self.finished:
            marker = RECORD.pack(Stream.STDOUT, 0, self.attach_offset)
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

    def _write(self, parts: Parts, *, new_segment: bool) -> bool:
        """Write records, or return False if the disk refuses. A retry overwrites any fragment."""
        if self._segments and self._segments[-1].start == self.cursor:
            new_segment = False
        if new_segment:
            segment = Segment(self.cursor, self.directory / str(self.cursor))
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
            for _, length, end in headers(block):
                if last.file_bytes + RECORD.size + length <= len(block):
                    self.cursor += length
                    self.attach_offset = end
                    last.file_bytes += RECORD.size + length
            if last.file_bytes:
                return
            self._segments.pop().path.unlink()

    async def _change(self, timeout: float) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(timeout) else timeout):
                await self._changed.wait()
