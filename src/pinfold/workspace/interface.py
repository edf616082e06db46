"""This module defines `Workspace`, the options that it takes, and `connect`, which gives one."""

import hashlib
import logging
import posixpath
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from typing import Any, ClassVar, Self

from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError
from pinfold.workspace.records import CommandResult, FileInfo, Notice, WorkspaceState

MAX_OUTPUT = 50_000
MAX_READ = 64 * 2**20
_MAX_COMMAND = 120_000  # Linux takes 128 KiB in one argument.
_WARNING_SECONDS = 30

_log = logging.getLogger("pinfold.workspace")


Hook = Callable[["Workspace"], Awaitable[None]]


@dataclass(frozen=True)
class Hooks:
    """Hooks are async functions that a workspace calls, with itself, when something happens.

    An error in `after_start` or `on_state_change` propagates; those of the others are logged. Hooks
    run only while this process is connected. A sandbox's deadline does not depend on them: the
    server stops it and saves its files.
    """

    after_start: Hook | None = None
    """This hook is called at the end of every `connect`, a reconnection included."""
    on_state_change: Hook | None = None
    """This hook is called when `workspace.state` changes after `connect` returns. Save it then."""
    before_stop: Hook | None = None
    """This hook is called before `stop`, while commands still run."""
    on_timeout: Hook | None = None
    """This hook is called 30 seconds before `expires_at`, and may call `extend_timeout`."""
    on_timeout_extended: Hook | None = None
    """This hook is called after `extend_timeout`."""


@dataclass(frozen=True)
class WorkspaceOptions:
    """These are the options that a caller gives at each connection, beside the state.

    `image`, `ports`, `allow`, `drives` and `timeout` shape a new workspace only. Reconnecting never
    applies them; the state remembers them for a restore. The others are not stored, so give them
    every time. A backend refuses an option that it cannot honour.
    """

    create: bool = False
    """Make the workspace that the state names, if it has never existed. To leave no orphan after
    a crash, choose the name and save it first, then connect with this."""
    image: str | None = None
    ports: Sequence[int] = ()
    allow: Sequence[str] | None = None
    """The domains and presets (`pypi`, `npm`...) to allow. Empty allows nothing, `["*"]`
    everything, and None leaves it to the backend. The source's host is added."""
    drives: Mapping[str, str] = field(default_factory=dict)
    """The drives to mount for writing, as a map from each mount path to a drive's name."""
    timeout: float | None = None
    """Seconds from each start until a sandbox stops, keeping its files. `local` never stops."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """These variables are added to every command's environment."""
    user: str | None = None
    """Who runs commands and owns new files: "root", a user of the sandbox, or else the image's."""
    git_token: str | None = field(default=None, repr=False)
    """The token is used for the source's repository and no other. Commands never see it."""
    git_username: str = "x-access-token"
    """The login that goes with `git_token`."""
    git_name: str = "Pinfold"
    git_email: str = "agent@pinfold.invalid"
    """The author's email for commits in a repository made from a `Source`, beside `git_name`."""
    hooks: Hooks = Hooks()
    backend: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Options that only one backend knows. `pinfold` takes `client`, those of `Sandbox.create`,
    and `references`, which says where a restore finds the sandbox's variables and secrets.
    `local` takes `records`, the directory for its commands' output."""


class Workspace(ABC):
    """A workspace holds files and runs commands. Get one from `connect`; it runs on asyncio.

    Paths are absolute or start at `working_directory`. Durations are seconds. Failures are
    `PinfoldError`s: `NotFoundError` for a missing path or command, `InvalidRequestError` for
    what cannot be done to it. Calls may overlap, and those on files and commands wake a stopped
    workspace. A backend fills in the abstract methods.
    """

    isolated: ClassVar[bool]
    """Whether commands are kept away from the caller's machine."""

    def __init__(self, state: WorkspaceState, options: WorkspaceOptions) -> None:
        self.options = options
        self._state = state
        self._notices: list[Notice] = []
        self._begun = False
        self._cancel_warning: Callable[[], object] | None = None
        self._warned_of: float | None = None

    @property
    def state(self) -> WorkspaceState:
        """The state to give `connect` next time. `Hooks.on_state_change` says when it changes."""
        return self._state

    @property
    def working_directory(self) -> str:
        """The absolute path at which relative paths start, and commands run by default."""
        return self._state.directory or "/"

    @property
    def expires_at(self) -> float | None:
        """When the workspace will stop, in Unix seconds. It is None if never, or once stopped."""
        return None

    @property
    @abstractmethod
    def preview_urls(self) -> Mapping[int, str]:
        """The URL of each published port, by port. Commands see them as `SANDBOX_URL_<port>`."""

    @abstractmethod
    def describe(self) -> str:
        """Describe the workspace for a model's prompt: its kind, directory and preview URLs."""

    def take_notices(self) -> list[Notice]:
        """Return the restarts and restores that the caller has yet to tell the model about.

        Each is returned once. The first call includes those since the state was saved.
        """
        notices, self._notices = self._notices, []
        return notices

    def resolve(self, path: str) -> str:
        """Make `path` absolute, starting at the working directory."""
        _check_text(path, "path")
        return posixpath.join(self.working_directory, path)

    @abstractmethod
    async def read_file(self, path: str, *, max_size: int = MAX_READ) -> bytes:
        """Read a regular file. If it has more than `max_size` bytes, raise `TooLargeError`."""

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
        """List a directory's entries, sorted by name, without following symlinks."""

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

        Cancelling this call, or this process's death, leaves the command running: call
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
        """Wait for a command's result. After `timeout`, return its output so far, as `running`.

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
        """Return the git branch that is checked out: None with no repository or a detached HEAD."""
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
        """Move `expires_at` later by `seconds`."""
        await self._extend(seconds)
        self._watch_deadline()
        await self._notify(self.options.hooks.on_timeout_extended)

    async def stop(self) -> None:
        """Stop the workspace: end every command and keep the files. Stopping twice is fine."""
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
        """Start a command, at most once for each `token`, which is its key as 32 hex digits."""

    @abstractmethod
    async def _find(self, token: str) -> str | None:
        """Return the id of the command with `token`, or None. An ended command may give None."""

    @abstractmethod
    async def _is_awake(self) -> bool: ...

    @abstractmethod
    async def _stop(self) -> None: ...

    @abstractmethod
    async def _extend(self, seconds: float) -> None: ...

    def _git_environment(self) -> dict[str, str]:
        """Return the environment variables that git needs for a clone or a push."""
        return {"GIT_TERMINAL_PROMPT": "0"}

    async def _record(self, notice: Notice | None = None, **changes: Any) -> None:
        """Change fields of the state, queue `notice`, and call `on_state_change` if it changed."""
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
        """Reschedule the `on_timeout` hook, so that it runs once before each deadline."""
        import asyncio  # It is slow to import, and `transfer` has no use for it.

        async def warn(deadline: float) -> None:
            await asyncio.sleep(deadline - _WARNING_SECONDS - time.time())
            # Cleared first, so that a hook that moves the deadline does not cancel itself.
            self._warned_of, self._cancel_warning = deadline, None
            await self._notify(self.options.hooks.on_timeout)

        if self._cancel_warning:
            self._cancel_warning()
            self._cancel_warning = None
        deadline = self.expires_at if self._begun and self.options.hooks.on_timeout else None
        if deadline and deadline != self._warned_of:
            self._cancel_warning = asyncio.create_task(warn(deadline)).cancel

    async def _notify(self, hook: Hook | None) -> None:
        try:
            if hook:
                await hook(self)
        except Exception:
            _log.exception("A workspace hook failed.")


async def connect(
    state: WorkspaceState | Mapping[str, Any], options: WorkspaceOptions | None = None
) -> Workspace:
    """Make the workspace that `state` describes, or find it again. `state` may be its JSON.

    A stopped workspace wakes and a lost one is restored; `take_notices` reports both. With nothing
    to restore from, this raises `WorkspaceLostError`. It never falls back to another backend.
    Save `workspace.state` afterwards, and `close` the workspace or use it in `async with`.
    """
    if not isinstance(state, WorkspaceState):
        state = WorkspaceState.from_json(state)
    backends = entry_points(group="pinfold.workspaces")
    if state.type not in backends.names:
        raise InvalidRequestError(
            f"There is no workspace type {state.type!r}. Install its package, "
            f"or use one of: {', '.join(sorted(backends.names))}."
        )
    workspace: Workspace = await backends[state.type].load()(state, options or WorkspaceOptions())
    try:
        await workspace._begin()
    except BaseException:
        await workspace.close()
        if workspace.isolated and not (state.name or state.data):  # Only we know its name.
            with suppress(PinfoldError):
                await workspace.delete()
        raise
    return workspace


def _token(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]


def _check_text(text: str, what: str) -> None:
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise InvalidRequestError(f"A {what} cannot hold a NUL or half of a surrogate pair.")
