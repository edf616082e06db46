"""The half of a sandbox that runs commands and finds them again."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager

from pinfold.sdk.commands.command import DEFAULT_MAX_OUTPUT, AsyncCommand, AsyncOutput, collect
from pinfold.sdk.commands.launch import attach, command_body, detach
from pinfold.sdk.commands.results import Result
from pinfold.sdk.content import Content
from pinfold.sdk.session import SESSION, SandboxLink
from pinfold.sdk.transport.api import Call
from pinfold.sdk.values import Duration, Size, StrPath, segment, size_in_bytes


class CommandRunner:
    def __init__(self, link: SandboxLink) -> None:
        self._link = link

    async def run(
        self,
        argv: Sequence[str],
        *,
        shell: bool = False,
        stdin: Content | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        pty: bool | tuple[int, int] = False,
        check: bool = False,
        max_output: Size = DEFAULT_MAX_OUTPUT,
    ) -> Result:
        """Run a command to its end, and return its exit code and output.

        `argv` is a list, or with `shell` a string for `sh -c`. `timeout` kills all that the command
        started, which gives 137. `pty` is true or `(cols, rows)`. With `check`, a failure raises
        `CommandFailedError`. The command is killed if this call is interrupted, or raises
        `OutputLimitError` because the two streams together passed `max_output`.

        A sandbox with the default timeout lasts as long as the command. If the sandbox stops
        first, this raises `CommandInterruptedError`, which holds the output.
        """
        limit = size_in_bytes(max_output)
        body = command_body(
            argv, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout, pty=pty
        )
        async with attach(self._link, body, stdin) as output:
            return await collect(output, check=check, limit=limit)

    def stream(
        self,
        argv: Sequence[str],
        *,
        shell: bool = False,
        stdin: Content | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        pty: bool | tuple[int, int] = False,
    ) -> AbstractAsyncContextManager[AsyncOutput]:
        """Like `run`, as a context manager that gives output of any size as it comes.

        If the block ends before the command does, the command is killed.
        """
        body = command_body(
            argv, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout, pty=pty
        )
        return attach(self._link, body, stdin)

    async def start(
        self,
        argv: Sequence[str],
        *,
        shell: bool = False,
        open_stdin: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        pty: bool | tuple[int, int] = False,
        idempotency_key: str | None = None,
    ) -> AsyncCommand:
        """Like `run`, but return at once. The command goes on whatever becomes of this process.

        If a command of this sandbox already has the `idempotency_key`, that one is returned, and
        nothing starts.
        """
        body = command_body(
            argv, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout, pty=pty
        )
        return await detach(self._link, body, open_stdin=open_stdin, key=idempotency_key)

    async def get_command(self, command_id: str, *, session_id: str | None = None) -> AsyncCommand:
        """Reattach to a command of the latest session, or of the one named."""
        path = f"{await self._session_path(session_id)}/cmd/{segment(command_id)}"
        answer = await self._link.api.json(Call("GET", path))
        return AsyncCommand(self._link.api, answer["command"])

    async def commands(
        self, *, session_id: str | None = None
    ) -> AsyncGenerator[AsyncCommand, None]:
        """The commands of the latest session, or of the one named, newest first."""
        path = f"{await self._session_path(session_id)}/cmd"
        async for raw in self._link.api.pages(path, "commands", {}):
            yield AsyncCommand(self._link.api, raw)

    async def _session_path(self, session_id: str | None) -> str:
        # Someone else may have resumed the sandbox since this handle last heard of it.
        return SESSION.format(session=segment(session_id or (await self._link.refresh()).id))
