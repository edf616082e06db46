"""Implements the Agents SDK's session on one Pinfold sandbox."""

import asyncio
import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast
from urllib.parse import urlsplit

from agents.sandbox import errors
from agents.sandbox.materialization import MaterializationResult
from agents.sandbox.session import BaseSandboxSession
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.session.runtime_helpers import RESOLVE_WORKSPACE_PATH_COMMAND
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

from pinfold.integrations.openai_agents import persistence
from pinfold.integrations.openai_agents.accounts import add_accounts, make_root
from pinfold.integrations.openai_agents.options import PinfoldSandboxSessionState
from pinfold.integrations.openai_agents.processes import Processes
from pinfold.model.errors import ExecutableNotFoundError, NotFoundError, PinfoldError
from pinfold.sdk.commands.results import CommandInterruptedError, OutputLimitError
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.sandbox.keep_alive import keep_alive
from pinfold.sdk.transport.client import Client

_CANNOT_RUN = {ExecutableNotFoundError.default_code: 127, "executable_not_runnable": 126}
"""The exit code that a shell would give for each error in starting a program."""
_START_WAIT_SECONDS = 10.0
_WRITE_WAIT_SECONDS = 0.25
_READY = "/var/lib/openai-agents/ready-{name}"
"""This file marks the workspace as ready, which a state saved earlier does not record."""

logger = logging.getLogger(__package__)


async def was_started(sandbox: AsyncSandbox) -> bool:
    return await sandbox.files.exists(_READY.format(name=sandbox.name))


class Session(BaseSandboxSession):
    """Starts, saves and ends a sandbox, and runs commands and reads and writes files in it.

    A `user` argument names a Pinfold user, whose limits apply. No `sudo` program is involved.
    """

    state: PinfoldSandboxSessionState

    def __init__(
        self, sandbox: AsyncSandbox, state: PinfoldSandboxSessionState, client: Client
    ) -> None:
        self.sandbox = sandbox
        self._processes = Processes()
        self._environment: dict[str, str] | None = None
        self.state = state
        self._keep_alive: asyncio.Task[None] | None = None
        self._started = False
        self._client = client
        self._taken: str | None = None
        """The snapshot that the latest save took, if it took one."""

    # These methods start, save and end the session.

    async def running(self) -> bool:
        # The runner starts a session that it is handed only if this is false.
        try:
            return self._started and (await self.sandbox.refresh()).status == "running"
        except NotFoundError:
            return False

    async def _ensure_backend_started(self) -> None:
        await self.sandbox.resume()
        if self._keep_alive is None or self._keep_alive.done():
            warn = partial(
                logger.warning, "Sandbox %s could not be extended: %s", self.sandbox.name
            )
            self._keep_alive = asyncio.create_task(keep_alive(self.sandbox, warn))
        self._environment = None
        self._set_start_state_preserved(self.state.workspace_root_ready)

    async def _prepare_backend_workspace(self) -> None:
        if not self.state.workspace_root_ready:
            await make_root(self.sandbox, self.state.manifest)
        # Accounts must exist before a restore, which gives files back to their owners.
        await self.provision_manifest_accounts()

    async def provision_manifest_accounts(self) -> None:
        await add_accounts(self.sandbox, self.state.manifest)

    async def _apply_manifest(
        self, *, only_ephemeral: bool = False, provision_accounts: bool = True
    ) -> MaterializationResult:
        if provision_accounts and not only_ephemeral:
            await self.provision_manifest_accounts()
        return await super()._apply_manifest(
            only_ephemeral=only_ephemeral, provision_accounts=False
        )

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        """Always skip the restore: a workspace that differs from its save is the newer work."""
        return True

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def _after_start(self) -> None:
        await self.sandbox.files.write(_READY.format(name=self.sandbox.name), b"", sudo=True)
        self._started = True

    async def _after_start_failed(self) -> None:
        await self._end_keep_alive()

    async def _persist_snapshot(self) -> None:
        # The runner also stops a session that failed to start. That must not overwrite the save.
        if not self.state.workspace_root_ready:
            return
        replaced, self._taken = await self._saved_snapshot(), None
        try:
            await super()._persist_snapshot()
        except Exception as error:
            # The runner's next step is to delete the sandbox, and with it the only copy.
            with suppress(PinfoldError):
                rescue = self._taken or (await self.sandbox.snapshot()).id
                error.add_note(f"The sandbox's files are kept in the snapshot {rescue}.")
            raise
        if replaced:
            try:
                await persistence.discard(replaced, self._client)
            except PinfoldError as error:
                logger.warning("The snapshot %s could not be deleted: %s", replaced, error)

    async def _saved_snapshot(self) -> str | None:
        """Return the id of the snapshot in the last save, which the next save will delete."""
        store, dependencies = self.state.snapshot, self.dependencies
        if self.state.options.workspace_persistence != "snapshot":
            return None
        try:
            if not await store.restorable(dependencies=dependencies):
                return None
            with await store.restore(dependencies=dependencies) as saved:
                return persistence.referred_snapshot(cast(IO[bytes], saved))
        except Exception as error:  # The store may be anyone's code, and the save must go on.
            logger.warning("What the session last saved could not be read: %s", error)
            return None

    async def persist_workspace(self) -> io.IOBase:
        root = self.state.manifest.root
        native = self.state.options.workspace_persistence == "snapshot"
        if native and self._persist_workspace_skip_relpaths():
            logger.warning("A snapshot cannot leave out ephemeral paths, so a tar is saved.")
            native = False
        try:
            if native:
                self._taken = (await self.sandbox.snapshot()).id
                return cast(io.IOBase, persistence.reference_to(self._taken))
            return cast(io.IOBase, await persistence.save_tar(self.sandbox, root, self._unsaved()))
        except PinfoldError as error:
            raise errors.WorkspaceArchiveReadError(
                path=Path(root), context={"reason": error.message}, cause=error
            ) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self.state.manifest.root
        try:
            if not self.state.workspace_root_ready:
                await self._prepare_backend_workspace()
            await persistence.restore(self.sandbox, root, self._unsaved(), cast(IO[bytes], data))
        except PinfoldError as error:
            raise errors.WorkspaceArchiveWriteError(
                path=Path(root), message=error.message, cause=error
            ) from error

    def _unsaved(self) -> set[PurePosixPath]:
        paths = (
            self._persist_workspace_skip_relpaths() | self._workspace_resume_mount_skip_relpaths()
        )
        return {PurePosixPath(path.as_posix()) for path in paths}

    def _workspace_resume_mount_skip_relpaths(self) -> set[Path]:
        """Name the drives in the workspace, which a restore must not clear."""
        return set(map(Path, persistence.drives_within(self.sandbox, self.state.manifest.root)))

    async def _remove_workspace_entry_on_resume(self, path: Path) -> None:
        await self.sandbox.files.remove(path.as_posix(), recursive=True, sudo=True)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        try:
            url = urlsplit(await self.sandbox.url(port))
        except PinfoldError as error:
            raise errors.ExposedPortUnavailableError(
                port=port,
                exposed_ports=self.state.exposed_ports,
                reason="backend_unavailable",
                cause=error,
            ) from error
        tls = url.scheme == "https"
        return ExposedPortEndpoint(
            host=url.hostname or "", port=url.port or (443 if tls else 80), tls=tls, query=url.query
        )

    async def _before_shutdown(self) -> None:
        self._started = False
        await self._end_keep_alive()
        await super()._before_shutdown()

    async def _shutdown_backend(self) -> None:
        with suppress(NotFoundError):
            await self.sandbox.stop()

    async def delete(self) -> None:
        await self._before_shutdown()
        await self.sandbox.delete(missing_ok=True)
        self.state.deleted = True

    async def _end_keep_alive(self) -> None:
        task, self._keep_alive = self._keep_alive, None
        if task and not task.done():
            task.cancel()
            await asyncio.wait([task])

    # These methods run commands, and read and write files.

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
            options: dict[str, Any] = {"sudo": True}
        else:
            options = await self._command_options(sudo, timeout)
        with _reporting(argv):
            try:
                result = await sandbox.run(argv, **options)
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
        options = await self._command_options(sudo, timeout)
        wait = _START_WAIT_SECONDS if yield_time_s is None else yield_time_s
        with _reporting(argv):
            try:
                started = await sandbox.start(argv, pty=tty, open_stdin=tty, **options)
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
        """Return the handle that acts as `user`, and whether to pass it `sudo`."""
        name = user.name if isinstance(user, User) else user
        if name is None or name == "root":
            return self.sandbox, name == "root"
        return self.sandbox.as_user(name), False

    async def _command_options(self, sudo: bool, timeout: float | None) -> dict[str, Any]:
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
