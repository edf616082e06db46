"""Every engine provides these interfaces.

An instance is a running session as its host sees it. It boots unbound, is bound to a sandbox once,
and is then destroyed. Until it is bound it runs nothing. It outlives the server, and the next one
adopts it.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pinfold.host.guest.link import Guest
from pinfold.model.machine.engines import Accelerator
from pinfold.model.machine.execution import Resources


@dataclass(frozen=True, slots=True)
class Attachment:
    """Names a host directory to mount at `path`, a directory with no symlink on the way."""

    source: Path
    path: str
    read_only: bool


@dataclass(frozen=True, slots=True)
class Plan:
    """A plan is what an engine needs for a boot. It may keep files beside `image` or `layer`."""

    image: Path
    layer: Path
    """Where changes to the image go, in a form that is the engine's own."""
    resources: Resources
    drives: Sequence[Attachment]
    """The drives that `attach` will be given, in that order."""


class Instance(Protocol):
    """An instance is a running session, whichever engine runs it."""

    @property
    def accelerator(self) -> Accelerator | None:
        """Say whether a microVM that this server booted uses KVM. Any other instance has None."""

    @property
    def guest(self) -> Guest: ...

    @property
    def pid(self) -> int:
        """Return the pid of a process in the network namespace that its traffic leaves from."""

    async def bind(self, hostname: str, resources: Resources) -> None:
        """Give the instance its hostname and limits. After a failure, destroy it."""

    async def attach(self, attachments: Sequence[Attachment]) -> None:
        """Mount drives. Call it only between `bind` and the first command."""

    def frozen(self, *, flushed: bool = False) -> AbstractAsyncContextManager[None]:
        """Keep all of the instance's processes from running during the block.

        Its drives then have all that was written to them, and so does its own layer if `flushed` is
        set. No upload has a temporary name.
        """

    def cpu_ms(self) -> int:
        """Return the processor time that the instance has used."""

    def memory_bytes(self) -> int:
        """Return what the instance holds of the host's memory, less caches."""

    def kill(self) -> None:
        """Have its processes die at once, saving nothing. Destroy it afterwards."""

    async def destroy(self) -> None:
        """End the instance, and wait until nothing holds its files. It is safe to call twice."""


class EmptyContainer(Instance, Protocol):
    """An empty container is an instance booted before its files are known, as no microVM can be."""

    async def take_root(self, plan: Plan) -> None:
        """Give the container its files, once, before `bind`. After a failure, destroy it."""
