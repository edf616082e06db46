"""Finds a sandbox's commands by id, and converts them to a workspace's `CommandResult`."""

from contextlib import suppress

from pinfold.model.errors import InvalidRequestError, NotFoundError, SandboxStoppedError
from pinfold.sdk.commands.command import AsyncCommand
from pinfold.sdk.commands.results import CommandInterruptedError, OutputDroppedError
from pinfold.sdk.records import CommandInfo
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.workspace.backends.excerpt import Excerpt, command_result
from pinfold.workspace.records import CommandResult, CommandStatus

_KILLED = 137
_ENDINGS: dict[str, CommandStatus] = {"timeout": "timed_out", "session_ended": "interrupted"}
_SESSIONS_SEARCHED = 50


async def find_command(sandbox: AsyncSandbox, command_id: str) -> AsyncCommand:
    searched = 0
    async for session in sandbox.sessions():
        with suppress(NotFoundError, InvalidRequestError):
            return await sandbox.get_command(command_id, session_id=session.id)
        if (searched := searched + 1) == _SESSIONS_SEARCHED:
            break
    raise NotFoundError(f"The workspace has no command {command_id!r}.")


async def result_of(command: AsyncCommand, timeout: float | None, max_output: int) -> CommandResult:
    streams = {"stdout": Excerpt(max_output), "stderr": Excerpt(max_output)}
    try:
        if timeout is None:
            await _read(command, streams, follow=True)
            with suppress(CommandInterruptedError):
                await command.wait()
            info = command.info
        else:
            with suppress(TimeoutError, CommandInterruptedError):
                await command.wait(timeout=timeout)
            # Get the status first, so that a command reported as ended has its whole output.
            info = command.info
            await _read(command, streams, follow=False)
    except (NotFoundError, SandboxStoppedError):  # The sandbox was deleted under it.
        status = "interrupted" if command.info.exit_code is None else _status(command.info)
        streams["stderr"].add(b"\n[The sandbox was deleted, and the output with it.]")
        return command_result(command.id, status, command.info.exit_code, *streams.values())
    if info.exit_reason and info.exit_reason.code not in _ENDINGS:
        streams["stderr"].add(f"\n[{info.exit_reason.message}]".encode())
    return command_result(command.id, _status(info), info.exit_code, *streams.values())


async def _read(command: AsyncCommand, streams: dict[str, Excerpt], *, follow: bool) -> None:
    latest = streams["stdout"]
    async with command.output(follow=follow) as output:
        while True:
            try:
                async for chunk in output:
                    latest = streams[chunk.stream]
                    latest.add(chunk.data)
            except OutputDroppedError as gap:
                latest.skip(gap.size)  # The server does not say whose bytes they were.
            else:
                return


def _status(info: CommandInfo) -> CommandStatus:
    if info.exit_code is None:
        return "running"
    if info.exit_reason and info.exit_reason.code in _ENDINGS:
        return _ENDINGS[info.exit_reason.code]
    return "killed" if info.exit_code == _KILLED else "exited"
