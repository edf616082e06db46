"""Truncates a command's output to the size that the caller asked for."""

from pinfold.workspace.records import CommandResult, CommandStatus


class Excerpt:
    """An excerpt keeps the head and the tail of a stream of any length, in `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._head_size = limit // 2
        self._tail_size = limit - self._head_size
        self.omitted = 0

    def add(self, data: bytes) -> None:
        room = 0 if self.omitted else self._head_size - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(len(self._tail) - self._tail_size, 0)
        del self._tail[:excess]
        self.omitted += excess

    def skip(self, size: int) -> None:
        """Count `size` missing bytes as omitted, and discard the tail that came before them."""
        if size:
            self.omitted += len(self._tail) + size
            self._tail.clear()

    def text(self) -> str:
        gap = f"\n[... {self.omitted} bytes omitted ...]\n" if self.omitted else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")


def command_result(
    command_id: str, status: CommandStatus, exit_code: int | None, stdout: Excerpt, stderr: Excerpt
) -> CommandResult:
    return CommandResult(
        command_id,
        status,
        exit_code if status == "exited" else None,
        stdout.text(),
        stderr.text(),
        truncated=bool(stdout.omitted or stderr.omitted),
    )
