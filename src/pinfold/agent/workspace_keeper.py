"""Reconnects to a run's workspace, keeps it awake, and checkpoints it."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from pinfold.agent import providers
from pinfold.agent.history import History
from pinfold.agent.journal import Event
from pinfold.agent.settings import Settings
from pinfold.model.errors import CapacityError, PinfoldError, SandboxStoppedError, UnavailableError
from pinfold.model.protocol.keep_alive import keep_ahead
from pinfold.workspace import Workspace, WorkspaceOptions, WorkspaceState, connect
from pinfold.workspace.allow_list import default_allow_list

_T = TypeVar("_T")
TRANSIENT_ERRORS = (UnavailableError, SandboxStoppedError, CapacityError)
_DELAYS = (0.1, 0.5, 1, 2, 4, 8, 15, 30)
_MARGIN, _EXTENSION = 300, 1200
_LOOK_SECONDS = 5
_CHECKPOINT_SHARE = 0.1
"""Checkpoints take at most this share of a run's time, so slow ones are further apart."""
_MAX_CHANGES = 1000
_NUMSTAT_ROW = re.compile(r"(\d{1,12}|-)\t(\d{1,12}|-)\t([^\0]+)\0")
# This works on a copy of the index, so that untracked files count and nothing is staged.
_STAGED = """
set -e
index=$(git rev-parse --git-path index)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
[ ! -f "$index" ] || cp -p "$index" "$scratch/index"
export GIT_INDEX_FILE="$scratch/index"
git add -A
"""


class WorkspaceKeeper:
    """The keeper connects to a run's workspace, and journals its state and its restarts."""

    def __init__(
        self,
        history: History,
        first: WorkspaceState,
        settings: Settings,
        options: WorkspaceOptions,
        *,
        owned: bool,
    ) -> None:
        self._history, self._first, self._owned = history, first, owned
        self._workspace: Workspace | None = None
        self._callers_hook = options.hooks.on_state_change
        self._next_checkpoint = 0.0
        self._warned: set[str] = set()
        self.has_changed = True
        """Whether files may differ from the last checkpoint."""
        hooks = replace(options.hooks, on_state_change=self._on_state_change)
        self.options = connection_options(
            replace(options, create=owned, hooks=hooks), settings, first
        )

    @property
    def is_connected(self) -> bool:
        return self._workspace is not None

    @property
    def workspace(self) -> Workspace:
        assert self._workspace
        return self._workspace

    async def wake(self) -> None:
        """Connect to the workspace or wake it, and record any restart or restore in the history."""
        if self._workspace:
            await self.with_retries(lambda: self.workspace.exists("."))
            return
        state = self._history.workspace or self._first
        self._workspace = await self.with_retries(lambda: connect(state, self.options))
        self._save(self._workspace)

    async def with_retries(self, action: Callable[[], Awaitable[_T]]) -> _T:
        """Retry `action` through a server's restart or a sandbox's stop. It must be repeatable."""
        for attempt, shortest in enumerate(_DELAYS, 1):
            try:
                return await action()
            except TRANSIENT_ERRORS as error:
                delay = max(shortest, error.details.get("retry_after", 0))
                reason = providers.without_secrets(error.message)
                self._history.record("retry", attempt=attempt, seconds=delay, reason=reason)
                await asyncio.sleep(delay)
        return await action()

    async def keep_awake(self) -> None:
        """Keep extending the workspace's deadline, until this task is cancelled."""
        while True:
            await self.extend(_MARGIN)
            await asyncio.sleep(_LOOK_SECONDS)

    async def extend(self, at_least: float) -> None:
        """Extend the deadline to `at_least` seconds from now, as far as the server allows.

        Errors are ignored: a workspace that stops is woken by the next call.
        """
        if self._workspace:
            with suppress(PinfoldError):
                await keep_ahead(self._workspace, at_least, step=_EXTENSION)

    async def checkpoint(self, *, now: bool = False) -> None:
        start = time.monotonic()
        if not self.has_changed or (start < self._next_checkpoint and not now):
            return
        self.has_changed = False
        try:
            await self.workspace.checkpoint()
        except asyncio.CancelledError:
            self.has_changed = True
            raise
        except PinfoldError as error:
            self.has_changed = True
            if not isinstance(error, TRANSIENT_ERRORS):
                self.warn(f"No checkpoint was saved: {error.message}")
        self._next_checkpoint = start + (time.monotonic() - start) / _CHECKPOINT_SHARE

    async def record_baseline(self) -> None:
        """Record git's `tree` of the files as they are, and HEAD's `commit`. Either may be None."""
        command = f"{_STAGED}git write-tree; git rev-parse -q --verify HEAD"
        result = await self.with_retries(lambda: self.workspace.exec(command))
        ids = re.findall(r"^[0-9a-f]{40,64}$", result.stdout, re.MULTILINE)
        tree, commit, *_ = [*ids, None, None]
        self._history.record("_baseline", tree=tree, commit=commit)

    async def changes(self) -> list[Event] | None:
        """List the files that differ from the baseline, or return None if git cannot tell."""
        if not (tree := self._history.baseline and self._history.baseline["tree"]):
            return None
        command = f"{_STAGED}git diff --cached --numstat --no-renames -z {tree}"
        result = await self.workspace.exec(command, max_output=2**20)
        if not result.success:
            return None
        return [
            {"path": path, "added": _line_count(added), "removed": _line_count(removed)}
            for added, removed, path in _NUMSTAT_ROW.findall(result.stdout)[:_MAX_CHANGES]
        ]

    async def hibernate(self) -> None:
        """Stop the workspace only if this run made it, since any other may be in use elsewhere."""
        if self._owned and self._workspace:
            with suppress(PinfoldError):
                await self._workspace.stop()
                self._history.record("hibernated")

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._history.record("notice", kind="warning", text=text)

    async def close(self) -> None:
        if self._workspace:
            await self._workspace.close()

    async def _on_state_change(self, workspace: Workspace) -> None:
        self._save(workspace)
        if self._callers_hook:
            await self._callers_hook(workspace)

    def _save(self, workspace: Workspace) -> None:
        # Record notices first: until the new state is saved, a reconnection repeats them.
        for notice in workspace.take_notices():
            self._history.record("notice", kind=notice.kind, text=notice.message)
        if (state := workspace.state.to_json()) != self._history.workspace:
            self._history.record("_state", state=state)


def connection_options(
    options: WorkspaceOptions, settings: Settings, first: WorkspaceState
) -> WorkspaceOptions:
    """Add a run's settings, and this process's git token, to the options for its workspace."""
    engine = {"engine": settings.engine} if settings.engine else {}
    return replace(
        options,
        image=settings.image or options.image,
        ports=settings.ports or options.ports,
        allow=_allow_list(settings, options, first),
        drives=settings.drives or options.drives,
        backend={**options.backend, **engine},
        git_token=options.git_token or providers.git_token(first.source),
        git_username=os.environ.get("PINFOLD_GIT_USERNAME") or options.git_username,
    )


def _line_count(text: str) -> int | None:
    return None if text == "-" else int(text)  # Git counts no lines in a binary file.


def _allow_list(
    settings: Settings, options: WorkspaceOptions, first: WorkspaceState
) -> Sequence[str] | None:
    """Choose what a new sandbox may reach: the default list, unless it is given a policy."""
    if settings.allow is not None:
        return settings.allow
    has_policy = options.allow is not None or options.backend.get("network") or first.snapshot_id
    if has_policy or first.type != "pinfold":
        return options.allow
    return default_allow_list(first.source.repo if first.source else None)
