"""The history records the commands that sandboxes have run, and bounds the output that is kept."""

import asyncio
import contextlib
import functools
import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import sqlalchemy as sa

from pinfold.control.catalog import Catalog, Tables, schema
from pinfold.control.commands.arguments import abridged
from pinfold.control.commands.command import CommandHandle, channel_number, cut_short
from pinfold.control.commands.output_budget import OutputBudget
from pinfold.control.commands.spool import Spool
from pinfold.control.storage.volume_sizes import VolumeSizes
from pinfold.model.errors import ConflictError, NotFoundError, StorageFullError
from pinfold.model.records import Command, Reason, Session, sequence_of
from pinfold.model.units import GIB, MIB

KEPT_COMMANDS = 1000
KEPT_OUTPUT_BYTES = GIB
"""The most output kept per sandbox. Like `KEPT_COMMANDS`, it covers all the sandbox's sessions."""
KEPT_RUNS = 10
KEPT_RUN_BYTES = 16 * MIB
"""The most that is kept of each service's ended runs, apart from the limits on other commands."""
_SWEPT_AT_ONCE = 200

_commands = schema.commands.c
_OF_SANDBOX = _commands.sandbox_id == sa.bindparam("sandbox_id")
_UNFINISHED = (
    schema.commands.select()
    .where(_OF_SANDBOX, _commands.session_id == sa.bindparam("session_id"))
    .where(_commands.exit_code.is_(None))
    .order_by(_commands.id)
)
_FINISHED = sa.select(
    _commands.service, _commands.id, _commands.user, _commands.spooled_bytes
).where(_OF_SANDBOX, _commands.exit_code.is_not(None))
"""The query for a sandbox's finished commands. It is built once, since every stop runs it."""


class CommandHistory:
    """Saves commands' records, opens their spools, and prunes both."""

    def __init__(self, catalog: Catalog, directory: Path, sizes: VolumeSizes) -> None:
        self._catalog = catalog
        self._sizes = sizes
        self._directory = directory
        directory.mkdir(mode=0o700, exist_ok=True)
        self._started_at = time.monotonic()
        self._budgets: dict[str, OutputBudget] = {}
        """Each sandbox's output budget, kept while it runs or while some of its output is read."""
        self._sessions: dict[str, Session] = {}
        """The session of each running sandbox, by the sandbox's id."""
        self._unpruned: set[str] = set()
        """The sandboxes whose history is over the limits, because readers need the excess."""

    def open_session(self, session: Session) -> None:
        self._sessions[session.sandbox_id] = session
        self._budget(session.sandbox_id).fit(session.resources.disk_bytes)

    def new_spool(self, command: Command) -> Spool:
        return self._budget(command.sandbox_id).create(command)

    def spool_of(self, command: Command) -> Spool:
        return self._budget(command.sandbox_id).open(command)

    def spool_path(self, command: Command) -> Path:
        return self._directory / command.sandbox_id / command.id

    def of_session(self, session: Session) -> list[Command]:
        return self._catalog.read.commands.all(sandbox_id=session.sandbox_id, session_id=session.id)

    def unfinished(self, session: Session) -> list[Command]:
        rows = self._catalog.read.commands
        return rows.selected(_UNFINISHED, sandbox_id=session.sandbox_id, session_id=session.id)

    def runs(self, sandbox_id: str, service: str) -> list[Command]:
        """List the kept runs of a service, oldest first, from all of the sandbox's sessions."""
        return self._catalog.read.commands.all(sandbox_id=sandbox_id, service=service)

    def find(self, session: Session, command_id: str) -> Command:
        """Find a session's command. That of a pausable one may have moved on to a later session."""
        record = self._catalog.read.commands.first(id=command_id, sandbox_id=session.sandbox_id)
        if record is None or not (record.session_id == session.id or session.pausable):
            raise NotFoundError(
                f"The session has no command {command_id!r}. Only a sandbox's latest "
                f"{KEPT_COMMANDS:,} are kept."
            )
        return record

    def with_key_of(self, command: Command) -> Command | None:
        """Find the user's command with this idempotency key. Raise if its arguments differ."""
        found = self._catalog.read.commands.all(sandbox_id=command.sandbox_id, key=command.key)
        earlier = next((each for each in found if each.user == command.user), None)
        if earlier and abridged(earlier.argv) != command.argv:
            raise ConflictError("idempotencyKey: another command has it. Use a new one for each.")
        return earlier

    def reopen(self, record: Command) -> CommandHandle:
        if record.exit_code is not None:
            return CommandHandle(record, self.spool_of(record))
        # The command is paused or only just starting, or its session's end is yet to be recorded.
        spool = Spool.load(self.spool_path(record))
        spool.mark_exit()
        spool.holds.abandon()
        return CommandHandle(record, spool)

    async def output_bytes(self) -> dict[str, int]:
        """Return what the output of each sandbox takes on disk."""

        def add_up(tables: Tables) -> dict[str, int]:
            c = tables.commands.c
            sums = sa.select(c.sandbox_id, sa.func.sum(c.spooled_bytes)).group_by(c.sandbox_id)
            return dict(tables.connection.execute(sums).tuples().all())

        recorded = await self._catalog.scan(add_up)
        return recorded | {key: b.used_bytes for key, b in self._budgets.items() if b.in_use}

    # A crash of the machine ends every command anyway, so these writes need not wait for the disk.
    # Only an idempotency key must survive a crash, or its command would run again.

    def save_start(self, command: Command) -> asyncio.Future[Command]:
        return self._catalog.write(lambda t: t.commands.insert(command), sync=bool(command.key))

    def forget(self, command: Command) -> asyncio.Future[None]:
        """Delete the record of a command that never started."""
        return self._catalog.write(lambda t: t.commands.delete(**_key_of(command)), sync=False)

    async def amend_reason(
        self, session: Session, channel: int, explain: Callable[[Command], Reason]
    ) -> None:
        def amend(tables: Tables) -> None:
            mine = tables.commands.c.sandbox_id == session.sandbox_id
            for (command_id,) in tables.commands.values("id", where=mine):
                if channel_number(command_id) == channel:
                    key = {"id": command_id, "sandbox_id": session.sandbox_id}
                    tables.commands.update_where(key, reason=explain(tables.commands.one(**key)))

        await self._catalog.write(amend, sync=False)

    async def save_end(self, command: Command) -> None:
        await self._catalog.write(lambda tables: record_end(tables, command), sync=False)
        if budget := self._budgets.get(command.sandbox_id):
            budget.note_recorded(command.id, command.spooled_bytes)

    def cut_short(self, session: Session, reason: Reason) -> list[Command]:
        """Return the records that a session's unfinished commands have if they end with it."""
        unfinished = self.unfinished(session)
        return [cut_short(each, reason, Spool.load(self.spool_path(each))) for each in unfinished]

    def set_aside(self, sandbox_id: str, command_ids: Iterable[str]) -> None:
        """Close these commands' spools, so that each is read anew from the disk."""
        self._budget(sandbox_id).forget(command_ids)

    async def close_session(self, session: Session, reason: Reason) -> None:
        """Record the end of the commands that died with a session, and prune its sandbox's."""
        for command in () if session.is_paused else self.cut_short(session, reason):
            await self.save_end(command)
        self._sessions.pop(session.sandbox_id, None)
        await self._record_sizes([self._budget(session.sandbox_id)])
        await self.prune(session.sandbox_id)

    async def prune(self, sandbox_id: str) -> None:
        """Delete the commands that are beyond the limits, unless their output is still needed."""
        rows, budget = self._catalog.read.commands, self._budget(sandbox_id)
        by_service = defaultdict(list)
        for service, *command in rows.query(_FINISHED, sandbox_id=sandbox_id):
            by_service[service].append(tuple(command))
        excess = beyond_limits(by_service.pop(None, ()))
        for runs in by_service.values():
            excess |= beyond_limits(runs, KEPT_RUNS, KEPT_RUN_BYTES)
        if needed := {each for each in excess if budget.is_needed(each)}:
            self._unpruned.add(sandbox_id)
        await self._delete(sandbox_id, excess - needed)

    async def forget_runs(self, sandbox_id: str, service: str, before: int) -> None:
        """Delete the runs of a service that was removed at the place `before` in the sequence."""
        runs = self.runs(sandbox_id, service)
        await self._delete(sandbox_id, {each.id for each in runs if sequence_of(each.id) < before})

    async def drop_output(self, sandbox_id: str) -> None:
        self._sessions.pop(sandbox_id, None)
        self._unpruned.discard(sandbox_id)
        if budget := self._budgets.pop(sandbox_id, None):
            budget.forget()
        await _remove([self._directory / sandbox_id])

    async def trim_output(self) -> None:
        """Delete each running sandbox's excess output, since output and files share its disk limit.

        This also deletes the old commands that were kept only while their output was being read.
        """
        for sandbox_id, session in [*self._sessions.items()]:
            budget, disk_bytes = self._budget(sandbox_id), session.resources.disk_bytes
            # Measuring files is slow, so it is done often only for sandboxes with much output.
            is_large = budget.counted_bytes > disk_bytes // 16
            size = self._sizes.shown_size if is_large else self._sizes.size
            if (files_bytes := size(session.volume or "")) is not None:
                budget.fit(disk_bytes, files_bytes)
            budget.trim()
        await self._record_sizes(self._budgets.values())
        for sandbox_id in self._close_idle() & self._unpruned:
            self._unpruned.discard(sandbox_id)
            await self.prune(sandbox_id)

    async def sweep(self) -> None:
        """Remove the output that the catalog does not name. Commands may start meanwhile."""
        sandboxes = await asyncio.to_thread(os.listdir, self._directory)
        for start in range(0, len(sandboxes), _SWEPT_AT_ONCE):
            batch = sandboxes[start : start + _SWEPT_AT_ONCE]
            suspects = await self._catalog.scan(functools.partial(self._unnamed, batch))
            # A record is on its way to the catalog before its command has any output.
            await self._catalog.settle()
            await _remove(path for path in suspects if not self._is_named(path))

    async def _delete(self, sandbox_id: str, command_ids: set[str]) -> None:
        if not command_ids:
            return
        budget = self._budget(sandbox_id)
        budget.forget(command_ids)
        await _remove(self._directory / sandbox_id / each for each in command_ids)
        await self._catalog.write(
            lambda t: t.commands.delete(_commands.id.in_(command_ids), sandbox_id=sandbox_id),
            sync=False,
        )
        budget.forget(command_ids)  # A reader may have opened one meanwhile.

    def _budget(self, sandbox_id: str) -> OutputBudget:
        if sandbox_id not in self._budgets:
            directory = self._directory / sandbox_id
            budget = OutputBudget(self._catalog, sandbox_id, directory, self._started_at)
            self._budgets[sandbox_id] = budget
        return self._budgets[sandbox_id]

    def _close_idle(self) -> set[str]:
        """Close the spools that nobody uses, and return the ids of their sandboxes."""
        closed = set()
        for sandbox_id, budget in [*self._budgets.items()]:
            if budget.close_idle():
                closed.add(sandbox_id)
            if not budget.in_use and sandbox_id not in self._sessions:
                del self._budgets[sandbox_id]
        return closed

    async def _record_sizes(self, budgets: Iterable[OutputBudget]) -> None:
        """Record the new size of finished commands' output that has grown or been trimmed."""
        changes = [(budget, *change) for budget in budgets for change in budget.unrecorded()]

        def record(tables: Tables) -> None:
            for budget, command_id, size in changes:
                key = {"id": command_id, "sandbox_id": budget.sandbox_id}
                tables.commands.update_where(key, spooled_bytes=size)

        if changes:
            with contextlib.suppress(StorageFullError):
                await self._catalog.write(record, sync=False)
                for budget, command_id, size in changes:
                    budget.note_recorded(command_id, size)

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
        if path.parent == self._directory:
            return read.sandboxes.exists(id=path.name)
        return read.commands.exists(id=path.name, sandbox_id=path.parent.name)


def record_end(tables: Tables, command: Command) -> None:
    fields = ("exit_code", "duration_ms", "reason", "output_bytes", "spooled_bytes")
    changes = {name: getattr(command, name) for name in fields}
    tables.commands.update_where(_key_of(command), **changes)


def _key_of(command: Command) -> dict[str, str]:
    return {"id": command.id, "sandbox_id": command.sandbox_id}


def beyond_limits(
    commands: Iterable[tuple[str, str | None, int]],
    count: int | None = None,
    size: int | None = None,
) -> set[str]:
    """Return the ids to drop, given each command's id, user and bytes of output.

    `count` and `size` take the place of a sandbox's limits.
    """
    newest_first = sorted(commands, reverse=True)
    counts = [(command_id, user, 1) for command_id, user, _ in newest_first]
    too_many = _overflow(counts, count or KEPT_COMMANDS)
    return too_many | _overflow(newest_first, size or KEPT_OUTPUT_BYTES)


def _overflow(newest_first: list[tuple[str, str | None, int]], room: int) -> set[str]:
    """Return the ids to drop so that the rest fit in `room`.

    The heaviest user's oldest commands go first, so that no user can evict another's.
    """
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
