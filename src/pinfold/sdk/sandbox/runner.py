"""The half of a sandbox that runs commands and finds them again."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager

from pinfold.sdk.commands.command import AsyncOutput
from pinfold.sdk.commands.launch import attach, command_body
from pinfold.sdk.content import Content
from pinfold.sdk.session import SandboxLink
from pinfold.sdk.values import Duration, StrPath


class CommandRunner:
    def __init__(self, link: SandboxLink) -> None:
        self._link = link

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
