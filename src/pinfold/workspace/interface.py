"""The workspace as its users see it, and the part of it that all backends share."""

import hashlib
import logging
import posixpath
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.workspace.options import Hook, WorkspaceOptions
from pinfold.workspace.results import CommandResult, FileInfo, Notice
from pinfold.workspace.state import WorkspaceState

MAX_OUTPUT = 50_000
MAX_READ = 64 * 2**20
_MAX_COMMAND = 120_000  # Linux takes 128 KiB in one argument.

_log = logging.getLogger("pinfold.workspace")


class Workspace(ABC):
    """Files and commands somewhere. Get one from `connect`; it runs on asyncio.

    Paths are absolute or start at `working_directory`. Durations are seconds. Failures are
    `PinfoldError`s: `NotFoundError` for a missing path or command, `InvalidRequestError` for
    what cannot be done to it. Calls may overlap, and those on files and commands wake a stopped
    workspace. A backend fills in the abstract methods.
    """

    isolated: ClassVar[bool]
    """Whether commands are kept away from the caller's machine."""

    def __init__(self, state: WorkspaceState, options: WorkspaceOptions) -> None:
        from pinfold.workspace.alarm import Alarm  # It needs asyncio, which `transfer` does not.

        self.options = options
        self._state = state
        self._notices: list[Notice] = []
        self._begun = False
        self._alarm = Alarm(lambda: self._notify(options.hooks.on_timeout))

    @property
    def state(self) -> WorkspaceState:
        """What to give `connect` next time. `Hooks.on_state_change` says when it changes."""
        return self._state

    @property
    def working_directory(self) -> str:
        """An absolute path."""
        return self._state.directory or "/"

    @property
    def expires_at(self) -> float | None:
        """When it will stop by itself, in Unix seconds. None if never, or if it is stopped."""
        return None

    @property
    @abstractmethod
    def preview_urls(self) -> Mapping[int, str]:
        """Where a browser finds each published port. Commands see `SANDBOX_URL_<port>`."""

    @abstractmethod
    def describe(self) -> str:
        """Text for a model's prompt: the kind of place, working directory and preview URLs."""

    def take_notices(self) -> list[Notice]:
        """What has happened since the last call, or since the state was saved. Tell the model."""
        notices, self._notices = self._notices, []
        return notices

    def resolve(self, path: str) -> str:
        """`path` made absolute."""
        _check_text(path, "path")
        return posixpath.join(self.working_directory, path)

    @abstractmethod
    async def read_file(self, path: str, *, max_size: int = MAX_READ) -> bytes:
        """A regular file's contents. Past `max_size`, raises `TooLargeError`."""

    @abstractmethod
    async def write_file(self, path: str, data: bytes) -> None:
        """Make or replace a file, and its parents. It keeps its mode; a symlink is followed."""

    @abstractmethod
    async def stat(self, path: str) -> FileInfo:
        """Describe a path, following symlinks."""

    @abstractmethod
    async def mkdir(self, path: str) -> None:
        """Make a directory and its parents, unless they exist."""

    @abstractmethod
    async def list_directory(self, path: str = ".") -> list[FileInfo]:
        """A directory's entries by name, without following symlinks."""

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except NotFoundError:
            return False
        return True

    async def exec(
        self,
        command: str,
        *,
        key: str | None = None,
        cwd: str = ".",
        env: Mapping[str, str] | None = None,
        timeout: float | None = 120,
        max_output: int = MAX_OUTPUT,
    ) -> CommandResult:
        """`start` a command and `wait` for it. A command that fails is a result, not an error.

        Cancelling this call leaves the command running, as this process's death would: call
        again with the same `key` for its result, or `cancel(key)`.
        """
        started = await self.start(command, key=key, cwd=cwd, env=env, timeout=timeout)
        return await self.wait(started, max_output=max_output)

    async def start(
        self,
        command: str,
        *,
        key: str | None = None,
        cwd: str = ".",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> str:
        """Start a line of bash (or sh, where there is none) with no stdin, and return its id.

        `key` is any text that is unique to this command in this workspace. Repeating the call,
        from any process, starts nothing and returns the same id; another command with that key
        raises `ConflictError`. After `timeout`, all that the command started is killed, whether
        or not anyone is waiting.
        """
        _check_text(command, "command")
        if len(command.encode()) > _MAX_COMMAND:
            raise InvalidRequestError(
                f"A command may have {_MAX_COMMAND:,} bytes. Write it to a file and run that."
            )
        if timeout is not None and not timeout > 0:
            raise InvalidRequestError("A command's timeout must be more than 0 seconds.")
        variables = {**self.options.env, **(env or {})}
        _check_text("".join([*variables, *variables.values()]), "variable")
        token = _token(uuid.uuid4().hex if key is None else key)
        return await self._start(command, token, self.resolve(cwd), variables, timeout)

    @abstractmethod
    async def wait(
        self, command_id: str, *, timeout: float | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        """The result once the command ends, or its output so far (`running`) after `timeout`.

        Each stream keeps `max_output` bytes, half from its head and half from its tail.
        """

    @abstractmethod
    async def kill(self, command_id: str) -> None:
        """Kill a running command and all that it started. One that has ended is left alone."""

    async def cancel(self, key: str) -> None:
        """`kill` the command that was started with `key`, if there is one."""
        if command_id := await self._find(_token(key)):
            await self.kill(command_id)

    async def current_branch(self) -> str | None:
        """None outside a git repository, or on a detached HEAD."""
        result = await self.exec("git symbolic-ref --quiet --short HEAD")
        return result.stdout.strip() if result.success else None

    async def push(self, *, key: str | None = None) -> CommandResult:
        """Push the current branch to `origin` with the `git_token`, unforced and without hooks."""
        command = "git -c core.hooksPath=/dev/null push --set-upstream origin HEAD"
        return await self.exec(command, key=key, env=self._git_environment(), timeout=600)

    async def checkpoint(self) -> str | None:
        """Save the files without stopping, for a restore if the workspace is lost.

        Returns the new `state.snapshot_id`, or None from a backend that has no snapshots.
        """
        return None

    async def extend_timeout(self, seconds: float) -> None:
        """Move `expires_at` that much later."""
        await self._extend(seconds)
        self._watch_deadline()
        await self._notify(self.options.hooks.on_timeout_extended)

    async def stop(self) -> None:
        """Hibernate: end every command and keep the files. Stopping twice is fine."""
        if await self._is_awake():
            await self._notify(self.options.hooks.before_stop)
            await self._stop()
            self._watch_deadline()

    @abstractmethod
    async def delete(self) -> None:
        """End every command and remove the workspace for good. A local directory's files stay."""

    async def close(self) -> None:
        """Disconnect, leaving the workspace and its commands as they are."""
        self._begun = False
        self._watch_deadline()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @abstractmethod
    async def _start(
        self, command: str, token: str, cwd: str, env: Mapping[str, str], timeout: float | None
    ) -> str:
        """`start`, at most once for each `token`, which is the key as 32 hex digits."""

    @abstractmethod
    async def _find(self, token: str) -> str | None:
        """The id of the command with `token`. None will do if it is not running."""

    @abstractmethod
    async def _is_awake(self) -> bool: ...

    @abstractmethod
    async def _stop(self) -> None: ...

    @abstractmethod
    async def _extend(self, seconds: float) -> None: ...

    def _git_environment(self) -> dict[str, str]:
        """The variables for a clone or a push."""
        return {"GIT_TERMINAL_PROMPT": "0"}

    async def _record(self, notice: Notice | None = None, **changes: Any) -> None:
        """For backends: change fields of the state, and tell the caller."""
        self._notices += [notice] if notice else []
        before, self._state = self._state, replace(self._state, **changes)
        self._watch_deadline()
        if self._begun and self._state != before and self.options.hooks.on_state_change:
            await self.options.hooks.on_state_change(self)

    async def _begin(self) -> None:
        self._begun = True
        self._watch_deadline()
        if self.options.hooks.after_start:
            await self.options.hooks.after_start(self)

    def _watch_deadline(self) -> None:
        is_wanted = self._begun and self.options.hooks.on_timeout
        self._alarm.set(self.expires_at if is_wanted else None)

    async def _notify(self, hook: Hook | None) -> None:
        try:
            if hook:
                await hook(self)
        except Exception:
            _log.exception("A workspace hook failed.")


def _token(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]


def _check_text(text: str, what: str) -> None:
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise InvalidRequestError(f"A {what} cannot hold a NUL or half of a surrogate pair.")
