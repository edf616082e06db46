"""The half of a session that runs commands, and reads and writes files."""

import io
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from agents.sandbox import errors
from agents.sandbox.session import BaseSandboxSession
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.session.runtime_helpers import RESOLVE_WORKSPACE_PATH_COMMAND
from agents.sandbox.types import ExecResult, User

from pinfold.integrations.openai_agents.processes import Processes
from pinfold.model.errors import ExecutableNotFoundError, NotFoundError, PinfoldError
from pinfold.sdk.commands.results import CommandInterruptedError, OutputLimitError
from pinfold.sdk.sandbox.sandbox import AsyncSandbox

_CANNOT_RUN = {ExecutableNotFoundError.default_code: 127, "executable_not_runnable": 126}
"""The exit codes that a shell would give."""
_START_WAIT_SECONDS = 10.0
_WRITE_WAIT_SECONDS = 0.25


class Operations(BaseSandboxSession):
    """A `user` is Pinfold's own, with its limits, so no `sudo` program is involved."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self.sandbox = sandbox
        self._processes = Processes()
        self._environment: dict[str, str] | None = None

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._exec_internal(*argv, timeout=timeout, user=user)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: str | User | None = None
    ) -> ExecResult:
        argv = [str(word) for word in command]
        sandbox, sudo = self._acting_as(user)
        if user is None and command[:4] == RESOLVE_WORKSPACE_PATH_COMMAND:
            # The SDK's check of a path names no user, yet must see into each user's directories.
            setting: dict[str, Any] = {"sudo": True}
        else:
            setting = await self._setting(sudo, timeout)
        with _reporting(argv):
            try:
                result = await sandbox.run(argv, **setting)
            except PinfoldError as error:
                if error.code not in _CANNOT_RUN:
                    raise
                message = error.message.encode()
                return ExecResult(stdout=b"", stderr=message, exit_code=_CANNOT_RUN[error.code])
        if result.exit_reason and result.exit_reason.code == "timeout":
            output = {"stdout": result.stdout, "stderr": result.stderr}
            raise errors.ExecTimeoutError(command=argv, timeout_s=timeout, context=output)
        return ExecResult(stdout=result.stdout, stderr=result.stderr, exit_code=result.exit_code)

    async def _exec_checked_nonzero(self, *command: str | Path) -> ExecResult:
        if command[0] != "chgrp":
            return await super()._exec_checked_nonzero(*command)
        # This is an entry's `group`, and only root can give a file to any group.
        result = await self.exec("chgrp", "-h", "--", *command[1:], shell=False, user="root")
        if not result.ok():
            raise errors.ExecNonZeroError(result, command=command)
        return result

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        sandbox, sudo = self._acting_as(user)
        setting = await self._setting(sudo, timeout)
        wait = _START_WAIT_SECONDS if yield_time_s is None else yield_time_s
        with _reporting(argv):
            try:
                started = await sandbox.start(argv, pty=tty, open_stdin=tty, **setting)
            except PinfoldError as error:
                if error.code not in _CANNOT_RUN:
                    raise
                return PtyExecUpdate(None, error.message.encode(), _CANNOT_RUN[error.code], None)
            return await self._processes.adopt(
                started, tty=tty, wait=wait, max_tokens=max_output_tokens
            )

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        wait = _WRITE_WAIT_SECONDS if yield_time_s is None else yield_time_s
        with _reporting(["write_stdin"]):
            return await self._processes.write(
                session_id, chars, wait=wait, max_tokens=max_output_tokens
            )

    async def pty_terminate_all(self) -> None:
        await self._processes.end_all()

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        place = await self._validate_path_access(path)
        sandbox, sudo = self._acting_as(user)
        with _reading(path):
            return io.BytesIO(await sandbox.files.read_bytes(place.as_posix(), sudo=sudo))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        place, content = await self._validate_path_access(path), bytearray()
        with _reading(path):
            async with aclosing(self.sandbox.files.read_chunks(place.as_posix())) as chunks:
                while len(content) < max_bytes and (chunk := await anext(chunks, None)):
                    content += chunk
        return bytes(content[:max_bytes])

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        place = await self._validate_path_access(path, for_write=True)
        sandbox, sudo = self._acting_as(user)
        try:
            await sandbox.files.write(place.as_posix(), cast(IO[bytes], data), sudo=sudo)
        except PinfoldError as error:
            raise errors.WorkspaceArchiveWriteError(
                path=place, message=error.message, cause=error
            ) from error

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    def _acting_as(self, user: str | User | None) -> tuple[AsyncSandbox, bool]:
        """The handle to call, and its `sudo`."""
        name = user.name if isinstance(user, User) else user
        if name is None or name == "root":
            return self.sandbox, name == "root"
        return self.sandbox.as_user(name), False

    async def _setting(self, sudo: bool, timeout: float | None) -> dict[str, Any]:
        manifest = self.state.manifest
        if self._environment is None:
            self._environment = await manifest.environment.resolve()
        return {"cwd": manifest.root, "env": self._environment, "sudo": sudo, "timeout": timeout}


@contextmanager
def _reporting(argv: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except PinfoldError as error:
        context: dict[str, object] = {"code": error.code}
        if isinstance(error, OutputLimitError | CommandInterruptedError):
            context |= {"stdout": error.stdout, "stderr": error.stderr}
        raise errors.ExecTransportError(
            command=argv, message=error.message, context=context, cause=error
        ) from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
    except PinfoldError as error:
        context = {"code": error.code, "reason": error.message}
        raise errors.WorkspaceArchiveReadError(path=path, context=context, cause=error) from error
