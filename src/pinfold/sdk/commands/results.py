"""Defines a command's output and result, and the errors that a client raises about a command."""

import codecs
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from pinfold.model.errors import PinfoldError, SandboxStoppedError
from pinfold.model.units import format_size
from pinfold.sdk.records import CommandInfo, Reason

_QUOTED_BYTES = 1000


@dataclass(frozen=True, slots=True)
class Chunk:
    """A chunk is a piece of a command's output, cut at no particular place."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    _before: bytes = field(default=b"", repr=False, compare=False)

    @property
    def text(self) -> str:
        """The UTF-8 characters that end in this chunk, so that none is split between two."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(self._before)
        return decoder.decode(self.data)


@dataclass(frozen=True, kw_only=True)
class Result:
    """A result holds the exit code and the output of a command that has ended."""

    command: CommandInfo = field(repr=False)
    exit_code: int
    exit_reason: Reason | None
    """Why it ended, if Pinfold or the kernel ended it."""
    stdout: bytes
    stderr: bytes

    @property
    def stdout_text(self) -> str:
        """`stdout` decoded as UTF-8, with U+FFFD for any invalid bytes."""
        return self.stdout.decode(errors="replace")

    @property
    def stderr_text(self) -> str:
        """`stderr` decoded as UTF-8, with U+FFFD for any invalid bytes."""
        return self.stderr.decode(errors="replace")


class CommandFailedError(PinfoldError):
    """A command that was run with `check` did not exit with 0. Look at `result`."""

    default_code = "command_failed"

    def __init__(self, result: Result) -> None:
        # Arguments may hold secrets, and stderr may hold escapes for the terminal that shows this.
        message = f"{shlex.quote(result.command.argv[0])} exited with {result.exit_code}."
        if result.exit_reason:
            message += f" {result.exit_reason.message}"
        if tail := result.stderr[-_QUOTED_BYTES:].decode(errors="replace").strip():
            message += f" Its stderr ends: {tail!r}"
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)


class CommandInterruptedError(SandboxStoppedError):
    """The session ended before the command did, so its exit code says nothing about its work.

    `command` is its `CommandInfo`. After `run` and `result`, `stdout` and `stderr` hold its output.
    """

    default_code = "session_ended"

    def __init__(self, command: CommandInfo, stdout: bytes = b"", stderr: bytes = b"") -> None:
        why = command.exit_reason.message if command.exit_reason else ""
        super().__init__(
            f"{shlex.quote(command.argv[0])} was cut short, because its sandbox stopped. {why}"
        )
        self.command = command
        self.stdout = stdout
        self.stderr = stderr

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.command, self.stdout, self.stderr)


class OutputLimitError(PinfoldError):
    """The command wrote more than `max_output`. Increase that limit, or stream the output.

    `stdout` and `stderr` hold what came within the limit.
    """

    default_code = "output_limit"

    def __init__(self, stdout: bytes, stderr: bytes) -> None:
        super().__init__(
            f"The command wrote more than {format_size(len(stdout) + len(stderr))}. "
            "Raise max_output, or stream the output."
        )
        self.stdout = stdout
        self.stderr = stderr

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stdout, self.stderr)


class OutputDroppedError(PinfoldError):
    """The server no longer keeps `size` bytes of the output. Iterate again to read past the gap."""

    default_code = "output_dropped"

    def __init__(self, size: int) -> None:
        super().__init__(f"The server no longer keeps {format_size(size)} of the command's output.")
        self.size = size

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.size,)
