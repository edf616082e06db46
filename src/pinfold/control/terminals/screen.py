"""A terminal's screen is worked out on demand, from the last checkpoint and the output since."""

import asyncio
import dataclasses
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pinfold.control.commands.spool import CHECKPOINT, Spool
from pinfold.control.commands.spool_holds import Hold, read_note, write_note
from pinfold.control.commands.spool_reader import Chunk, SpoolReader
from pinfold.host.screens.emulate import Emulated, View
from pinfold.host.screens.steps import SIZE, Step, pack
from pinfold.model.errors import PinfoldError
from pinfold.model.machine.execution import TerminalSize
from pinfold.model.protocol.screens import MAX_COLS, MAX_ROWS
from pinfold.model.units import MIB

log = logging.getLogger(__name__)

Emulate = Callable[[TerminalSize, AsyncIterator[bytes], View], Awaitable[Emulated]]

CHECKPOINT_BYTES = 16 * MIB
"""A checkpoint is made after this much output, which is well under what a spool keeps."""
_WORTH_SAVING_BYTES = MIB
_PATIENCE_S = 60
_READ_BYTES = MIB
_NOTES = "terminal"


@dataclass(slots=True)
class Notes:
    """Notes are a terminal's settings and resizes, saved so that a restarted server knows them."""

    name: str | None = None
    transient: bool = False
    """A transient terminal is hung up when its client goes."""
    resizes: list[tuple[int, int, int]] = field(default_factory=list)
    """The latest resizes, each as the output's cursor at the time, the columns and the rows."""
    keep_alive_ms: int | None = None
    """How long the session lasts after this terminal's last output or client."""

    @classmethod
    def load(cls, directory: Path) -> "Notes | None":
        found = read_note(directory / _NOTES)
        return cls(**found[0]) if found else None

    def save(self, directory: Path) -> None:
        write_note(directory / _NOTES, dataclasses.asdict(self))


class Checkpoint(NamedTuple):
    """A checkpoint is the terminal emulator's state at one cursor of the output."""

    cursor: int
    size: TerminalSize
    state: bytes = b""

    @classmethod
    def load(cls, directory: Path) -> "Checkpoint | None":
        if found := read_note(directory / CHECKPOINT):
            return cls(found[0]["cursor"], TerminalSize(*found[0]["size"]), found[1])
        return None

    def save(self, directory: Path) -> None:
        write_note(directory / CHECKPOINT, {"cursor": self.cursor, "size": self.size}, self.state)


class Shown(NamedTuple):
    """This record holds a rendering of a terminal's screen."""

    data: bytes
    cursor: int
    """The cursor up to which the rendering reflects the output."""


class Screen:
    """Renders one terminal's screen in a helper process, and saves checkpoints of it."""

    def __init__(self, spool: Spool, size: TerminalSize, notes: Notes, emulate: Emulate) -> None:
        self._spool = spool
        size = TerminalSize(min(size.cols, MAX_COLS), min(size.rows, MAX_ROWS))
        self._first = Checkpoint(0, size)
        self._notes = notes
        self._emulate = emulate
        self._turn = asyncio.Lock()
        self._saved_cursor = 0
        self._text: tuple[object, Shown] | None = None

    async def paint(self) -> Shown:
        async with self._turn:
            return await self._show("paint")

    async def text(self) -> str:
        async with self._turn:
            moment = self._spool.cursor, self._notes.resizes[-1:]
            if not self._text or self._text[0] != moment:
                self._text = moment, await self._show("text")
            return self._text[1].data.decode(errors="replace")

    async def keep_up(self) -> None:
        """Make a checkpoint before the spool drops any output, until the output ends."""
        spool = self._spool
        hold = spool.holds.add(Hold(0, math.inf), returning=False)

        def is_due() -> bool:
            behind = spool.cursor - self._saved_cursor
            return spool.exit_cursor is not None or hold.pressed or behind >= CHECKPOINT_BYTES

        try:
            await spool.until(is_due)
            while spool.exit_cursor is None:
                async with self._turn:
                    await self._show("none")
                spool.holds.move(hold, self._saved_cursor)
                await spool.until(is_due)
        finally:
            spool.holds.remove(hold)

    async def _show(self, view: View) -> Shown:
        directory = self._spool.directory
        start = await asyncio.to_thread(Checkpoint.load, directory) or self._first
        end = self._spool.cursor
        resizes = deque(each for each in self._notes.resizes if each[0] >= start.cursor)
        size = TerminalSize(*resizes[-1][1:]) if resizes else start.size
        reader = SpoolReader(self._spool, Hold(start.cursor, _PATIENCE_S), returning=False)
        try:
            shown, state = await self._emulate(
                start.size, _steps(start, reader, end, resizes), view
            )
        except (PinfoldError, TimeoutError) as error:
            # Continue from a blank screen, so that the same output cannot fail again.
            log.warning("the screen of %s was lost: %r", directory.name, error)
            shown = state = b""
        finally:
            reader.close()
        is_worthwhile = end - start.cursor >= max(_WORTH_SAVING_BYTES, len(state))
        if view == "none" or not state or is_worthwhile:
            if not self._spool.admits_checkpoint(len(state)):
                log.warning("the screen of %s was lost: its disk has no room", directory.name)
                state = b""
            self._spool.checkpoint_bytes = len(state)
            await asyncio.to_thread(Checkpoint(end, size, state).save, directory)
            self._saved_cursor = end
        return Shown(shown, end)


async def _steps(
    start: Checkpoint, reader: SpoolReader, end: int, resizes: deque[tuple[int, int, int]]
) -> AsyncIterator[bytes]:
    """Yield the emulator's input up to `end`. `end` and all resizes fall between records."""

    def resizes_up_to(cursor: int) -> bytes:
        due = []
        while resizes and resizes[0][0] <= cursor:
            due.append(pack(Step.RESIZE, SIZE.pack(*resizes.popleft()[1:])))
        return b"".join(due)

    if start.state:
        yield pack(Step.RESTORE, start.state)
    while reader.cursor < end:
        yield b"".join(
            resizes_up_to(each.cursor - len(each.data)) + pack(Step.OUTPUT, each.data)
            for each in reader.read(_READ_BYTES, end=end)
            if isinstance(each, Chunk)
        )
        await asyncio.sleep(0)  # Sending does not yield while the helper keeps up.
    yield resizes_up_to(end)
