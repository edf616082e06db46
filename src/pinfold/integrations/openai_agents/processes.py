"""Tracks the commands that outlive the tool call that started them."""

import asyncio
import time
from contextlib import suppress

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate

from pinfold.model.errors import NotFoundError, PinfoldError, SandboxStoppedError
from pinfold.sdk.commands.command import SIGKILL, AsyncCommand
from pinfold.sdk.commands.results import CommandInterruptedError, OutputDroppedError

KEPT_CHARACTERS = 500_000
"""How much is kept from each end of the output that comes between two reads."""

_WRITE_SECONDS = 30
_NO_STDIN = "stdin is not available for this process"
"""The error text by which the Agents SDK's `write_stdin` tool knows that there is no stdin."""


class _Unread:
    """Buffers the output that the model has not yet read. If it is long, only its ends are kept."""

    def __init__(self) -> None:
        self._head = self._tail = ""
        self._length = 0

    def add(self, text: str) -> None:
        room = KEPT_CHARACTERS - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-KEPT_CHARACTERS:]
        self._length += len(text)

    def take(self) -> str:
        missing = self._length - len(self._head) - len(self._tail)
        gap = f"\n[{missing} characters left out]\n" if missing else ""
        text = self._head + gap + self._tail
        self._head, self._tail, self._length = "", "", 0
        return text


class _Process:
    """Tracks one running command, with a task that collects its output."""

    def __init__(self, command: AsyncCommand, *, tty: bool) -> None:
        self.command = command
        self.tty = tty
        self.used_at = time.monotonic()
        self.unread = _Unread()
        self._writing = asyncio.Lock()
        self.reader = asyncio.create_task(self._read())

    async def _read(self) -> int | PinfoldError:
        """Collect the output. Return the exit code, or any error: this task may go unawaited."""
        try:
            async with self.command.output() as output:
                while True:
                    try:
                        self.unread.add((await anext(output)).text)
                    except OutputDroppedError as gap:
                        self.unread.add(f"\n[{gap.size} bytes left out]\n")
                    except StopAsyncIteration:
                        break
            exit_code = await self.command.wait()
        except CommandInterruptedError as error:
            # The command may have exited 0 on SIGTERM, which the model would take for success.
            self.unread.add(f"\n[{error.message}]\n")
            return error.command.exit_code or 128 + SIGKILL
        except PinfoldError as error:
            return error
        if reason := self.command.info.exit_reason:
            self.unread.add(f"\n[{reason.message}]\n")
        return exit_code

    async def write(self, chars: str) -> None:
        if not self.tty:
            raise RuntimeError(_NO_STDIN)
        try:
            async with self._writing, asyncio.timeout(_WRITE_SECONDS):
                await self.command.write_stdin(chars)
        except TimeoutError:
            self.unread.add("\n[The command is not reading its input. Part of it was not sent.]\n")
        except PinfoldError as error:
            # A command that has just ended is no error here: the update reports its end.
            ended = isinstance(error, SandboxStoppedError)
            if not (ended or error.code == "command_stdin_unavailable"):
                raise

    async def end(self) -> None:
        self.reader.cancel()
        if self.command.info.exit_code is None:
            with suppress(NotFoundError, SandboxStoppedError):
                await self.command.kill(SIGKILL, scope="all")
                await self.command.wait()


class Processes:
    """Holds a session's running commands, each under the number by which the model knows it."""

    def __init__(self) -> None:
        self._all: dict[int, _Process] = {}

    async def adopt(
        self, command: AsyncCommand, *, tty: bool, wait: float, max_tokens: int | None
    ) -> PtyExecUpdate:
        """Track a command, and wait up to `wait` seconds. If there are too many, kill one."""
        number = pty_types.allocate_pty_process_id(set(self._all))
        process = self._all[number] = _Process(command, tty=tty)
        if len(self._all) > pty_types.PTY_PROCESSES_MAX:
            ages = [(key, each.used_at, each.reader.done()) for key, each in self._all.items()]
            if (oldest := pty_types.process_id_to_prune_from_meta(ages)) is not None:
                await self._all.pop(oldest).end()
        wait_ms = pty_types.clamp_pty_yield_time_ms(int(wait * 1000))
        return await self._update(number, process, wait_ms, max_tokens)

    async def write(
        self, number: int, chars: str, *, wait: float, max_tokens: int | None
    ) -> PtyExecUpdate:
        if (process := self._all.get(number)) is None:
            raise PtySessionNotFoundError(session_id=number)
        process.used_at = time.monotonic()
        if chars:
            await process.write(chars)
        wait_ms = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(wait * 1000), input_empty=not chars
        )
        return await self._update(number, process, wait_ms, max_tokens)

    async def end_all(self) -> None:
        ending, self._all = self._all.values(), {}
        await asyncio.gather(*(process.end() for process in ending))

    async def _update(
        self, number: int, process: _Process, wait_ms: int, max_tokens: int | None
    ) -> PtyExecUpdate:
        await asyncio.wait([process.reader], timeout=wait_ms / 1000)
        exit_code = None
        if process.reader.done():
            self._all.pop(number, None)
            outcome = 128 + SIGKILL if process.reader.cancelled() else process.reader.result()
            if isinstance(outcome, PinfoldError):
                raise outcome
            exit_code = outcome
        text, tokens = pty_types.truncate_text_by_tokens(process.unread.take(), max_tokens)
        return PtyExecUpdate(
            process_id=number if exit_code is None else None,
            output=text.encode(),
            exit_code=exit_code,
            original_token_count=tokens,
        )
