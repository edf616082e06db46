"""One command: its record, its output and, while it runs, its channel."""

import asyncio
import contextlib
import dataclasses
import signal
from collections.abc import Sequence

from pinfold.control.fairness import Pace
from pinfold.control.spool import Spool
from pinfold.host.guest.channel import Channel, InputClosedError
from pinfold.model.errors import PinfoldError, SandboxStoppedError
from pinfold.model.execution import Exit, ExitCause, Output, Resources, TerminalSize
from pinfold.model.records import Command, Reason
from pinfold.model.units import MIB, format_duration, format_size, now_ms

STDIN_PATIENCE_S = 20


class StdinBlockedError(PinfoldError):
    status = 504
    default_code = "command_stdin_blocked"


def channel_number(command_id: str) -> int:
    """From the random end of the id, so that a restarted server can match the two up."""
    return int(command_id[-16:], 16)


def delegate_of(argv: Sequence[str]) -> str | None:
    """The user that it runs a program for, if it has a form that Vercel's clients send."""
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
    """The record of a command whose session ended first."""
    return dataclasses.replace(
        record,
        exit_code=128 + signal.SIGKILL,
        duration_ms=max(0, now_ms() - record.started_at),
        reason=Reason("session_ended", reason.message),
        output_bytes=spool.cursor,
        spooled_bytes=spool.disk_bytes,
    )


class CommandHandle:
    def __init__(self, record: Command, spool: Spool, channel: Channel | None = None) -> None:
        self.record = record
        self.spool = spool
        self.blame: Reason | None = None
        """Why the server killed a process of it. That explains a failure, should one follow."""
        self._channel = channel
        self._ended = asyncio.Event()
        self._stdin_turn = asyncio.Lock()
        if channel is None:
            self.end(record)

    async def wait(self) -> Command:
        await self._ended.wait()
        return self.record

    async def write_stdin(self, data: bytes, *, offset: int | None, close: bool) -> int:
        """Returns how many bytes stdin has taken in all."""
        if (channel := self._channel) is None or self._ended.is_set():
            raise InputClosedError("The command has ended, so its stdin is closed.")
        try:
            async with asyncio.timeout(STDIN_PATIENCE_S), self._stdin_turn:
                await channel.write(data, offset=offset)
                await channel.flush()
        except TimeoutError:
            raise StdinBlockedError(
                "The command is not reading its stdin. Send the rest again from bytesWritten.",
                details={"bytesWritten": channel.input_sent},
            ) from None
        if close:
            channel.end_input()
        return channel.input_sent

    def resize(self, size: TerminalSize) -> None:
        if self._channel:
            self._channel.resize(size)

    async def pump(self, resources: Resources, pace: Pace) -> bool:
        """Spool its output until it exits. False if the session went first."""
        assert self._channel
        with contextlib.suppress(SandboxStoppedError):
            while events := await self._channel.receive():
                if outputs := [event for event in events if isinstance(event, Output)]:
                    await self.spool.append(outputs)
                    self._channel.acknowledge(outputs[-1].end)
                if isinstance(last := events[-1], Exit):
                    reason = last.cause and explain_exit(
                        last.cause, resources, self.record, last.duration_ms
                    )
                    if last.code and last.cause != "timeout":
                        reason = self.blame or reason
                    ended = dataclasses.replace(
                        self.record,
                        exit_code=last.code,
                        duration_ms=last.duration_ms,
                        reason=reason,
                        output_bytes=self.spool.cursor,
                        spooled_bytes=self.spool.disk_bytes,
                    )
                    self.end(ended)
                    return True
                await pace.after_chunk(sum(len(output.data) for output in outputs))
        return False

    def end(self, record: Command) -> None:
        self.record = record
        self.spool.finish()
        self._ended.set()
