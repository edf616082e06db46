"""A terminal shares one command's screen and input among the clients that are attached to it."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass

from pinfold.control.commands.command import CommandHandle
from pinfold.control.commands.spool_holds import Hold
from pinfold.control.commands.spool_reader import Chunk, SpoolReader
from pinfold.control.sessions.keep_alive import Need
from pinfold.control.sessions.live import LiveSession
from pinfold.control.terminals.screen import Emulate, Notes, Screen, Shown
from pinfold.model.errors import CapacityError, PinfoldError
from pinfold.model.machine.execution import TerminalSize
from pinfold.model.units import KIB, MIB, now_ms

MAX_CLIENTS = 16
HANG_UP_GRACE_S = 5
_KEPT_RESIZES = 256
_CTRL_C = b"\x03"
_FLUSHED_BACKLOG_BYTES = MIB
_IDLE_S = 3600
_READ_BYTES = 64 * KIB
"""The size of one read of the output, and so the most that a stalled client keeps waiting."""


@dataclass(slots=True, eq=False)
class Viewer:
    """A viewer is one client that is attached to a terminal."""

    size: TerminalSize | None
    """The client's own size, or None if it takes the terminal's size as it is."""
    interrupted: bool = False


class Terminal:
    """Serves one terminal's viewers, and keeps its session alive while it is used."""

    def __init__(
        self, session: LiveSession | None, command: CommandHandle, notes: Notes, emulate: Emulate
    ) -> None:
        assert command.record.terminal
        self.command = command
        self.notes = notes
        self.size = (
            TerminalSize(*notes.resizes[-1][1:]) if notes.resizes else command.record.terminal
        )
        self.screen = Screen(command.spool, command.record.terminal, notes, emulate)
        self.viewers: list[Viewer] = []
        """The attached clients, with the one that was active last at the end."""
        self._session = session
        self._viewed_at = 0

    @property
    def running(self) -> bool:
        return self.command.record.exit_code is None

    @contextlib.contextmanager
    def attached(self, size: TerminalSize | None, *, redraw: bool) -> Iterator[Viewer]:
        if len(self.viewers) >= MAX_CLIENTS:
            raise CapacityError(f"The terminal has {MAX_CLIENTS} clients, the most. Detach one.")
        if redraw and size == self.size:
            # The kernel signals only a change.
            self.command.resize(self.size._replace(rows=self.size.rows + 1))
            self.command.resize(self.size)
        self.viewers.append(viewer := Viewer(size))
        try:
            self.favour(viewer)
            with self._session.keep_alive.in_use() if self._session else contextlib.nullcontext():
                yield viewer
        finally:
            self.viewers.remove(viewer)
            self._viewed_at = now_ms()
            if sizes := [each.size for each in self.viewers if each.size]:
                self.resize(sizes[-1])

    def keeping_session(self) -> contextlib.AbstractContextManager[None]:
        """Keep the session's deadline a minute or two away during a block, whatever its timeout."""
        return self._session.keep_alive.attended() if self._session else contextlib.nullcontext()

    def keeping_session_while_used(self) -> contextlib.AbstractContextManager[None]:
        """Keep the session alive in a block, until the terminal has idled for `keep_alive_ms`."""

        def need() -> Need:
            if not self.running or not (idle_ms := self.notes.keep_alive_ms):
                return Need(0)
            written_at = self.command.spool.written_at or self.command.record.started_at
            idle_for_ms = 0 if self.viewers else now_ms() - max(written_at, self._viewed_at)
            return Need((idle_ms - max(idle_for_ms, 0)) / 1000)

        return self._holding(need)

    def favour(self, viewer: Viewer) -> None:
        """Give the terminal the size of a client that has just attached, resized or typed."""
        self.viewers.remove(viewer)
        self.viewers.append(viewer)
        if viewer.size:
            self.resize(viewer.size)

    def resize(self, size: TerminalSize) -> None:
        if size == self.size:
            return
        self.size, spool = size, self.command.spool
        self.notes.resizes = [*self.notes.resizes[1 - _KEPT_RESIZES :], (spool.cursor, *size)]
        self.notes.save(spool.directory)
        self.command.resize(size)

    async def type(self, viewer: Viewer, data: bytes) -> None:
        """Send a viewer's input. It is dropped if the program has exited or stopped reading."""
        self.favour(viewer)
        viewer.interrupted |= _CTRL_C in data
        with contextlib.suppress(PinfoldError):
            await self.command.write_stdin(data, offset=None, close=False)

    async def follow(self, viewer: Viewer, cursor: int | None) -> AsyncGenerator[bytes | Shown]:
        """Yield the output from `cursor` on, with the screen in place of any that is skipped.

        A slow viewer never blocks the program.
        """
        while True:
            if cursor is None:
                yield (shown := await self.screen.paint())
                cursor = shown.cursor
            reader = SpoolReader(self.command.spool, Hold(cursor, patience_s=0), returning=False)
            with contextlib.closing(reader):
                while not reader.at_end:
                    await reader.wait(_IDLE_S)
                    if self._wants_flush(viewer, reader.cursor):
                        break
                    found = reader.read(_READ_BYTES)
                    chunks = [each.data for each in found if isinstance(each, Chunk)]
                    if len(chunks) < len(found):
                        break
                    if chunks:
                        yield b"".join(chunks)
                        await asyncio.sleep(0)  # Sending does not yield while the client keeps up.
                else:
                    await self.command.wait()  # This raises if the output only ended in a pause.
                    return
            cursor = None

    async def hang_up(self) -> None:
        """Send SIGHUP and wait. If the command outlasts a grace, kill it and all it started."""
        with contextlib.suppress(PinfoldError):
            if self._session and self.running:
                self._session.signal(self.command, signal.SIGHUP, "group")
                self._session.signal(self.command, signal.SIGCONT, "group")
                try:
                    await asyncio.wait_for(self.command.wait(), HANG_UP_GRACE_S)
                except TimeoutError:
                    self._session.signal(self.command, signal.SIGKILL, "all")
                    await self.command.wait()

    def _holding(self, need: Callable[[], Need]) -> contextlib.AbstractContextManager[None]:
        return self._session.keep_alive.held(need) if self._session else contextlib.nullcontext()

    def _wants_flush(self, viewer: Viewer, cursor: int) -> bool:
        """Say whether to skip a flood's backlog, which nobody wants to watch after Ctrl-C."""
        interrupted, viewer.interrupted = viewer.interrupted, False
        return interrupted and self.command.spool.cursor - cursor > _FLUSHED_BACKLOG_BYTES
