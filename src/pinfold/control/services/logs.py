"""A service's log is the output of its kept runs, one after another."""

import asyncio
import codecs
import contextlib
import math
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pinfold.control.commands.command import CommandHandle
from pinfold.control.commands.fairness import Fairness, Pace
from pinfold.control.commands.history import CommandHistory
from pinfold.control.commands.spool import Spool
from pinfold.control.commands.spool_holds import Hold
from pinfold.control.commands.spool_reader import Chunk, Dropped, SpoolReader
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.services.lineup import Lineups
from pinfold.control.sessions.registry import Sessions
from pinfold.model.machine.execution import Stream
from pinfold.model.records import Command, Sandbox
from pinfold.model.units import KIB, format_size

TAIL_BYTES = 256 * KIB
"""How far back in a run its last lines are looked for."""
_READ_BYTES = 16 * KIB
_QUIET_S = 15
_LAST_WORDS_BYTES, _LAST_WORDS_LINES = 4 * KIB, 20


class Place(NamedTuple):
    """A place in a log is a run and a cursor in its output, which is infinite past its end."""

    run_id: str = ""
    cursor: float = 0


class Entry(NamedTuple):
    """An entry is some of a run's output, or a "notice" of Pinfold's about the run."""

    stream: Literal["stdout", "stderr", "notice"]
    text: str
    next: Place


@dataclass(frozen=True, slots=True)
class ServiceLogs:
    """Reads the logs of services. A reader never holds a service up, and is told what it missed."""

    _history: CommandHistory
    _fairness: Fairness
    _sessions: Sessions
    _sandboxes: Sandboxes
    _lineups: Lineups

    def start_of_tail(self, sandbox: Sandbox, name: str, user: str | None, lines: int) -> Place:
        """Return the place at which the log's last `lines` begin."""
        for run in reversed(self._runs(sandbox, name, user)):
            spool = run.spool
            found = _last_bytes(spool, TAIL_BYTES).splitlines(keepends=True)
            if len(found) >= lines or spool.cursor > TAIL_BYTES:
                wanted = found[max(len(found) - lines, 0) :]
                return Place(run.record.id, spool.cursor - sum(map(len, wanted)))
            lines -= len(found)
        return Place()

    async def read(
        self, sandbox: Sandbox, name: str, user: str | None, place: Place, *, follow: bool
    ) -> AsyncGenerator[list[Entry]]:
        """Yield the log from `place` on, of only `user`'s runs if one is given.

        With `follow` it goes on through restarts and stops until the service is removed, and yields
        an empty batch whenever it has been quiet for a while.
        """
        while True:
            change = self._lineups.next_change(sandbox.id)
            for run in self._runs(sandbox, name, user, since=place):
                cursor = place.cursor if run.record.id == place.run_id else 0
                async with contextlib.aclosing(self._read_run(run, cursor, follow)) as batches:
                    async for batch in batches:
                        yield batch
                place = Place(run.record.id, run.spool.cursor if _is_paused(run) else math.inf)
            latest = self._sandboxes.by_id(sandbox.id)
            if not (follow and latest and latest.config.service_named(name)):
                return
            try:
                await asyncio.wait_for(change.wait(), _QUIET_S)
            except TimeoutError:
                yield []

    def _runs(
        self, sandbox: Sandbox, name: str, user: str | None, since: Place | None = None
    ) -> list[CommandHandle]:
        found = []
        for record in self._history.runs(sandbox.id, name):
            if user not in (None, record.user) or (since and since >= (record.id, math.inf)):
                continue
            live = self._sessions.live.get(record.session_id)
            if running := live.running_command(record.id) if live else None:
                found.append(running)
            elif record.exit_code is not None or not live:  # Otherwise it is only just starting.
                found.append(self._history.reopen(record))
        return found

    async def _read_run(
        self, run: CommandHandle, cursor: float, follow: bool
    ) -> AsyncGenerator[list[Entry]]:
        spool, run_id, so_far = run.spool, run.record.id, run.spool.cursor
        decoders = {each: codecs.getincrementaldecoder("utf-8")("replace") for each in Stream}
        pace = Pace(self._fairness, run.record.session_id)

        def entry(piece: Chunk | Dropped) -> Entry:
            if isinstance(piece, Dropped):
                text = f"{format_size(piece.size)} of output is no longer kept."
                return Entry("notice", text, Place(run_id, piece.cursor))
            text = decoders[piece.stream].decode(piece.data)
            is_stdout = piece.stream is Stream.STDOUT
            return Entry("stdout" if is_stdout else "stderr", text, Place(run_id, piece.cursor))

        with _reading(spool, cursor) as reader:
            while True:
                before = reader.cursor
                if pieces := reader.read(_READ_BYTES, end=None if follow else so_far):
                    yield [*map(entry, pieces)]
                    await asyncio.sleep(0)  # A fast client's sends never wait.
                    await pace.after_chunk(min(reader.cursor - before, _READ_BYTES))
                elif spool.finished or not follow:
                    break
                else:
                    await spool.until(
                        lambda: reader.cursor < spool.cursor or spool.finished, _QUIET_S
                    )
                    if reader.cursor == spool.cursor and not spool.finished:
                        yield []
        if spool.finished and not _is_paused(run):
            yield [Entry("notice", _ending(run.record), Place(run_id, math.inf))]


def last_words(spool: Spool) -> str:
    """Return the last lines of a run's output, to show with its failure."""
    lines = _last_bytes(spool, _LAST_WORDS_BYTES).decode(errors="replace").splitlines()
    return "\n".join(lines[-_LAST_WORDS_LINES:])


def _is_paused(run: CommandHandle) -> bool:
    """Say whether a run whose output has been read to its end will go on in a later session."""
    return run.is_paused or run.record.exit_code is None


def _ending(run: Command) -> str:
    why = f" {run.reason.message}" if run.reason else ""
    if run.reason and run.reason.code == "session_ended":
        return f"The service ended with its session.{why}"
    return f"The service exited with code {run.exit_code}.{why}"


def _last_bytes(spool: Spool, most: int) -> bytes:
    """Return the end of the output, of both streams as they came, as far back as it has no gap."""
    kept: list[Sequence[int]] = []
    with _reading(spool, max(spool.cursor - most, 0)) as reader:
        while pieces := reader.read(most):
            for piece in pieces:
                if isinstance(piece, Dropped):
                    kept.clear()
                else:
                    kept.append(piece.data)
    return b"".join(map(bytes, kept))


@contextlib.contextmanager
def _reading(spool: Spool, cursor: float) -> Iterator[SpoolReader]:
    reader = SpoolReader(spool, Hold(cursor, patience_s=0), returning=False)
    try:
        yield reader
    finally:
        reader.close()
