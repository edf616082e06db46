"""A live session is one that is running. Its commands and file calls go through it."""

import asyncio
import contextlib
import functools
import signal
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any

from pinfold.control.commands.arguments import abridged
from pinfold.control.commands.command import CommandHandle, channel_number, cut_short, explain_exit
from pinfold.control.commands.fairness import Fairness, Pace
from pinfold.control.commands.history import CommandHistory
from pinfold.control.commands.spool import SEGMENT_BYTES, Spool
from pinfold.control.concurrency import Background, KeyedLocks
from pinfold.control.sessions.keep_alive import KeepAlive
from pinfold.control.settings import Settings
from pinfold.host.cancellation import uninterrupted
from pinfold.host.engines.contract import Instance
from pinfold.host.guest.channel import Channel
from pinfold.host.guest.files import Files
from pinfold.host.guest.link import Guest, session_ended
from pinfold.host.guest.tunnel import Tunnel as Tunnel
from pinfold.host.ssh.sshd import end_survivor, is_sshd
from pinfold.model.egress.policy import Policy
from pinfold.model.errors import (
    CapacityError,
    InvalidRequestError,
    PinfoldError,
    SandboxStoppedError,
)
from pinfold.model.machine.execution import Identity, Program, SignalTarget
from pinfold.model.machine.images import Image
from pinfold.model.records import Command, Reason, Session, new_id
from pinfold.model.units import now_ms

MAX_RUNNING_COMMANDS = 256
MAX_LINGERING_COMMANDS = 128
"""The most lingering commands per session: those that exited but left daemons that can print."""
_TOO_MANY_LINGER = (
    f"The daemons of over {MAX_LINGERING_COMMANDS} commands have output open in this sandbox, and "
    "this command's were quiet the longest. What they print from here on is not kept."
)
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)
_HURRY_AFTER_SIGNAL_S = 30
_PRUNE_EVERY = 64
_CUT_AT_START = Reason("session_ended", "The session or the server ended as the command started.")


class LiveSession:
    """Starts a running session's commands, and keeps their output until it ends."""

    def __init__(
        self,
        settings: Settings,
        history: CommandHistory,
        fairness: Fairness,
        background: Background,
        environment: Callable[[Image, Policy], dict[str, str]],
        record: Session,
        image: Image,
        guest: Guest,
    ) -> None:
        self.record = record
        self.image = image
        self.keep_alive = KeepAlive(settings, lambda: self.record)
        self.persistent = self.has_drives = False
        # A dump closes the link to the guest, and a pausable session outlives that.
        self.closed = asyncio.Future[str]() if record.pausable else guest.closed
        self.killed: asyncio.Future[Reason] = asyncio.get_running_loop().create_future()
        """A future that gets the reason if the whole session must die at once, even mid-stop."""
        self.lookups = asyncio.Semaphore(4)
        """The limit on reads of the accounts, which run as root and so count against no user."""
        self.checked_readers: set[str] = set()
        """The users who are known to own nothing in the groups that they may only read."""
        self.locks = KeyedLocks()
        self.stop_services: Callable[[], Awaitable[None]] | None = None
        """Stops the session's services gracefully. It is set once the session has any."""
        self._history = history
        self._fairness = fairness
        self._background = background
        self._linked = asyncio.Event()
        """An event that is set except during a dump, when the link to the guest may be closed."""
        self._linked.set()
        self._missed_signals: list[tuple[int, int, SignalTarget]] = []
        self._take_link(guest)
        self._environment = environment
        self._commands: dict[str, CommandHandle] = {}
        self._lingering: dict[CommandHandle, asyncio.Task[None]] = {}
        self._pumps: dict[asyncio.Task[None], CommandHandle] = {}
        self._starting = self._finished = 0
        self._start_ended = asyncio.Event()
        self._noting: asyncio.Task[None] | None = None
        history.open_session(record)

    async def carries_on(self) -> bool:
        """Wait for the end of any dump, and say whether the session still takes calls."""
        while self._is_being_dumped:
            await self._linked.wait()
        return not (self._guest.closed.done() or self.record.ending)

    def files(self, identity: Identity) -> Files:
        return Files(self._guest, identity, durable=self.persistent or self.has_drives)

    def base_environment(self) -> dict[str, str]:
        """Return the variables that the server and the image set. The sandbox's own go on top."""
        return self._environment(self.image, self.record.network)

    async def run(
        self,
        program: Program,
        *,
        user: str | None,
        key: str | None,
        keeps_alive: bool = False,
        service: str | None = None,
    ) -> CommandHandle:
        session = self.record
        record = Command(
            new_id("cmd"),
            session.sandbox_id,
            session.id,
            abridged(program.argv),
            program.cwd,
            now_ms(),
            user=user,
            terminal=program.terminal,
            key=key,
            keeps_alive=keeps_alive,
            service=service,
        )
        if key is None:
            return await self._start(record, program)
        async with self.locks.hold("command key", key):
            if (earlier := self._history.with_key_of(record)) is None:
                return await self._start(record, program)
            return self._commands.get(earlier.id) or self._history.reopen(earlier)

    async def dial(self, port: int) -> Tunnel:
        """Connect to a port on the sandbox's loopback. The caller closes the tunnel."""
        while True:
            await self.carries_on()
            try:
                return Tunnel(await self._guest.dial(port))
            except SandboxStoppedError:
                if not await self.carries_on():
                    raise

    def running_command(self, command_id: str) -> CommandHandle | None:
        return self._commands.get(command_id)

    def running_commands(self) -> list[CommandHandle]:
        return [*self._commands.values()]

    def signal(self, command: CommandHandle, number: int, scope: SignalTarget) -> None:
        if number in _ENDING_SIGNALS:
            command.spool.hurry(_HURRY_AFTER_SIGNAL_S)
        if self._is_being_dumped:
            self._missed_signals.append((channel_number(command.record.id), number, scope))
        else:
            self._guest.signal(channel_number(command.record.id), number, scope)

    def blame(self, channels: Iterable[int], reason: Reason) -> None:
        """Record why the host is killing these commands' processes, as their exit reason."""
        running = {channel_number(key): command for key, command in self._commands.items()}
        for number in channels:
            if command := running.get(number):
                command.blame = reason
            else:
                self._amend_reason(number, lambda _: reason)

    async def adopt_commands(self) -> None:
        """Reattach to an earlier server's commands, and forget any that never started."""
        unclaimed, never_started = set(self._guest.survivors), []
        for record in self._history.unfinished(self.record):
            if (number := channel_number(record.id)) in unclaimed:
                unclaimed.remove(number)
                self._follow(*self._reattach(record))
            else:
                never_started.append(record)
        for record in self._history.of_session(self.record) if unclaimed else ():
            number = channel_number(record.id)
            if number in unclaimed and self._history.spool_of(record).lingered:
                unclaimed.remove(number)
                self._linger(self._reattach(record)[0])
        self._dismiss(unclaimed)
        for record in never_started:
            await self._history.forget(record)

    @contextlib.asynccontextmanager
    async def unlinked(self, instance: Instance) -> AsyncIterator[None]:
        """Let a dump close the link to the guest. Afterwards, go on with the instance's new one.

        Commands that start meanwhile wait, and those that run keep their handles.
        """
        self._linked.clear()
        try:
            while self._starting:
                self._start_ended.clear()
                await self._start_ended.wait()
            for command in self._attached():
                command.expect_new_channel()
            yield
        finally:
            await uninterrupted(self._relink(instance.guest))

    async def settle_output(self) -> list[Command]:
        """Once the link is closed, stop spooling, and list the commands that have processes.

        The guest keeps what was not acknowledged, and sends it again on its next link.
        """
        while self._pumps:
            for pump, command in self._pumps.items():
                if command.record.exit_code is None or command in self._lingering:
                    pump.cancel()
            await asyncio.wait(self._pumps, return_when=asyncio.FIRST_COMPLETED)
        return [command.record for command in self._attached()]

    def pause_commands(self) -> None:
        """Once the dumped processes are killed, leave their commands to a later session."""
        self.closed.set_result("it was paused")
        commands = self._attached()
        self._commands.clear()
        self._lingering.clear()
        self._history.set_aside(self.record.sandbox_id, [each.record.id for each in commands])
        for command in commands:
            command.pause()

    async def prepare_to_end(self, reason: Reason) -> None:
        """Keep stalled readers from holding up any exit. Call it before processes are signalled."""
        if commands := self._attached():
            await asyncio.gather(*(command.catch_up() for command in commands))
        for command in commands:
            command.ending = reason

    async def end_commands(self, reason: Reason) -> None:
        """Once the guest is gone, spool the remaining output and record each command as ended."""
        for command in self._attached():
            command.spool.stop_waiting()
        while self._pumps:
            await asyncio.wait(self._pumps)
        for command in self._attached():
            if command.record.exit_code is None:
                command.end(cut_short(command.record, reason, command.spool))
            command.spool.finish()
        await asyncio.gather(*(self._history.save_end(c.record) for c in self._commands.values()))

    @property
    def _is_being_dumped(self) -> bool:
        return not self._linked.is_set()

    def _attached(self) -> list[CommandHandle]:
        return [*self._commands.values(), *self._lingering]

    def _take_link(self, guest: Guest) -> None:
        self._guest = guest
        self._background.start(self._explain_culled(guest))
        if self.record.pausable:
            guest.closed.add_done_callback(lambda _: self._notice_closed_link())

    def _notice_closed_link(self) -> None:
        if self._guest.closed.done() and not (self._is_being_dumped or self.closed.done()):
            self.closed.set_result(self._guest.closed.result())

    async def _relink(self, guest: Guest) -> None:
        if is_new := guest is not self._guest and not self.closed.done():
            await self.settle_output()
            guest.latest_quotas = self._guest.latest_quotas
            self._take_link(guest)
        unclaimed = set(guest.survivors if is_new else ())
        for command in self._attached():
            if (number := channel_number(command.record.id)) not in unclaimed:
                command.reattach(None)
                continue
            unclaimed.remove(number)
            command.reattach(channel := guest.attach(number, command.spool.attach_offset))
            if command in self._lingering:
                self._linger(command)
            else:
                self._follow(command, channel)
        self._dismiss(unclaimed)
        while self._missed_signals:
            guest.signal(*self._missed_signals.pop(0))
        self._linked.set()
        self._notice_closed_link()

    def _dismiss(self, channels: Iterable[int]) -> None:
        """End what an earlier link left in the guest, and no command's record claims."""
        for number in channels:
            if is_sshd(number):
                self._background.start(end_survivor(self._guest, number))
            else:
                self._guest.forget(number)

    async def _start(self, record: Command, program: Program) -> CommandHandle:
        if not await self.carries_on() and self.record.pausable:
            raise session_ended()  # Nothing has started, so a resumed session may use the key.
        if len(self._commands) + self._starting >= MAX_RUNNING_COMMANDS:
            raise CapacityError(
                f"The sandbox is running {MAX_RUNNING_COMMANDS} commands, which is the most. "
                "Wait for some to finish, or kill them."
            )
        self._starting += 1
        channel = None
        try:
            if record.key:
                await self._history.save_start(record)
            started = self._guest.run(channel_number(record.id), program)
            # Starting and recording overlap. If a crash leaves only one done, adoption undoes it.
            inserted = None if record.key else self._history.save_start(record)
            channel = await started
            if inserted:
                await inserted
        except BaseException as error:
            if channel:
                channel.release()
            with contextlib.suppress(PinfoldError):
                # Unless refused, the command may have run briefly, so its key must stay used.
                if record.key and not isinstance(error, InvalidRequestError | CapacityError):
                    spool = Spool(self._history.spool_path(record))
                    await self._history.save_end(cut_short(record, _CUT_AT_START, spool))
                else:
                    await self._history.forget(record)
            raise
        finally:
            self._starting -= 1
            self._start_ended.set()
        command = CommandHandle(record, self._history.new_spool(record), channel)
        self._follow(command, channel)
        return command

    def _reattach(self, record: Command) -> tuple[CommandHandle, Channel]:
        spool = self._history.spool_of(record)
        spool.finished = False
        if not spool.holds:
            spool.holds.expect_unnamed()
        channel = self._guest.attach(channel_number(record.id), spool.attach_offset)
        return CommandHandle(record, spool, channel), channel

    def _follow(self, command: CommandHandle, channel: Channel) -> None:
        self._commands[command.record.id] = command
        if ending := self.record.ending:
            command.ending = ending.reason
            command.spool.hurry()
        self._start_pump(command, self._pump(command, channel, self.keep_alive.hold_for(command)))

    def _start_pump(
        self, command: CommandHandle, work: Coroutine[Any, Any, None]
    ) -> asyncio.Task[None]:
        self._pumps[pump := self._background.start(work)] = command
        pump.add_done_callback(self._pumps.pop)
        return pump

    def _pace(self) -> Pace:
        return Pace(self._fairness, self.record.id)

    async def _pump(
        self, command: CommandHandle, channel: Channel, release: Callable[[], None]
    ) -> None:
        try:
            if not await command.pump(self.record, self._pace()):
                return
        finally:
            release()
        # Let waiters see the exit before it is saved. The guest keeps the exit until the release.
        await asyncio.sleep(0)
        await self._history.save_end(command.record)
        del self._commands[command.record.id]
        if command.spool.lingered:
            self._linger(command)
            await self._bound_lingering()
        else:
            channel.release()
        self._finished += 1
        is_due = self._finished % _PRUNE_EVERY == 0 or command.record.service
        if is_due or command.record.spooled_bytes > SEGMENT_BYTES:
            await self._history.prune(self.record.sandbox_id)

    def _linger(self, command: CommandHandle) -> None:
        def forget(_: object) -> None:
            if command.spool.finished or not self._is_being_dumped:
                self._lingering.pop(command, None)

        pump = self._start_pump(command, command.pump_daemons(self._pace()))
        self._lingering[command] = pump
        pump.add_done_callback(forget)

    async def _bound_lingering(self) -> None:
        """If too many commands linger, stop spooling the quietest of the user with the most."""
        if len(self._lingering) > MAX_LINGERING_COMMANDS:
            counts = Counter(each.record.user for each in self._lingering)
            quietest = min(
                self._lingering,
                key=lambda c: (bool(c.record.service), -counts[c.record.user], c.spool.appended_at),
            )
            if self._lingering.pop(quietest).cancel():
                await quietest.discard_daemons(_TOO_MANY_LINGER)

    async def _explain_culled(self, guest: Guest) -> None:
        """Record the reason on each finished command whose daemons the process limit kills."""
        reason = functools.partial(explain_exit, "process_limit", self.record.resources)
        async for number in guest.culled():
            self._amend_reason(number, reason)

    def _amend_reason(self, number: int, reason: Callable[[Command], Reason]) -> None:
        # Only one runs at a time, so that a guest cannot queue work for the catalog without end.
        if self._noting is None or self._noting.done():
            amending = self._history.amend_reason(self.record, number, reason)
            self._noting = self._background.start(amending)
