"""Defines `LocalWorkspace`, and the local backend's `connect`."""

import asyncio
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pinfold.model.egress.git import basic_authorization
from pinfold.model.errors import InvalidRequestError
from pinfold.workspace.backends import common
from pinfold.workspace.backends.checkout import check_out
from pinfold.workspace.backends.local import files
from pinfold.workspace.backends.local.commands import LocalCommands
from pinfold.workspace.interface import MAX_OUTPUT, MAX_READ, Workspace, WorkspaceOptions
from pinfold.workspace.records import CommandResult, FileInfo, WorkspaceLostError, WorkspaceState

_T = TypeVar("_T")
# Commands inherit only these variables, since no list of what to withhold could name every secret.
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LC_[A-Z]+|TZ|TMPDIR|XDG_[A-Z]+_HOME|VIRTUAL_ENV"
    r"|(JAVA|CARGO|RUSTUP)_HOME|GOPATH|GOROOT|SSL_CERT_(FILE|DIR)|(?i:(https?|no)_proxy)"
)


async def connect(state: WorkspaceState, options: WorkspaceOptions) -> Workspace:
    _check(state, options)
    if state.data:
        workspace = LocalWorkspace(state, options)
        await workspace._wake()
        await asyncio.to_thread(workspace._commands.prune)
        return workspace

    name = state.name or uuid.uuid4().hex[:16]
    directory = os.path.abspath(os.path.expanduser(state.directory or ""))
    if state.source:
        await files.at(directory, lambda path: path.mkdir(parents=True, exist_ok=True))
    if (await files.at(directory, files.describe)).kind != "directory":
        raise InvalidRequestError(f"{directory} is not a directory.")
    home = Path(options.backend.get("records") or _default_records()).absolute() / name
    is_new = not home.exists()
    await files.at(str(home), lambda path: path.mkdir(0o700, parents=True, exist_ok=True))
    data = {"records": str(home), "ports": list(options.ports)}
    workspace = LocalWorkspace(replace(state, name=name, directory=directory, data=data), options)
    await workspace._wake()
    try:
        await check_out(workspace, is_new=is_new)
    except InvalidRequestError:
        if is_new:
            await workspace.delete()
        raise
    return workspace


def _default_records() -> Path:
    base = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(base, "pinfold", "workspaces")


def _check(state: WorkspaceState, options: WorkspaceOptions) -> None:
    if sys.platform == "win32":
        raise InvalidRequestError("A local workspace needs Linux or macOS. Use a sandbox.")
    if not state.directory:
        raise InvalidRequestError("A local workspace needs a directory.")
    if state.name is not None and not re.fullmatch(r"\w[\w.-]{0,127}", state.name):
        raise InvalidRequestError("A workspace's name has letters, digits, _, . and - only.")
    asked = {
        "an image": options.image,
        "drives": options.drives,
        "another user": options.user,
        "a snapshot": state.snapshot_id,
        "a network allow list": options.allow is not None and "*" not in options.allow,
    }
    if refused := [what for what, given in asked.items() if given]:
        raise InvalidRequestError(
            f"A local workspace has no isolation, and cannot have {' or '.join(refused)}. "
            "Use a sandbox."
        )


class LocalWorkspace(Workspace):
    """A local workspace runs commands as the caller, with all the caller's rights."""

    isolated = False

    def __init__(self, state: WorkspaceState, options: WorkspaceOptions) -> None:
        super().__init__(state, options)
        self._home = Path(state.data["records"])
        self._commands = LocalCommands(self._home)
        self._session = self._home / "session"
        """A symlink to a random id, absent while the workspace is stopped."""

    @property
    def preview_urls(self) -> Mapping[int, str]:
        return {port: f"http://localhost:{port}" for port in self.state.data["ports"]}

    def describe(self) -> str:
        return common.description(
            self,
            "You work directly on the user's own machine, with no isolation: commands have the "
            "user's rights, files and network. Stay inside the working directory.",
        )

    async def read_file(self, path: str, *, max_size: int = MAX_READ) -> bytes:
        return await self._at(path, lambda file: files.read(file, max_size))

    async def write_file(self, path: str, data: bytes) -> None:
        await self._at(path, lambda file: files.write(file, data))

    async def stat(self, path: str) -> FileInfo:
        return await self._at(path, files.describe)

    async def mkdir(self, path: str) -> None:
        await self._at(path, lambda new: new.mkdir(parents=True, exist_ok=True))

    async def list_directory(self, path: str = ".") -> list[FileInfo]:
        return await self._at(path, files.entries)

    async def wait(
        self, command_id: str, *, timeout: float | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        return await self._commands.wait(command_id, timeout, max_output)

    async def kill(self, command_id: str) -> None:
        await self._commands.kill(command_id)

    async def delete(self) -> None:
        await self._stop()
        await asyncio.to_thread(shutil.rmtree, self._home, ignore_errors=True)

    async def _start(
        self, command: str, token: str, cwd: str, env: Mapping[str, str], timeout: float | None
    ) -> str:
        await self._wake()
        inherited = {name: os.environ[name] for name in filter(_INHERITED.fullmatch, os.environ)}
        variables = {**inherited, **common.preview_variables(self.preview_urls), **env}
        await self._commands.start(
            token, common.shell_argv(command, token), cwd, variables, timeout
        )
        return token

    async def _find(self, token: str) -> str | None:
        return token if self._commands.has(token) else None

    async def _is_awake(self) -> bool:
        return self._session.is_symlink()

    async def _stop(self) -> None:
        self._session.unlink(missing_ok=True)
        await self._commands.interrupt_all()

    async def _extend(self, seconds: float) -> None:
        """Do nothing, since a local workspace has no deadline."""

    def _git_environment(self) -> dict[str, str]:
        env = super()._git_environment()
        if agent := os.environ.get("SSH_AUTH_SOCK"):
            env["SSH_AUTH_SOCK"] = agent
        source, token = self.state.source, self.options.git_token
        if source and source.repo and token:
            login = basic_authorization(self.options.git_username, token.strip())
            # After a redirect, git would send the header to the new place too.
            settings = {"extraHeader": f"Authorization: {login}", "followRedirects": "false"}
            env["GIT_CONFIG_COUNT"] = str(len(settings))
            for number, (name, value) in enumerate(settings.items()):
                env[f"GIT_CONFIG_KEY_{number}"] = f"http.{source.repo}.{name}"
                env[f"GIT_CONFIG_VALUE_{number}"] = value
        return env

    async def _at(self, path: str, action: Callable[[Path], _T]) -> _T:
        await self._wake()
        return await files.at(self.resolve(path), action)

    async def _wake(self) -> None:
        for needed in (self._home, Path(self.working_directory)):
            if not needed.is_dir():
                raise WorkspaceLostError(f"The workspace is gone: {needed} no longer exists.")
        with suppress(FileExistsError):
            self._session.symlink_to(uuid.uuid4().hex)
        session, known = os.readlink(self._session), self.state.data.get("session")
        if session != known:
            notice = common.RESTARTED if known else None
            await self._record(notice, data={**self.state.data, "session": session})
