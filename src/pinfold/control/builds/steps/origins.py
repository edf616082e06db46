"""An open origin is a place that a step reads files from: the context, a stage or an image."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from pinfold.control.builds.dockerfile.steps import Context, Origin, Scratch
from pinfold.control.builds.steps.job import Job, StepFailedError
from pinfold.control.builds.steps.sandboxes import CONTEXT, WORK, StepSandbox, StepSandboxes
from pinfold.host.guest import building
from pinfold.host.guest.building import Order, Placement
from pinfold.host.guest.link import Guest
from pinfold.model.errors import NotFoundError

_EMPTY = f"{WORK}/empty"


@dataclass(frozen=True, slots=True)
class OpenOrigin:
    """Reads below one directory of one sandbox. No symlink and no `..` leads out of it."""

    guest: Guest
    root: str
    title: str
    mount_points: frozenset[str] = frozenset()
    """The names in its root that are there only because a sandbox runs on it."""

    async def survey(self, path: str, depth: int = 0) -> list[str]:
        """List a path as `building.survey` does, or fail the step if the origin lacks it."""
        try:
            return await building.survey(self.guest, self.root, path, depth)
        except NotFoundError:
            raise MissingSourceError(f"{path!r} is not in {self.title}.") from None

    async def copy_to(self, guest: Guest, orders: Sequence[Order], placement: Placement) -> None:
        if guest is self.guest:
            await building.copy(guest, self.root, orders, placement)
            return
        async with contextlib.aclosing(building.gather(self.guest, self.root, orders)) as parcels:
            await building.place(guest, placement, parcels)


class MissingSourceError(StepFailedError):
    """An origin lacks a path that a step asks for."""


@contextlib.asynccontextmanager
async def opened(
    sandboxes: StepSandboxes, job: Job, origin: Origin, own: StepSandbox
) -> AsyncIterator[OpenOrigin]:
    """Open an origin for the step that runs in `own`, which has the context if it needs it.

    A stage or an image gets a sandbox of its own, as only a microVM can read a microVM's disk.
    """
    if isinstance(origin, Context) and job.context:
        yield OpenOrigin(own.guest, CONTEXT, "the build's context, or .dockerignore excludes it")
    elif isinstance(origin, Context | Scratch):
        await building.place(own.guest, Placement(f"{_EMPTY}/", staging=True), b"")
        title = "scratch" if isinstance(origin, Scratch) else "the build's context"
        yield OpenOrigin(own.guest, _EMPTY, title)
    else:
        async with sandboxes.reading(job, layer := job.layer_of(origin)) as other:
            title = "the stage or image that `from` names"
            yield OpenOrigin(other.guest, "/", title, sandboxes.added_mount_points(layer))
