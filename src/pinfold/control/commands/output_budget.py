"""The output budget limits a sandbox's output to the part of its disk that its files leave.

Output is dropped to make room for files, so a long log cannot make a write fail. When the room
is used up, old output that no reader still needs is deleted. If there is none, commands block.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pinfold.control.catalog import Catalog
from pinfold.control.commands import spool_holds
from pinfold.control.commands.spool import MAX_SEGMENTS, SEGMENT_BYTES, Spool
from pinfold.model.records import Command
from pinfold.model.units import GIB, KIB, MIB

LEAST_BYTES = 4 * MIB
"""The room that output has even when files fill the disk, so that one can still look and delete."""
_USUAL_SHARE = 0.75
"""The share of the budget that output usually fills. The rest is for new or ending commands."""
_LEAST_SEGMENT_BYTES = 64 * KIB
_FUTILE_FOR_S = 0.1
_LEAST_RUN_BYTES, MAX_RUN_BYTES = 128 * KIB, 8 * MIB
"""The bounds on the output that is kept of a service's run, which is a 128th of the room."""
_SERVICES = ":services"
"""The owner of services' output. Apart from the users', it cannot push their commands' out."""


@dataclass(slots=True)
class _Tracked:
    """This record holds what the budget knows of one command's output."""

    user: str | None
    recorded_bytes: int | None
    """The output's size as the catalog has it, or None until the command has exited."""
    exit_cursor: int | None = None
    spool: Spool | None = None

    @property
    def disk_bytes(self) -> int:
        return self.spool.disk_bytes if self.spool else self.recorded_bytes or 0


class OutputBudget:
    """Shares one sandbox's room for output among its commands, and opens their spools."""

    def __init__(
        self, catalog: Catalog, sandbox_id: str, directory: Path, server_started_at: float
    ) -> None:
        self.limit_bytes = 2**62
        """The room for output. Only a session sets it, since a stopped sandbox prints nothing."""
        self._ceiling_bytes = self.limit_bytes
        """The hard limit. It exceeds `limit_bytes` if files grew while readers held output."""
        self._directory = directory
        self._catalog = catalog
        self.sandbox_id = sandbox_id
        self._server_started_at = server_started_at
        self._open: dict[str, _Tracked] = {}
        """The commands whose spools are being written or read. Each has only one `Spool`."""
        self._closed: dict[str, _Tracked] | None = None
        self._closed_bytes = 0
        self._futile_until = -math.inf

    @property
    def in_use(self) -> bool:
        return bool(self._open)

    @property
    def used_bytes(self) -> int:
        self._load()
        return self.counted_bytes

    @property
    def counted_bytes(self) -> int:
        """Return the output's size. Closed commands count only after `_load` has run."""
        return self._closed_bytes + sum(each.disk_bytes for each in self._open.values())

    def fit(self, disk_bytes: int, files_bytes: int = 0) -> None:
        self.limit_bytes = max(disk_bytes - files_bytes, LEAST_BYTES)
        # What stalled readers hold cannot be dropped, and other commands must still get through.
        needed = min(self._ceiling_bytes, self.counted_bytes + LEAST_BYTES)
        self._ceiling_bytes = max(self.limit_bytes, needed)

    def create(self, command: Command) -> Spool:
        spool = Spool(self._path(command.id), self)
        self._open[command.id] = _Tracked(_owner(command.user, command.service), None, spool=spool)
        return self._fitted(spool, command)

    def open(self, command: Command) -> Spool:
        entry = _Tracked(_owner(command.user, command.service), None)
        if command.exit_code is not None:
            entry.recorded_bytes, entry.exit_cursor = command.spooled_bytes, command.output_bytes
        return self._fitted(self._open_entry(command.id, entry), command)

    def note_recorded(self, command_id: str, disk_bytes: int) -> None:
        if entry := self._open.get(command_id):
            entry.recorded_bytes = disk_bytes

    def unrecorded(self) -> Iterator[tuple[str, int]]:
        """Yield the id and the size of each finished command whose output has grown or shrunk."""
        for command_id, entry in self._open.items():
            if entry.recorded_bytes not in (None, entry.disk_bytes):
                yield command_id, entry.disk_bytes

    def is_needed(self, command_id: str) -> bool:
        """Return whether a finished command has a reader, or a daemon that may print."""
        if (
            command_id not in self._open
            and (self._path(command_id) / spool_holds.NOTE).exists()
            and (entry := self._load().get(command_id))
        ):
            self._open_entry(command_id, entry)
        spool = entry.spool if (entry := self._open.get(command_id)) else None
        return spool is not None and (not spool.finished or bool(spool.holds))

    def forget(self, command_ids: Iterable[str] | None = None) -> None:
        """Stop counting these commands, or all, because their output is about to be deleted."""
        for command_id in [*self._open] if command_ids is None else command_ids:
            if (entry := self._open.pop(command_id, None)) and entry.spool:
                entry.spool.holds.abandon()
            self._take_closed(command_id)

    def close_idle(self) -> bool:
        """Close the spools that nobody uses, and return whether there were any."""
        idle = [
            command_id
            for command_id, entry in self._open.items()
            if entry.recorded_bytes == entry.disk_bytes and not self.is_needed(command_id)
        ]
        for command_id in idle:
            entry = self._open.pop(command_id)
            assert entry.spool
            entry.exit_cursor, entry.spool = entry.spool.exit_cursor, None
            if self._closed is not None:
                self._closed[command_id] = entry
                self._closed_bytes += entry.disk_bytes
        return bool(idle)

    def trim(self) -> None:
        """Delete the output that is over the limit, except what readers still need."""
        # Before `_load`, output is within the history's own cap, so a large limit needs no check.
        if self._closed is not None or self.limit_bytes < 2 * GIB:
            self._free(self.used_bytes - self.limit_bytes, writer=None)

    def admits_checkpoint(self, spool: Spool, size: int) -> bool:
        """Say whether a terminal's screen fits. Being undroppable, screens share a quarter."""
        spools = (each.spool for each in self._open.values())
        others = sum(each.checkpoint_bytes for each in spools if each and each is not spool)
        return others + size <= self.limit_bytes // 4

    @property
    def _small_bytes(self) -> int:
        """Return the size that a command may always print, about a 4,000th of the room."""
        return min(max(self.limit_bytes // 4096, 4 * KIB), 256 * KIB)

    @property
    def _modest_bytes(self) -> int:
        """Return the size up to which the latest outputs stay whole, even if larger ones wait."""
        return self.limit_bytes // 16

    def admit(self, spool: Spool, size: int) -> bool:
        """Delete old output to fit `size` more bytes in a spool, and return whether they fit."""
        if spool.disk_bytes + size <= self._small_bytes:
            return True
        writers = sum(each.recorded_bytes is None for each in self._open.values())
        segment_bytes = self.limit_bytes // (2 * MAX_SEGMENTS * max(writers, 1))
        spool.segment_bytes = min(max(segment_bytes, _LEAST_SEGMENT_BYTES), SEGMENT_BYTES)
        spool.cap_bytes = min(self.limit_bytes // 2, MAX_SEGMENTS * SEGMENT_BYTES)
        usual_bytes = int(self.limit_bytes * _USUAL_SHARE)
        if self._free(self.used_bytes + size - usual_bytes, self._open.get(spool.directory.name)):
            return True
        is_modest = spool.disk_bytes + size <= self._modest_bytes
        if is_modest and self.used_bytes + size <= self._ceiling_bytes:
            return True
        excess = self.used_bytes + size - usual_bytes
        if self._shrink(spool, excess) >= excess:
            return True
        return (spool.is_empty or spool.hurried) and self.used_bytes + size <= self._ceiling_bytes

    def _fitted(self, spool: Spool, command: Command) -> Spool:
        """Give a service's run a small share of its own, so that it never has to wait for room."""
        if command.service:
            spool.rotate(min(max(self.limit_bytes // 128, _LEAST_RUN_BYTES), MAX_RUN_BYTES))
        return spool

    def _free(self, excess: int, writer: _Tracked | None) -> bool:
        if excess <= 0:
            return True
        # Many commands may be waiting, and each would repeat a search that has just failed.
        if time.monotonic() < self._futile_until:
            return False
        for command_id, entry in self._in_order_of_dropping(writer):
            if (excess := excess - self._shrink(self._open_entry(command_id, entry), excess)) <= 0:
                return True
        self._futile_until = time.monotonic() + _FUTILE_FOR_S
        return False

    def _shrink(self, spool: Spool, excess: int) -> int:
        before = spool.disk_bytes
        while before - spool.disk_bytes < excess and spool.drop_segment():
            pass
        if before - spool.disk_bytes < excess:
            spool.press_readers()
            if spool.finished and spool.is_empty:
                spool.drop_checkpoint()
        return before - spool.disk_bytes

    def _in_order_of_dropping(self, writer: _Tracked | None) -> list[tuple[str, _Tracked]]:
        """List the outputs that may be dropped, the heaviest user's first.

        A user who has less output than the `writer`'s user loses nothing.

        Per user, finished commands go first, oldest first, and then running ones, largest first.
        Short outputs go last, since they free next to nothing.
        """
        entries = [item for item in (self._load() | self._open).items() if item[1].disk_bytes]
        used: Counter[str | None] = Counter()
        for _, entry in entries:
            used[entry.user] += entry.disk_bytes
        least, small = used[writer.user] if writer else 0, self._small_bytes

        def rank(item: tuple[str, _Tracked]) -> tuple[int, bool, bool, int, str]:
            command_id, entry = item
            size, running = entry.disk_bytes, bool(entry.spool and not entry.spool.finished)
            return -used[entry.user], size <= small, running, -size * running, command_id

        spared = self._latest_modest(entries)
        droppable = (item for item in entries if item[0] not in spared)
        return sorted((item for item in droppable if used[item[1].user] >= least), key=rank)

    def _latest_modest(self, entries: list[tuple[str, _Tracked]]) -> set[str]:
        """Return the ids of as many of the latest modest outputs as fit an eighth of the room."""
        found, room = set(), 2 * self._modest_bytes
        for command_id, entry in sorted(entries, key=lambda item: item[0], reverse=True):
            if entry.disk_bytes <= min(self._modest_bytes, room):
                found.add(command_id)
                room -= entry.disk_bytes
        return found

    def _open_entry(self, command_id: str, entry: _Tracked) -> Spool:
        if (known := self._open.get(command_id)) and known.spool:
            return known.spool
        spool = Spool.load(self._path(command_id), self, exit_cursor=entry.exit_cursor)
        spool.finished = entry.exit_cursor is not None
        spool.holds.restore(self._server_started_at)
        self._take_closed(command_id)
        entry.spool, self._open[command_id] = spool, entry
        return spool

    def _take_closed(self, command_id: str) -> None:
        if self._closed and (entry := self._closed.pop(command_id, None)):
            self._closed_bytes -= entry.disk_bytes

    def _load(self) -> dict[str, _Tracked]:
        """Read the finished commands' sizes on first use, since most sandboxes never need them.

        The read must not yield to the event loop. `admit` and the write that it allows are one
        step, and a command that was closed or pruned meanwhile would be counted wrongly.
        """
        if self._closed is None:
            rows = self._catalog.read.commands
            where = (rows.c.sandbox_id == self.sandbox_id) & rows.c.exit_code.is_not(None)
            columns = ("id", "user", "service", "spooled_bytes", "output_bytes")
            finished = rows.values(*columns, where=where)
            self._closed = {
                command_id: _Tracked(_owner(user, service), disk_bytes, output_bytes)
                for command_id, user, service, disk_bytes, output_bytes in finished
                if command_id not in self._open
            }
            self._closed_bytes = sum(each.disk_bytes for each in self._closed.values())
        return self._closed

    def _path(self, command_id: str) -> Path:
        return self._directory / command_id


def _owner(user: str | None, service: str | None) -> str | None:
    return _SERVICES if service else user
