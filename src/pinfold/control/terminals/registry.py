"""Starts and finds the terminals of all sessions."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Mapping
from pathlib import Path

from pinfold.control.accounts.actor import Actor, CommandRequest
from pinfold.control.commands.command import CommandHandle
from pinfold.control.concurrency import Background, KeyedLocks
from pinfold.control.sessions.live import LiveSession
from pinfold.control.terminals.screen import Notes
from pinfold.control.terminals.terminal import Terminal
from pinfold.host.ids import claim_id_range
from pinfold.host.screens.emulate import Emulated, View, emulate
from pinfold.model.errors import ConflictError, NotFoundError, SandboxPausedError
from pinfold.model.machine.execution import TerminalSize

MAX_EMULATIONS = 4
"""The most screens that are rendered at once. Each session renders only one at a time."""


class Terminals:
    """Keeps the running terminals, and follows each one's output until it ends."""

    def __init__(self, home: Path, live: Mapping[str, LiveSession], background: Background) -> None:
        self._live = live
        self._background = background
        self._running: dict[CommandHandle, Terminal] = {}
        self._ids = claim_id_range(home)
        self._locks = KeyedLocks()
        self._helpers = asyncio.Semaphore(MAX_EMULATIONS)

    def adopt(self, live: LiveSession) -> None:
        """Take over the terminals of an adopted or restored session, and hang up transient ones."""

        async def adopt(command: CommandHandle) -> None:
            if (terminal := self.of(command)).notes.transient:
                await terminal.hang_up()

        for command in live.running_commands():
            if command.record.terminal:
                self._background.start(adopt(command))

    async def start(
        self,
        actor: Actor,
        request: CommandRequest,
        *,
        name: str | None = None,
        transient: bool = False,
        keep_alive_ms: int | None = None,
    ) -> Terminal:
        """Start a terminal. Raise ConflictError if the user has a running one of that name."""
        session_id, user = actor.session.record.id, actor.user and actor.user.name
        async with self._locks.hold("name", session_id, user, name):
            for other in self._running.values() if name else ():
                record = other.command.record
                is_same_user = (record.session_id, record.user) == (session_id, user)
                if is_same_user and other.notes.name == name and other.running:
                    raise ConflictError(
                        f"A terminal named {name!r} is running. Attach to it, or pick another name."
                    )
            command = await actor.run(request)
            notes = Notes(name, transient, keep_alive_ms=keep_alive_ms)
            notes.save(command.spool.directory)
            return self._track(command, notes)

    def of(self, command: CommandHandle, *, follow: bool = False) -> Terminal:
        """Return a command's terminal. With `follow`, start checkpointing its screen if needed."""
        if not command.record.terminal:
            raise NotFoundError(f"The command {command.record.id} has no terminal.")
        if known := self._running.get(command):
            return known
        notes = Notes.load(command.spool.directory)
        if command.record.exit_code is None and (notes or follow):
            return self._track(command, notes or Notes())
        return self._open(command, notes or Notes())

    def hang_up(self, terminal: Terminal) -> Awaitable[None]:
        """Hang up a terminal in the background, killing it if it does not exit in time."""
        return self._background.start(terminal.hang_up())

    def _open(self, command: CommandHandle, notes: Notes) -> Terminal:
        session_id = command.record.session_id

        async def in_turn(size: TerminalSize, steps: AsyncIterator[bytes], view: View) -> Emulated:
            async with self._locks.hold("emulation", session_id), self._helpers:
                return await emulate(size, steps, view, self._ids)

        return Terminal(self._live.get(session_id), command, notes, in_turn)

    def _track(self, command: CommandHandle, notes: Notes) -> Terminal:
        terminal = self._running[command] = self._open(command, notes)
        self._background.start(self._keep_up(terminal))
        return terminal

    async def _keep_up(self, terminal: Terminal) -> None:
        try:
            if terminal.notes.transient:
                with contextlib.suppress(SandboxPausedError):
                    await terminal.command.wait()
            else:
                with terminal.keeping_session_while_used():
                    await terminal.screen.keep_up()
        finally:
            del self._running[terminal.command]
