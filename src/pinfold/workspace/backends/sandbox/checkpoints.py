"""Implements `Checkpoints` for a sandbox, as snapshots that share a label."""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from pinfold.model.errors import NotFoundError
from pinfold.model.protocol.work_marks import PANE_TAG
from pinfold.sdk.records import SessionInfo
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.sandbox.orphans import delete_orphan
from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.storage.snapshots import AsyncSnapshot, SnapshotInfo
from pinfold.workspace.backends.sandbox import provision
from pinfold.workspace.checkpoints import Checkpoint
from pinfold.workspace.interface import Workspace
from pinfold.workspace.records import Notice, WorkspaceState

_LABEL = "series"
"""The key in the state's data. `Workspace.checkpoint` has another label, of which it keeps two."""


class SandboxCheckpoints:
    """These are a sandbox's checkpoints. `wake` gives it running, and `find` as it is."""

    def __init__(
        self,
        workspace: Workspace,
        wake: Callable[[], Awaitable[AsyncSandbox]],
        find: Callable[[], Awaitable[AsyncSandbox | None]],
    ) -> None:
        self._workspace, self._wake, self._find = workspace, wake, find
        self._client = workspace.options.backend.get("client")

    @property
    def can_save_processes(self) -> bool:
        return bool(self._workspace.state.data["settings"].get("pausable"))

    @property
    def written_drives(self) -> Sequence[str]:
        mounts = self._workspace.state.data["settings"]["mounts"]
        return [path for path, raw in mounts.items() if raw["mode"] == "read-write"]

    async def existing(self) -> list[Checkpoint]:
        state = self._workspace.state
        if not (label := state.data.get(_LABEL)):
            return []
        snapshots = AsyncSnapshot.list(sandbox=state.name, client=self._client)
        return [_checkpoint(each.info) async for each in snapshots if each.info.label == label][
            ::-1
        ]

    async def save(self, *, processes: bool, sparing: str | None = None) -> Checkpoint:
        workspace = self._workspace
        sandbox = await self._wake()
        if _LABEL not in workspace.state.data:  # Saved first, so no checkpoint goes astray.
            label = f"checkpoint-{uuid.uuid4().hex[:12]}"
            await workspace._record(data={**workspace.state.data, _LABEL: label})
        if sandbox.info.raw.get("keepLastSnapshots"):
            ours = {each.id for each in await self.existing()} - {sparing or ""}
            ours.update(workspace.state.data.get("checkpoints", ()))
            await provision.require_room_for_snapshot(sandbox.info, ours, self._client)
        label = workspace.state.data[_LABEL]
        snapshot = await sandbox.snapshot(label=label, with_memory=processes)
        data = {**workspace.state.data, "saved": snapshot.id}
        await workspace._record(snapshot_id=snapshot.id, data=data)
        return _checkpoint(snapshot.info)

    async def discard(self, ids: Collection[str]) -> None:
        for snapshot_id in ids:
            with suppress(NotFoundError):
                snapshot = await AsyncSnapshot.get(snapshot_id, client=self._client)
                await snapshot.delete(when_unused=True)

    async def roll_back(self, checkpoint: str, *, is_saved: bool) -> bool:
        workspace = self._workspace
        sandbox = await self._wake()
        left = await sandbox.rollback(checkpoint)
        if is_saved and left and left.info.origin == "automatic":
            await left.delete(when_unused=True)
        session = await sandbox.resume()
        data = {**workspace.state.data, "session": session.id, "saved": checkpoint}
        await workspace._record(snapshot_id=checkpoint, data=data)
        return _is_restored(session)

    @asynccontextmanager
    async def branch(
        self, checkpoint: str, name: str
    ) -> AsyncIterator[tuple[WorkspaceState, bool]]:
        source = await self._wake()
        mounts = {
            path: Mount(each.drive, read_only=True, version=each.version)
            for path, each in source.info.mounts.items()
        }
        tags = {key: each for key, each in source.info.tags.items() if key != PANE_TAG}
        try:
            # Unlike a create, a fork has the variables and secrets, which the server never shows.
            fork = await source.fork(name, live=False, persistent=False, mounts=mounts, tags=tags)
            await fork.stop()
            await fork.rollback(checkpoint)
            await fork.update(persistent=True)
            session = await fork.resume()
            data = {"identity": provision.identity(fork.info), "session": session.id}
            data["saved"] = checkpoint
            settings = provision.settings_to_remember(fork.info)
            state = replace(self._workspace.state, name=name, snapshot_id=checkpoint)
            yield replace(state, data={**data, "settings": settings}), _is_restored(session)
        except BaseException:
            await delete_orphan(name, self._client)
            raise

    async def pause(self) -> None:
        if (sandbox := await self._find()) and sandbox.info.status == "running":
            await sandbox.pause()


async def has_only_paused(sandbox: AsyncSandbox, since: str) -> bool:
    """Tell whether every session after the one named `since` has carried on its processes."""
    async for session in sandbox.sessions():
        if session.id == since:
            return True
        if not _is_restored(session):
            break
    return False


async def with_processes_told(sandbox: AsyncSandbox, restored: Notice) -> Notice:
    """Correct the notice of a restore if its checkpoint has brought the processes back."""
    if not (sandbox.info.pausable and _is_restored(await sandbox.resume())):
        return restored
    message = restored.message.replace("Every process is gone.", "Its processes are back too.")
    return replace(restored, message=message)


def _is_restored(session: SessionInfo) -> bool:
    return bool(session.restore and session.restore.code == "restored")


def _checkpoint(info: SnapshotInfo) -> Checkpoint:
    return Checkpoint(info.id, info.size, has_processes=info.memory_size is not None)
