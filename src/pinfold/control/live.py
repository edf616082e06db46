"""A session that is running: its commands and its files."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterable

from pinfold.control.accounts.withdrawal import Readers
from pinfold.control.command import CommandHandle, channel_number, cut_short, explain_exit
from pinfold.control.concurrency import KeyedLocks
from pinfold.control.context import Context
from pinfold.control.fairness import Pace
from pinfold.control.furnishing import placeholders, variables
from pinfold.control.history import CommandHistory
from pinfold.control.spool import SEGMENT_BYTES, Spool
from pinfold.host.guest.channel import Channel
from pinfold.host.guest.files import Files
from pinfold.host.guest.link import Guest
from pinfold.host.guest.tunnel import Tunnel as Tunnel
from pinfold.model.errors import CapacityError, InvalidRequestError, PinfoldError
from pinfold.model.execution import Identity, Program, SignalScope
from pinfold.model.records import Command, Reason, Session, new_id
from pinfold.model.units import now_ms

MAX_RUNNING_COMMANDS = 256
_PRUNE_EVERY = 64
_CUT_AT_START = Reason("session_ended", "The session or the server ended as the command started.")


class LiveSession:
    def __init__(
        self, context: Context, history: CommandHistory, record: Session, guest: Guest
    ) -> None:
        self.record = record
        self.persistent = self.has_drives = False
        self.image = context.host.images.get(record.image_digest)
        self.lookups = asyncio.Semaphore(4)
        """For reading the accounts, which is done as root and so counts against no user."""
        self.readers = Readers()
        self._context = context
        self._history = history
        self._guest = guest
        self._environment = {**variables(context.surroundings), **self.image.env}
        self._keys = KeyedLocks()
        self._commands: dict[str, CommandHandle] = {}
        self._pumps: set[asyncio.Task[None]] = set()
        self._starting = self._finished = 0
        self._noting: asyncio.Task[None] | None = None
        guest.on_culled = self._note_culled

    def files(self, identity: Identity) -> Files:
        return Files(self._guest, identity, durable=self.persistent or self.has_drives)

    def base_environment(self) -> dict[str, str]:
        """What the server and the image set. The sandbox's own variables go on top."""
        return placeholders(self.record.network) | self._environment

    async def run(self, program: Program, *, user: str | None, key: str | None) -> CommandHandle:
        session = self.record
        record = Command(
            new_id("cmd"),
            session.sandbox_id,
            session.id,
            list(program.argv),
            program.cwd,
            now_ms(),
            user=user,
            terminal=program.terminal,
            key=key,
        )
        if key is None:
            return await self._start(record, program)
        async with self._keys.hold(key):
            if (earlier := self._history.with_key_of(record)) is None:
                return await self._start(record, program)
            return self._commands.get(earlier.id) or self._history.reopen(earlier)

    async def dial(self, port: int) -> Tunnel:
        """A connection to a port on the sandbox's loopback. Close it."""
        return Tunnel(await self._guest.dial(port))

    def running_command(self, command_id: str) -> CommandHandle | None:
        return self._commands.get(command_id)

    def signal(self, command: CommandHandle, number: int, scope: SignalScope) -> None:
        command.spool.stop_waiting(for_absent_only=True)
        self._guest.signal(channel_number(command.record.id), number, scope)

    def blame(self, channels: Iterable[int], reason: Reason) -> None:
        """Say why processes of these commands are being killed from outside the sandbox."""
        running = {channel_number(key): command for key, command in self._commands.items()}
        for number in channels:
            if command := running.get(number):
                command.blame = reason
            else:
                self._amend_reason(number, lambda _: reason)

    async def adopt_commands(self) -> None:
        """Carry on with what an earlier server started."""
        unclaimed = set(self._guest.survivors)
        for record in self._history.unfinished(self.record):
            number = channel_number(record.id)
            if number not in unclaimed:
                await self._history.forget(record)
                continue
            unclaimed.remove(number)
            spool = Spool.load(self._history.spool_path(record))
            spool.expect_reader()
            self._follow(record, spool, self._guest.attach(number, spool.attach_offset))
        for number in unclaimed:
            self._guest.forget(number)

    async def end_commands(self, reason: Reason) -> None:
        """Once the guest is gone: keep the last of their output, and tell whoever waits."""
        for command in self._commands.values():
            command.spool.stop_waiting(for_absent_only=False)
        await asyncio.gather(*self._pumps, return_exceptions=True)
        for command in self._commands.values():
            if command.record.exit_code is None:
                command.end(cut_short(command.record, reason, command.spool))
        await asyncio.gather(*(self._history.save_end(c.record) for c in self._commands.values()))

    async def _start(self, record: Command, program: Program) -> CommandHandle:
        if len(self._pumps) + self._starting >= MAX_RUNNING_COMMANDS:
            raise CapacityError(
                f"The sandbox is running {MAX_RUNNING_COMMANDS} commands, which is the most. "
                "Wait for some to finish, or kill them."
            )
        spool = Spool(self._history.spool_path(record))
        self._starting += 1
        channel = None
        try:
            # Both at once. If the server dies with only one done, adoption undoes that one.
            inserted = self._history.save_start(record)
            if record.key:
                await inserted
            channel = await self._guest.run(channel_number(record.id), program)
            await inserted
        except BaseException as error:
            if channel:
                channel.release()
            with contextlib.suppress(PinfoldError):
                # Unless it was refused it may have run for a moment, and then its key is spent.
                if record.key and not isinstance(error, InvalidRequestError | CapacityError):
                    await self._history.save_end(cut_short(record, _CUT_AT_START, spool))
                else:
                    await self._history.forget(record)
            raise
        finally:
            self._starting -= 1
        return self._follow(record, spool, channel)

    def _follow(self, record: Command, spool: Spool, channel: Channel) -> CommandHandle:
        command = self._commands[record.id] = CommandHandle(record, spool, channel)
        pump = self._context.background.start(self._pump(command, channel))
        self._pumps.add(pump)
        pump.add_done_callback(self._pumps.discard)
        return command

    async def _pump(self, command: CommandHandle, channel: Channel) -> None:
        if not await command.pump(
            self.record.resources, Pace(self._context.fairness, self.record.id)
        ):
            return
        # Whoever waits for the exit goes first. The guest remembers it until it is released.
        await asyncio.sleep(0)
        await self._history.save_end(command.record)
        channel.release()
        del self._commands[command.record.id]
        self._finished += 1
        if self._finished % _PRUNE_EVERY == 0 or command.record.spooled_bytes > SEGMENT_BYTES:
            await self._history.prune(self.record.sandbox_id)

    def _note_culled(self, number: int) -> None:
        reason = functools.partial(explain_exit, "process_limit", self.record.resources)
        self._amend_reason(number, reason)

    def _amend_reason(self, number: int, reason: Callable[[Command], Reason]) -> None:
        # One at a time, so that a guest cannot queue work for the catalog without end.
        if self._noting is None or self._noting.done():
            amending = self._history.amend_reason(self.record, number, reason)
            self._noting = self._context.background.start(amending)
