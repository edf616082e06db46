"""Defines the handles by which a caller controls a command in a sandbox and reads its output."""

import json
import os
import time
from contextlib import suppress
from typing import Final, Literal, Self, final

from pinfold.model.errors import (
    PinfoldError,
    SandboxPausedError,
    SandboxStoppedError,
    UnavailableError,
)
from pinfold.model.protocol.frames import CONTENT_TYPE, FrameKind
from pinfold.sdk.commands.results import (
    Chunk,
    CommandFailedError,
    CommandInterruptedError,
    OutputDroppedError,
    OutputLimitError,
    Result,
)
from pinfold.sdk.commands.streams import FrameReader, StdinWriter
from pinfold.sdk.content import Content
from pinfold.sdk.records import CommandInfo, parse
from pinfold.sdk.session import SESSION, SESSION_EXTRAS
from pinfold.sdk.transport.api import NO_ANSWER, Api, Call, connection_lost, error_from_record
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.backends.contract import TransportError
from pinfold.sdk.transport.facade import Facade, as_facade, method, mirrored, waited
from pinfold.sdk.values import Duration, Json, Size, seconds, size_in_bytes

DEFAULT_MAX_OUTPUT = "64M"
SIGKILL = 9
SIGTERM = 15

_SHORTEST_WAIT_SECONDS = 0.05
_TRANSIENT_CODES = ("unavailable", "sandbox_stream_closed")
_STREAMS: dict[int, Literal["stdout", "stderr"]] = {
    FrameKind.STDOUT: "stdout",
    FrameKind.STDERR: "stderr",
}

Daemons = Literal["skip", "replay", "follow"]


def new_reader_name() -> str:
    """Make the name under which the server keeps output for one reader."""
    return os.urandom(8).hex()


@final
class AsyncCommand:
    """Controls a running or ended command, which lives on the server with or without a handle."""

    def __init__(self, api: Api, raw: Json) -> None:
        self._api = api
        self._info = parse(CommandInfo, raw)

    @property
    def _path(self) -> str:
        return f"{SESSION.format(session=self._info.session_id)}/cmd/{self.id}"

    @property
    def _extras_path(self) -> str:
        return f"{SESSION_EXTRAS.format(session=self._info.session_id)}/cmd/{self.id}"

    @property
    def id(self) -> str:
        return self._info.id

    @property
    def info(self) -> CommandInfo:
        """The command's description, as of the last answer from the server."""
        return self._info

    def __repr__(self) -> str:
        return f"<AsyncCommand {self.id} {self._info.argv[0]!r} exit_code={self._info.exit_code}>"

    async def refresh(self) -> CommandInfo:
        """Fetch `info` again."""
        self._update_info(await self._api.json(Call("GET", self._path)))
        return self._info

    async def wait(self, *, timeout: Duration | None = None) -> int:
        """Wait for the exit code. After `timeout`, raise `TimeoutError`; the command runs on.

        Raises `CommandInterruptedError` if the session's end cut the command short.
        """
        query = {"wait": True, "keepAlive": True}
        deadline = None if timeout is None else time.monotonic() + seconds(timeout, "timeout")
        while self._info.exit_code is None:
            left = deadline and max(deadline - time.monotonic(), _SHORTEST_WAIT_SECONDS)
            try:
                self._update_info(
                    await self._api.json(Call("GET", self._path, query, timeout=left))
                )
            except SandboxPausedError as error:
                await self._raise_unless_resumed(error)
            except UnavailableError as error:
                if error.code != NO_ANSWER:
                    raise
                is_over = deadline is not None and time.monotonic() >= deadline
                if (await self.refresh()).exit_code is None and is_over:
                    raise TimeoutError(f"Command {self.id} is still running.") from None
        self._raise_if_interrupted()
        return self._info.exit_code

    async def result(self, *, check: bool = False, max_output: Size = DEFAULT_MAX_OUTPUT) -> Result:
        """Wait for the end, and return all the output. The options are those of `run`."""
        async with self.output(daemons="skip") as output:
            return await collect(output, check=check, limit=size_in_bytes(max_output))

    def output(self, *, follow: bool = True, daemons: Daemons = "replay") -> "AsyncOutput":
        """Read the output from its start: to the end, or without `follow` what there is now.

        `daemons` covers what background processes print after the command exits: `skip` it,
        `replay` what there is so far, or `follow` it until they have all closed their output.
        """
        return AsyncOutput(self, follow=follow, daemons=daemons)

    async def kill(
        self, signal: int = SIGTERM, *, scope: Literal["process", "group", "all"] = "group"
    ) -> None:
        """Send a signal, by its Linux number, to the process, its group, or all that it started.

        Does nothing if those processes have ended.
        """
        body = {"signal": int(signal), "scope": scope}
        call = Call("POST", f"{self._path}/kill", body=body, idempotent=signal == SIGKILL)
        with suppress(SandboxStoppedError):
            await self._api.json(call)

    async def write_stdin(self, data: Content) -> None:
        """Append to the stdin of a command started with `open_stdin`. A full pipe blocks this call.

        Handles may take turns, but must not write at the same time.
        """
        writer = self._stdin()
        await writer.seek_end()
        await writer.write(data)

    async def close_stdin(self) -> None:
        """Close the command's stdin, so that it reads end-of-file."""
        writer = self._stdin()
        await writer.seek_end()
        await writer.close()

    async def resize(self, *, cols: int, rows: int) -> None:
        """Set the size of the terminal of a command started with `pty`."""
        path = f"{self._extras_path}/resize"
        await self._api.json(Call("POST", path, body={"cols": cols, "rows": rows}, idempotent=True))

    def _stdin(self) -> StdinWriter:
        return StdinWriter(self._api, f"{self._extras_path}/stdin")

    async def _raise_unless_resumed(self, error: SandboxPausedError) -> None:
        """Raise `error` if the pause still lasts, since asking again would end that pause."""
        info = await self.refresh()
        if info.exit_code is None and info.session_id == error.details.get("sessionId"):
            raise error

    def _raise_if_interrupted(self) -> None:
        if self._info.exit_reason and self._info.exit_reason.code == "session_ended":
            raise CommandInterruptedError(self._info)

    def _update_info(self, answer: Json) -> None:
        if self._info.exit_code is None:  # Answers to concurrent calls arrive in any order.
            self._info = parse(CommandInfo, answer["command"])


@final
class AsyncOutput:
    """Iterates over a command's `Chunk`s. A broken connection loses and repeats nothing.

    To stop early and free the connection at once, use it as a context manager.
    """

    def __init__(
        self,
        command: AsyncCommand,
        *,
        follow: bool,
        daemons: Daemons = "skip",
        started: tuple[str, FrameReader] | None = None,
    ) -> None:
        """Set up a reader. `started` is the name and stream from the call that ran the command."""
        self._command = command
        self._follow = follow
        self._daemons = daemons
        self._name = started[0] if started else new_reader_name()
        self._frames = started[1] if started else None
        self._started_command = self._must_release = started is not None
        self._cursor = 0
        self._ended = False
        self._tails = {"stdout": b"", "stderr": b""}
        self._backoff = command._api.backoff()

    @property
    def command(self) -> AsyncCommand:
        """The command. Its `info` has the exit code once the output has been read to the end."""
        return self._command

    def __repr__(self) -> str:
        return f"<AsyncOutput of {self._command.id}>"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while not self._ended:
            kind, payload = await self._next_frame()
            if kind == FrameKind.RECORD:
                await self._handle(json.loads(payload))
            elif payload and (stream := _STREAMS.get(kind)):
                before = self._tails[stream]
                self._tails[stream] = (before + payload[-3:])[-3:]
                self._backoff.note_progress()
                return Chunk(stream, payload, before)
        if self._started_command:
            self._command._raise_if_interrupted()
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._ended = True
        await self._disconnect()
        with self._command._api.backend.shielded():
            await self._release_reader()

    async def _next_frame(self) -> tuple[int, bytes]:
        while True:
            if self._frames is None:
                query = {
                    "cursor": self._cursor,
                    "follow": self._follow,
                    "daemons": self._daemons,
                    "reader": self._name,
                    "keepAlive": True,
                }
                path = f"{self._command._path}/logs"
                call = Call("GET", path, query, accept=CONTENT_TYPE, timeout=None)
                self._frames = FrameReader(await self._command._api.open(call))
                self._must_release = True
            try:
                kind, cursor, payload = await self._frames.next()
            except TransportError as error:
                await self._recover(connection_lost(error))
            except BaseException:
                # An interrupted read leaves the connection unusable, but the cursor is still valid.
                await self._disconnect()
                raise
            else:
                self._cursor = max(self._cursor, cursor)
                return kind, payload

    async def _handle(self, record: Json) -> None:
        """Act on a JSON record among the frames. An empty one is a keep-alive."""
        if "error" in record:
            await self._recover(error_from_record(record["error"]))
        elif "dropped" in record:
            raise OutputDroppedError(record["dropped"])
        elif not record:
            self._backoff.note_progress()
        elif "command" in record and self._frames:
            self._command._update_info(record)
            self._ended, self._must_release = True, "confirm" in record
            await self._frames.finish()
            await self._release_reader()
        elif "confirm" in record:
            await self._confirm({"received": self._cursor})

    async def _release_reader(self) -> None:
        """Tell the server to stop keeping output for this reader."""
        if self._must_release:
            self._must_release = False
            await self._confirm({"done": True})

    async def _confirm(self, query: Json) -> None:
        """Acknowledge the output that this reader has received, so the server can discard it."""
        call = Call("GET", self._command._path, {"reader": self._name, **query})
        try:
            await self._command._api.json(call)
        except BaseException as error:
            # The command may be blocked on this acknowledgement. A reconnect sends the cursor too.
            await self._disconnect()
            if not isinstance(error, PinfoldError):
                raise

    async def _recover(self, error: PinfoldError) -> None:
        """Disconnect and back off before reconnecting. Raise `error` unless it is transient."""
        await self._disconnect()
        if isinstance(error, SandboxPausedError):
            await self._command._raise_unless_resumed(error)
            return
        if not isinstance(error, UnavailableError) and error.code not in _TRANSIENT_CODES:
            raise error
        await self._backoff.wait_or_raise(error)

    async def _disconnect(self) -> None:
        frames, self._frames = self._frames, None
        if frames:
            await frames.close()


async def collect(output: AsyncOutput, *, check: bool, limit: int) -> Result:
    """Read `output` into a `Result`. Past `limit` bytes, raise `OutputLimitError`."""
    collected = {"stdout": bytearray(), "stderr": bytearray()}
    room = limit
    try:
        async for chunk in output:
            collected[chunk.stream] += chunk.data[:room]
            if (room := room - len(chunk.data)) < 0:
                raise OutputLimitError(bytes(collected["stdout"]), bytes(collected["stderr"]))
        exit_code = await output.command.wait()
    except CommandInterruptedError as error:
        error.stdout, error.stderr = bytes(collected["stdout"]), bytes(collected["stderr"])
        raise
    result = Result(
        command=output.command.info,
        exit_code=exit_code,
        exit_reason=output.command.info.exit_reason,
        stdout=bytes(collected["stdout"]),
        stderr=bytes(collected["stderr"]),
    )
    if check and exit_code != 0:
        raise CommandFailedError(result)
    return result


@final
class Output(Facade[AsyncOutput]):
    """Iterates over a command's `Chunk`s. A broken connection loses and repeats nothing.

    To stop early and free the connection at once, use it as a context manager.
    """

    @property
    def command(self) -> "Command":
        """The command. Its `info` has the exit code once the output has been read to the end."""
        return Command(self._inner.command)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            return finish(anext(self._inner))
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        finish(self._inner.__aexit__())


@final
class Command(Facade[AsyncCommand]):
    """Controls a running or ended command, which lives on the server with or without a handle."""

    id: Final[str] = mirrored(AsyncCommand.id)
    info: Final[CommandInfo] = mirrored(AsyncCommand.info)

    refresh = method(waited(AsyncCommand.refresh))
    wait = method(waited(AsyncCommand.wait))
    result = method(waited(AsyncCommand.result))
    output = method(as_facade(Output, AsyncCommand.output))
    kill = method(waited(AsyncCommand.kill))
    write_stdin = method(waited(AsyncCommand.write_stdin))
    close_stdin = method(waited(AsyncCommand.close_stdin))
    resize = method(waited(AsyncCommand.resize))
