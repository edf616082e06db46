"""Reconnects to a run's workspace, keeps it awake, checkpoints it, and rolls it back."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, Self, TypeVar

from pinfold.agent import providers
from pinfold.agent.history import History
from pinfold.agent.journal import Event
from pinfold.agent.settings import Settings
from pinfold.agent.timeline import MAX_CHECKPOINT_BYTES, MAX_CHECKPOINTS, worth_keeping
from pinfold.model.errors import (
    CapacityError,
    PinfoldError,
    SandboxStoppedError,
    StorageFullError,
    UnavailableError,
)
from pinfold.model.protocol.keep_alive import keep_ahead
from pinfold.workspace import Workspace, WorkspaceOptions, WorkspaceState, connect
from pinfold.workspace.allow_list import default_allow_list
from pinfold.workspace.checkpoints import Checkpoint, Checkpoints, Rewindable

_T = TypeVar("_T")
TRANSIENT_ERRORS = (UnavailableError, SandboxStoppedError, CapacityError)
_DELAYS = (0.1, 0.5, 1, 2, 4, 8, 15, 30)
_MARGIN, _EXTENSION = 300, 1200
_LOOK_SECONDS = 5
_CHECKPOINT_SHARE = 0.1
"""Checkpoints take at most this share of a run's time, so slow ones are further apart."""
_CHECKPOINT_CREDIT = 60
"""The seconds that they may take ahead of that share, so that quick ones follow every step."""
_PROCESSES_GONE = (
    "The workspace has been started again. Its files are as you left them, but every process is "
    "gone: restart any server that you need."
)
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
        self._paid_off_at = 0.0
        """When the time that checkpoints have taken will be down to their share."""
        self._latest: Checkpoint | None = None
        self._warned: set[str] = set()
        self.has_changed = True
        """Whether files may differ from the last checkpoint."""
        hooks = replace(options.hooks, on_state_change=self._on_state_change)
        self.options = connection_options(
            replace(options, create=owned, hooks=hooks), settings, first
        )

    @classmethod
    def of(cls, history: History, header: Event, options: WorkspaceOptions) -> Self:
        """Make the keeper of the run that has this header."""
        first = WorkspaceState.from_json(header["workspace"])
        options = replace(options, backend={**header.get("backend", {}), **options.backend})
        settings = Settings._from_json(header["settings"])
        return cls(history, first, settings, options, owned=header["owned"])

    @property
    def is_connected(self) -> bool:
        return self._workspace is not None

    @property
    def workspace(self) -> Workspace:
        assert self._workspace
        return self._workspace

    @property
    def checkpoints(self) -> Checkpoints | None:
        return self.workspace.checkpoints if isinstance(self.workspace, Rewindable) else None

    async def wake(self) -> None:
        """Make the workspace ready for use, which includes finishing an interrupted rewind."""
        await self.connect()
        if self._history.rewinding:
            await self.finish_rewind(is_saved=False)

    async def connect(self) -> None:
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
        """Save the files if they may have changed, and tie them to the step that has just ended.

        A failure is only a warning. Unless `now`, it is skipped if checkpoints are taking too long.
        """
        start, history = time.monotonic(), self._history
        is_due = now or self._paid_off_at <= start + _CHECKPOINT_CREDIT / _CHECKPOINT_SHARE
        if history.rewinding or (self.has_changed and not is_due):
            return
        is_new = self.has_changed
        if is_new:
            self.has_changed, self._latest = False, None
            try:
                self._latest = await self._take_checkpoint()
            except asyncio.CancelledError:
                self.has_changed = True
                raise
            except PinfoldError as error:
                self.has_changed = True
                if not isinstance(error, TRANSIENT_ERRORS):
                    self.warn(f"No checkpoint was saved: {error.message}")
        if self._latest and history.is_at_head:
            history.record("_mark", checkpoint=asdict(self._latest), durable=is_new)
        if is_new:
            with suppress(PinfoldError):
                await self._thin_out()
            cost = time.monotonic() - start
            self._paid_off_at = max(self._paid_off_at, start) + cost / _CHECKPOINT_SHARE

    async def save_present(self, *, sparing: str) -> None:
        """Save the files and the conversation as they stand, as a new point. Raise if it fails."""
        checkpoint = await self._take_checkpoint(sparing)
        assert checkpoint
        self._history.record("_mark", checkpoint=asdict(checkpoint), is_left=True)

    async def _take_checkpoint(self, sparing: str | None = None) -> Checkpoint | None:
        if not (checkpoints := self.checkpoints):
            await self.workspace.checkpoint()
            return None
        if checkpoints.can_save_processes:
            try:
                return await checkpoints.save(processes=True, sparing=sparing)
            except TRANSIENT_ERRORS:
                raise
            except PinfoldError as error:
                self.warn(f"A checkpoint could not hold the processes: {error.message}")
        try:
            return await checkpoints.save(processes=False, sparing=sparing)
        except StorageFullError:
            if sparing or not await self._thin_out(by_half=True):
                raise
        return await checkpoints.save(processes=False)

    async def _thin_out(self, *, by_half: bool = False) -> bool:
        """Discard the checkpoints that are over the limits, and tell whether there were any."""
        if not (checkpoints := self.checkpoints):
            return False
        existing = await checkpoints.existing()
        size = sum(each.size for each in existing)
        used = max(len(existing) / MAX_CHECKPOINTS, size / MAX_CHECKPOINT_BYTES)
        share = min(used, 1) / 2 if by_half else 1
        kept = worth_keeping(self._history.points.values(), existing, share=share)
        self.forget_all_but(kept)
        await checkpoints.discard(surplus := {each.id for each in existing} - kept)
        return bool(surplus)

    def forget_all_but(self, ids: Collection[str]) -> None:
        """Record that the steps whose checkpoints are not among `ids` no longer have one."""
        points = self._history.points.values()
        lost = [each.number for each in points if each.checkpoint and each.checkpoint.id not in ids]
        if lost:
            self._history.record("_forget", steps=lost)

    async def finish_rewind(self, *, is_saved: bool) -> None:
        """Take the files back to where the conversation has gone."""
        history, checkpoints = self._history, self.checkpoints
        assert history.rewinding
        assert checkpoints
        fields = {name: history.rewinding[name] for name in ("step", "left", "warnings")}
        if not (checkpoint := history.points[fields["step"]].checkpoint):
            raise PinfoldError(
                f"The checkpoint of step {fields['step']} was deleted in the middle of a rewind to "
                f"it. Rewind to another step, such as {fields['left']}."
            )
        has_processes = await self.with_retries(
            lambda: checkpoints.roll_back(checkpoint.id, is_saved=is_saved)
        )
        self.has_changed, self._latest = False, checkpoint
        self.announce_rewind(has_processes, checkpoints.written_drives, run=None, **fields)

    def announce_rewind(self, has_processes: bool, drives: Sequence[str], **fields: Any) -> None:
        """Record a finished rewind, and tell the model how the workspace differs from its idea."""
        has_worked = fields["step"] != 0
        notices = [_PROCESSES_GONE] if has_worked and not has_processes else []
        how = "is now read-only, and may" if fields["run"] else "may"
        notices += [f"The drive at {path} {how} have other files by now." for path in drives]
        self._history.record("rewind", **fields, processes=has_processes, _notice=" ".join(notices))

    async def end_turn(self, status: str, reason: str | None) -> None:
        """Save the files, and record the run's report."""
        history, changed = self._history, None
        if self.is_connected and not history.rewinding:
            with suppress(PinfoldError):
                await self.checkpoint(now=True)
                if status != "waiting":
                    changed = await self.changes()
        last = history.main.last_step
        history.record(
            "status",
            status=status,
            reason=reason and providers.without_secrets(reason),
            text=last.text if last and status == "finished" else "",
            pending=history.pending,
            changes=changed,
            pull_request=history.pull_request,
            usage=dict(history.usage),
        )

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
                if (checkpoints := self.checkpoints) and checkpoints.can_save_processes:
                    await checkpoints.pause()
            with suppress(PinfoldError):
                await self._workspace.stop()
                self._history.record("hibernated")

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._history.record("notice", kind="warning", text=text)

    async def aclose(self) -> None:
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
            self.has_changed = True
        if (state := workspace.state.to_json()) != self._history.workspace:
            self._history.record("_state", state=state)


def connection_options(
    options: WorkspaceOptions, settings: Settings, first: WorkspaceState
) -> WorkspaceOptions:
    """Add a run's settings, and this process's git token, to the options for its workspace."""
    asked = {"engine": settings.engine, "pausable": settings.pausable}
    return replace(
        options,
        image=settings.image or options.image,
        ports=settings.ports or options.ports,
        allow=_allow_list(settings, options, first),
        drives=settings.drives or options.drives,
        backend={**options.backend, **{name: each for name, each in asked.items() if each}},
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
