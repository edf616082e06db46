"""A session that is running: its commands and its files."""

import asyncio
import contextlib
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pinfold.control.command import CommandHandle, channel_number, cut_short, explain_exit
from pinfold.control.context import Context
from pinfold.control.furnishing import placeholders, variables
from pinfold.control.history import CommandHistory
from pinfold.control.spool import SEGMENT_BYTES, Spool
from pinfold.host.guest.channel import Channel
from pinfold.host.guest.files import MAX_PATH_BYTES, Files
from pinfold.host.guest.link import Guest
from pinfold.host.guest.tunnel import Tunnel as Tunnel
from pinfold.model.errors import CapacityError, InvalidRequestError, PinfoldError
from pinfold.model.execution import ROOT, Program, SignalScope, TerminalSize
from pinfold.model.records import Command, Reason, Session, new_id
from pinfold.model.units import now_ms

MAX_RUNNING_COMMANDS = 256
_PRUNE_EVERY = 64


@dataclass(frozen=True, slots=True)
class CommandRequest:
    argv: Sequence[str]
    cwd: str | None
    env: Mapping[str, str]
    sudo: bool
    stdin: bool
    terminal: TerminalSize | None
    timeout_ms: int | None


class LiveSession:
    def __init__(
        self, context: Context, history: CommandHistory, record: Session, guest: Guest
    ) -> None:
        self.record = record
        self.persistent = self.has_drives = False
        self._context = context
        self._history = history
        self._guest = guest
        self._image = context.host.images.get(record.image_digest)
        self._environment = {**variables(context.surroundings), **self._image.env}
        self._commands: dict[str, CommandHandle] = {}
        self._pumps: set[asyncio.Task[None]] = set()
        self._starting = self._finished = 0
        self._noting: asyncio.Task[None] | None = None
        guest.on_culled = self._note_culled

    def absolute(self, path: str, cwd: str | None = None) -> str:
        """`..` stays: only the sandbox knows which components are symlinks."""
        joined = posixpath.join(self.record.cwd, cwd or "", path)
        if len(joined.encode(errors="surrogateescape")) > MAX_PATH_BYTES:
            field = "path" if path else "cwd"
            raise InvalidRequestError(f"{field}: over {MAX_PATH_BYTES} bytes once made absolute.")
        return "/" + "/".join(part for part in joined.split("/") if part not in ("", "."))

    def files(self, *, sudo: bool = False) -> Files:
        user = ROOT if sudo else self._image.user
        return Files(self._guest, user, durable=self.persistent or self.has_drives)

    async def run(self, request: CommandRequest) -> CommandHandle:
        if len(self._pumps) + self._starting >= MAX_RUNNING_COMMANDS:
            raise CapacityError(
                f"The sandbox is running {MAX_RUNNING_COMMANDS} commands, which is the most. "
                "Wait for some to finish, or kill them."
            )
        program = self._program(request)
        session, argv = self.record, list(program.argv)
        record = Command(new_id("cmd"), session.sandbox_id, session.id, argv, program.cwd, now_ms())
        self._starting += 1
        channel = None
        try:
            # Both at once. If the server dies with only one done, adoption undoes that one.
            inserted = self._history.save_start(record)
            channel = await self._guest.run(channel_number(record.id), program)
            await inserted
        except BaseException:
            if channel:
                channel.release()
            with contextlib.suppress(PinfoldError):
                await self._history.forget(record)
            raise
        finally:
            self._starting -= 1
        return self._follow(record, Spool(self._history.spool_path(record)), channel)

    async def dial(self, port: int) -> Tunnel:
        """A connection to a port on the sandbox's loopback. Close it."""
        return Tunnel(await self._guest.dial(port))

    def running_command(self, command_id: str) -> CommandHandle | None:
        return self._commands.get(command_id)

    def signal(self, command: CommandHandle, number: int, scope: SignalScope) -> None:
        command.spool.stop_waiting(for_absent_only=True)
        self._guest.signal(channel_number(command.record.id), number, scope)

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

    def _program(self, request: CommandRequest) -> Program:
        env = placeholders(self.record.network) | self._environment
        if request.sudo:
            user = self._image.user.partition(":")[0]
            env |= {"USER": "root", "LOGNAME": "root", "HOME": "/root", "SUDO_USER": user}
        if request.terminal:
            env.setdefault("TERM", "xterm-256color")
        return Program(
            argv=request.argv,
            user=ROOT if request.sudo else self._image.user,
            cwd=self.absolute("", request.cwd),
            env={**env, **self.record.env, **request.env},
            stdin=request.stdin,
            terminal=request.terminal,
            timeout_ms=request.timeout_ms,
        )

    def _follow(self, record: Command, spool: Spool, channel: Channel) -> CommandHandle:
        command = self._commands[record.id] = CommandHandle(record, spool, channel)
        pump = self._context.background.start(self._pump(command, channel))
        self._pumps.add(pump)
        pump.add_done_callback(self._pumps.discard)
        return command

    async def _pump(self, command: CommandHandle, channel: Channel) -> None:
        if not await command.pump(self.record.resources):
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
        # One at a time, so that a guest cannot queue work for the catalog without end.
        if self._noting is None or self._noting.done():
            reason = explain_exit("process_limit", self.record.resources)
            amending = self._history.amend_reason(self.record, number, reason)
            self._noting = self._context.background.start(amending)
