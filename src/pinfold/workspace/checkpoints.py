"""Some workspaces can go back to any of many checkpoints. This module defines that ability."""

from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from typing import Protocol, runtime_checkable

from pinfold.workspace.interface import WorkspaceOptions
from pinfold.workspace.records import WorkspaceState


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint holds a workspace's files at one instant, but not those of its drives."""

    id: str
    size: int
    """Its size in bytes, counting what it shares with other checkpoints."""
    has_processes: bool


class Checkpoints(Protocol):
    """These are a workspace's checkpoints. Each stays until it is discarded, or the workspace is.

    The latest is also what a lost workspace is restored from.
    """

    @property
    def can_save_processes(self) -> bool: ...

    @property
    def written_drives(self) -> Sequence[str]:
        """The paths of the drives that the workspace writes to."""

    async def existing(self) -> list[Checkpoint]:
        """List those that exist, the oldest first. The server's retention may have taken some."""

    async def save(self, *, processes: bool, sparing: str | None = None) -> Checkpoint:
        """Take one. Raise rather than have retention take the checkpoint `sparing` in exchange."""

    async def discard(self, ids: Collection[str]) -> None: ...

    async def roll_back(self, checkpoint: str, *, is_saved: bool) -> bool:
        """Go back to a checkpoint, and return whether its processes run. It can be repeated.

        The present files are kept as a snapshot, unless the caller says that they are saved.
        """

    def branch(
        self, checkpoint: str, name: str
    ) -> AbstractAsyncContextManager[tuple[WorkspaceState, bool]]:
        """Make another workspace from a checkpoint, and delete it if the block fails.

        The block gets its state, and whether the processes run. It can only read its drives.
        """

    async def pause(self) -> None:
        """Stop the workspace with its processes saved, if it is running."""


@runtime_checkable
class Rewindable(Protocol):
    """A rewindable workspace has `Checkpoints`."""

    @property
    def checkpoints(self) -> Checkpoints: ...


async def discard_all(state: WorkspaceState, options: WorkspaceOptions) -> None:
    """Discard a workspace's checkpoints without connecting, which would wake or restore it.

    The backend's module gives them through its `checkpoints_of`, if it has that.
    """
    for backend in entry_points(group="pinfold.workspaces", name=state.type):
        if state.data and (find := getattr(import_module(backend.module), "checkpoints_of", None)):
            checkpoints: Checkpoints = find(state, options)
            await checkpoints.discard([each.id for each in await checkpoints.existing()])
