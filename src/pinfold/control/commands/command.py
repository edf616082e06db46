"""A command has a record, its output and, while it runs, a channel to the guest."""

import asyncio
import contextlib
import dataclasses
import signal
from collections.abc import Sequence

from pinfold.control.commands.fairness import Pace
from pinfold.control.commands.refusals import LAST_WORDS_BYTES, explain_refusal
from pinfold.control.commands.spool import Spool
from pinfold.host.guest.channel import Channel, InputClosedError
from pinfold.model.errors import PinfoldError, SandboxPausedError, SandboxStoppedError
from pinfold.model.machine.execution import Exit, ExitCause, Output, Resources, Stream, TerminalSize
from pinfold.model.records import Command, Reason, Session
from pinfold.model.units import KIB, MIB, format_duration, format_size, now_ms

STDIN_PATIENCE_S = 20
_CATCH_UP_S = 2
_CATCH_UP_BYTES = 4 * MIB
"""The most output that `catch_up` awaits. Buffers hold less, so more means a busy command."""
_FLOOD_BATCH_BYTES = 128 * KIB
"""After a batch this large the next is left to grow, since much of a batch's cost is fixed."""


class StdinBlockedError(PinfoldError):
    """A write to a command's stdin timed out, because the command is not reading it."""

    status = 504
    default_code = "command_stdin_blocked"


def channel_number(command_id: str) -> int:
    """Derive a command's channel from its id, so that a restarted server can match the two up."""
    return int(command_id[-16:], 16)


def delegate_of(argv: Sequence[str]) -> str | None:
    """Name the user that a command line switches to, in the forms that Vercel's clients send."""
    match argv:
        case ["sudo", "-u", name, *_] | ["/usr/bin/setpriv", "--pdeathsig", _, "--reuid", name, *_]:
            return name
    return None


def explain_exit(
    cause: ExitCause, resources: Resources, command: Command, duration_ms: int = 0
) -> Reason:
    user = command.user or delegate_of(command.argv)
    if user and cause != "timeout":
        what = "ran out of memory" if cause == "out_of_memory" else "had too many processes"
        advice = "`pinfold user ls` shows its limits."
        return Reason(cause, f"The user {user!r}, or the whole sandbox, {what}. {advice}")
    messages = {
        "timeout": f"The command was killed at its timeout, after {format_duration(duration_ms)}.",
        "out_of_memory": "The sandbox ran out of memory, and the kernel killed its largest process."
        f" Its limit is {format_size(resources.memory_mib * MIB)}; give it more memory."
        " If it used less, all sandboxes together filled the machine.",
        "process_limit": f"The sandbox reached its limit of {resources.processes} processes and "
        "threads, and the command that had the most was killed.",
    }
    return Reason(cause, messages[cause])


def cut_short(record: Command, reason: Reason, spool: Spool) -> Command:
    """Return the record of a command whose session ended before it did."""
    return dataclasses.replace(
        record,
        exit_code=128 + signal.SIGKILL,
        duration_ms=max(0, now_ms() - record.started_at),
        reason=_session_ended(reason),
        output_bytes=spool.cursor,
        spooled_bytes=spool.disk_bytes,
    )


def paused_error(record: Command) -> SandboxPausedError:
    return SandboxPausedError(
        f"The sandbox is paused. The command {record.id} carries on when it is resumed.",
        details={"commandId": record.id, "sessionId": record.session_id},
    )


def _session_ended(why: Reason) -> Reason:
    return Reason("session_ended", why.message)


class CommandHandle:
    """Moves one command's output from the guest to its spool, and takes its input."""

    def __init__(self, record: Command, spool: Spool, channel: Channel | None = None) -> None:
        self.record = record
        self.spool = spool
        self.blame: Reason | None = None
        """The reason why the server killed one of its processes, reported if the command fails."""
        self.ending: Reason | None = None
        """The reason why its session is ending. It is reported for any later exit."""
        self.is_paused = False
        """Whether its sandbox was paused. A resume makes a new handle, so this one is over."""
        self._channel = channel
        self._reattached: asyncio.Event | None = None
        """The event that ends the wait for a new channel, while there is one."""
        self._missed_size: TerminalSize | None = None
        self._ended = asyncio.Event()
        self._stdin_turn = asyncio.Lock()
        self._held_up = False
        self._after_exit: list[Output] = []
        self._last_words = b""
        if channel is None or record.exit_code is not None:
            self._ended.set()

    async def wait(self) -> Command:
        await self._ended.wait()
        if self.record.exit_code is None:
            self.require_unpaused()
        return self.record

    def require_unpaused(self) -> None:
        if self.is_paused:
            raise paused_error(self.record)

    def expect_new_channel(self) -> None:
        """Bear with the loss of the channel until `reattach`, as its session is being dumped."""
        self._reattached = asyncio.Event()

    def reattach(self, channel: Channel | None) -> None:
        """Go on with a new channel, or with None the old one, whatever has become of that."""
        self._channel = channel or self._channel
        reattached, self._reattached = self._reattached, None
        if reattached:
            reattached.set()
        if size := self._missed_size:
            self._missed_size = None
            self.resize(size)

    def pause(self) -> None:
        """Send away whoever waits for the command, which neither ends nor goes on."""
        self.is_paused = True
        self.reattach(None)
        if self.spool.exit_cursor is None:
            self.spool.mark_exit()
        self.spool.finish()
        self._ended.set()

    async def write_stdin(self, data: bytes, *, offset: int | None, close: bool) -> int:
        """Write to the command's stdin, and return the total bytes written to it so far."""
        self.require_unpaused()
        if self._channel is None or self._ended.is_set():
            raise InputClosedError("The command has ended, so its stdin is closed.")
        try:
            async with asyncio.timeout(STDIN_PATIENCE_S), self._stdin_turn:
                channel = await self._write(data, offset)
        except TimeoutError:
            raise StdinBlockedError(
                "The command is not reading its stdin. Send the rest again from bytesWritten.",
                details={"bytesWritten": self._channel.input_sent},
            ) from None
        if close:
            channel.end_input()
        return channel.input_sent

    async def _write(self, data: bytes, offset: int | None) -> Channel:
        """Write input, and write it again at the same offset if the channel is replaced."""
        while True:
            if self._reattached:
                await self._reattached.wait()
            self.require_unpaused()
            channel = self._channel
            assert channel
            try:
                if offset is None:
                    await channel.write(b"")  # A reattached channel has yet to learn its offset.
                    offset = channel.input_sent
                await channel.write(data, offset=offset)
                await channel.flush()
            except SandboxStoppedError:
                if not (self._reattached or self.is_paused or self._channel is not channel):
                    raise
            else:
                return channel

    def resize(self, size: TerminalSize) -> None:
        if self._reattached:
            self._missed_size = size
        elif self._channel:
            self._channel.resize(size)

    async def catch_up(self) -> None:
        """Stop waiting for stalled readers, and wait briefly for an exit that they delayed."""
        spool, enough = self.spool, self.spool.cursor + _CATCH_UP_BYTES
        was_held_up = self._held_up
        spool.hurry()
        if was_held_up:
            await spool.until(lambda: self._ended.is_set() or spool.cursor > enough, _CATCH_UP_S)

    async def pump(self, session: Session, pace: Pace) -> bool:
        """Spool the output until the command exits. Return False if the session ends first."""
        assert self._channel
        with contextlib.suppress(SandboxStoppedError):
            while events := await self._channel.receive():
                at = next((i for i, e in enumerate(events) if isinstance(e, Exit)), len(events))
                size = await self._keep(_outputs(events[:at]))
                if at < len(events) and isinstance(last := events[at], Exit):
                    self._after_exit = _outputs(events[at:])
                    self.end(self._exited(last, session), lingers=last.lingers)
                    return True
                await pace.after_chunk(size)
                if size >= _FLOOD_BATCH_BYTES:
                    await self._channel.gather()
        return False

    async def pump_daemons(self, pace: Pace) -> None:
        """Spool what is printed after the exit, until nothing holds the pipes any more."""
        assert self._channel
        outputs, self._after_exit = self._after_exit, []
        try:
            await self._keep(outputs)
            while events := await self._channel.receive():
                await pace.after_chunk(await self._keep(_outputs(events)))
        except SandboxStoppedError:
            if self._reattached:
                return
        self._channel.release()
        self.spool.finish()

    async def discard_daemons(self, why: str) -> None:
        """Stop keeping daemons' output, and append `why` to it. Cancel `pump_daemons` first."""
        assert self._channel
        self._channel.release()
        self.spool.stop_waiting()
        notice = f"pinfold: {why}\n".encode()
        await self.spool.append([Output(Stream.STDERR, notice, self.spool.attach_offset)])
        self.spool.finish()

    def end(self, record: Command, *, lingers: bool = False) -> None:
        self.record = record
        self.spool.mark_exit(lingers=lingers)
        self._ended.set()

    async def _keep(self, outputs: list[Output]) -> int:
        assert self._channel
        if outputs:
            self._held_up = True  # Others see this only if the spool makes it wait.
            await self.spool.append(outputs)
            self._held_up = False
            self._channel.acknowledge(outputs[-1].end)
            self._last_words = _last_words(self._last_words, outputs)
        return sum(len(output.data) for output in outputs)

    def _exited(self, end: Exit, session: Session) -> Command:
        reason = None
        if end.cause:
            reason = explain_exit(end.cause, session.resources, self.record, end.duration_ms)
        elif end.code and session.engine == "container":
            reason = explain_refusal(end.code, self._last_words)
        if end.code and end.cause != "timeout":
            reason = self.blame or reason
        if self.ending and end.cause != "timeout":
            reason = _session_ended(self.ending)
        return dataclasses.replace(
            self.record,
            exit_code=end.code,
            duration_ms=end.duration_ms,
            reason=reason,
            output_bytes=self.spool.cursor,
            spooled_bytes=self.spool.disk_bytes,
        )


def _outputs(events: Sequence[Output | Exit]) -> list[Output]:
    return [event for event in events if isinstance(event, Output)]


def _last_words(earlier: bytes, outputs: Sequence[Output]) -> bytes:
    """Return the end of the output, of both streams as they came, given its end before these."""
    words = b""
    for output in reversed(outputs):
        if len(words := bytes(output.data[-LAST_WORDS_BYTES:]) + words) >= LAST_WORDS_BYTES:
            break
    return (earlier + words)[-LAST_WORDS_BYTES:]
