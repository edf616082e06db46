"""The commands that sandboxes have run, and the output that is kept of them."""

import asyncio
import contextlib
import functools
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from pinfold.control.catalog import Catalog, Tables
from pinfold.control.command import CommandHandle, channel_number, cut_short
from pinfold.control.spool import Spool
from pinfold.model.errors import ConflictError, NotFoundError
from pinfold.model.records import Command, Reason, Session
from pinfold.model.units import GIB

KEPT_COMMANDS = 1000
KEPT_OUTPUT_BYTES = GIB
"""Both for each sandbox, over all its sessions."""
_SWEPT_AT_ONCE = 200


class CommandHistory:
    def __init__(self, catalog: Catalog, directory: Path) -> None:
        self._catalog = catalog
        self._directory = directory
        directory.mkdir(mode=0o700, exist_ok=True)

    def spool_path(self, command: Command) -> Path:
        return self._directory / command.sandbox_id / command.id

    def of_session(self, session: Session) -> list[Command]:
        return self._catalog.read.commands.all(sandbox_id=session.sandbox_id, session_id=session.id)

    def unfinished(self, session: Session) -> list[Command]:
        rows = self._catalog.read.commands
        running = rows.c.exit_code.is_(None)
        return rows.all(running, sandbox_id=session.sandbox_id, session_id=session.id)

    def open(self, session: Session, command_id: str) -> CommandHandle:
        record = self._catalog.read.commands.first(id=command_id, session_id=session.id)
        if record is None:
            raise NotFoundError(
                f"The session has no command {command_id!r}. Only a sandbox's latest "
                f"{KEPT_COMMANDS:,} are kept."
            )
        return self.reopen(record)

    def with_key_of(self, command: Command) -> Command | None:
        """The one that the same user started under the same key, in any session."""
        found = self._catalog.read.commands.all(sandbox_id=command.sandbox_id, key=command.key)
        earlier = next((each for each in found if each.user == command.user), None)
        if earlier and earlier.argv != command.argv:
            raise ConflictError("idempotencyKey: another command has it. Use a new one for each.")
        return earlier

    def reopen(self, record: Command) -> CommandHandle:
        cursor = None if record.exit_code is None else record.output_bytes
        return CommandHandle(record, Spool.load(self.spool_path(record), final_cursor=cursor))

    # A crash of the machine ends every command anyway, so these writes need not wait for the disk.
    # Only a key must outlast it, or its command would run again.

    def save_start(self, command: Command) -> asyncio.Future[Command]:
        return self._catalog.write(lambda t: t.commands.insert(command), sync=bool(command.key))

    def forget(self, command: Command) -> asyncio.Future[None]:
        """For one that never started."""
        return self._catalog.write(lambda t: t.commands.delete(id=command.id), sync=False)

    async def amend_reason(
        self, session: Session, channel: int, explain: Callable[[Command], Reason]
    ) -> None:
        def amend(tables: Tables) -> None:
            mine = tables.commands.c.sandbox_id == session.sandbox_id
            for (command_id,) in tables.commands.values("id", where=mine):
                if channel_number(command_id) == channel:
                    reason = explain(tables.commands.one(id=command_id))
                    tables.commands.update(command_id, reason=reason)

        await self._catalog.write(amend, sync=False)

    def save_end(self, command: Command) -> asyncio.Future[None]:
        fields = ("exit_code", "duration_ms", "reason", "output_bytes", "spooled_bytes")
        changes = {name: getattr(command, name) for name in fields}
        return self._catalog.write(lambda t: t.commands.update(command.id, **changes), sync=False)

    async def close_session(self, session: Session, reason: Reason) -> None:
        """End the records of the commands that died with it."""
        for command in self.unfinished(session):
            await self.save_end(cut_short(command, reason, Spool.load(self.spool_path(command))))
        await self.prune(session.sandbox_id)

    async def prune(self, sandbox_id: str) -> None:
        rows = self._catalog.read.commands
        finished = (rows.c.sandbox_id == sandbox_id) & rows.c.exit_code.is_not(None)
        if excess := beyond_limits(rows.values("id", "user", "spooled_bytes", where=finished)):
            await _remove(self._directory / sandbox_id / each for each in excess)
            await self._catalog.write(
                lambda t: t.commands.delete(rows.c.id.in_(excess)), sync=False
            )

    async def drop_output(self, sandbox_id: str) -> None:
        await _remove([self._directory / sandbox_id])

    async def sweep(self) -> None:
        """Remove the output that the catalog does not name. Commands may start meanwhile."""
        sandboxes = await asyncio.to_thread(os.listdir, self._directory)
        for start in range(0, len(sandboxes), _SWEPT_AT_ONCE):
            batch = sandboxes[start : start + _SWEPT_AT_ONCE]
            suspects = await self._catalog.scan(functools.partial(self._unnamed, batch))
            # A record is on its way to the catalog before its command has any output.
            await self._catalog.settle()
            await _remove(path for path in suspects if not self._is_named(path))

    def _unnamed(self, sandboxes: list[str], tables: Tables) -> list[Path]:
        rows = tables.commands
        named = set(rows.values("sandbox_id", "id", where=rows.c.sandbox_id.in_(sandboxes)))
        with_commands = {sandbox_id for sandbox_id, _ in named}
        found = [self._directory / each for each in sandboxes if each not in with_commands]
        for sandbox_id in sandboxes:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                spools = os.listdir(directory := self._directory / sandbox_id)
                found += [directory / each for each in spools if (sandbox_id, each) not in named]
        return found

    def _is_named(self, path: Path) -> bool:
        read = self._catalog.read
        rows = read.sandboxes if path.parent == self._directory else read.commands
        return rows.first(id=path.name) is not None


def beyond_limits(commands: Iterable[tuple[str, str | None, int]]) -> set[str]:
    """The ids to drop, given each command's id, user and bytes of output."""
    newest_first = sorted(commands, reverse=True)
    counts = [(command_id, user, 1) for command_id, user, _ in newest_first]
    return _overflow(counts, KEPT_COMMANDS) | _overflow(newest_first, KEPT_OUTPUT_BYTES)


def _overflow(newest_first: list[tuple[str, str | None, int]], room: int) -> set[str]:
    """The oldest of whoever has the most, so that no user can push out another's logs and keys."""
    used: Counter[str | None] = Counter()
    ranked = []
    for command_id, user, cost in newest_first:
        used[user] += cost
        ranked.append((used[user], command_id, cost))
    excess = set()
    for _, command_id, cost in sorted(ranked):
        room -= cost
        if cost and room < 0:
            excess.add(command_id)
    return excess


async def _remove(directories: Iterable[Path]) -> None:
    for directory in [each for each in directories if each.exists()]:
        await asyncio.to_thread(shutil.rmtree, directory, ignore_errors=True)
