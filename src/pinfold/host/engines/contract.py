"""What every engine provides.

An instance is a running session as its host sees it. It boots blank, is bound once, and is then
destroyed. Until it is bound it runs nothing. It outlives the server, and the next one adopts it.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pinfold.host.guest.link import Guest
from pinfold.model.engines import Accelerator
from pinfold.model.execution import Resources


@dataclass(frozen=True, slots=True)
class Attachment:
    """A host directory to show at `path`, which must be a directory with no symlink on the way."""

    source: Path
    path: str
    read_only: bool


@dataclass(frozen=True, slots=True)
class Plan:
    """What an engine may need to know before it boots. It may keep files beside either path."""

    image: Path
    layer: Path
    """Where changes to the image go, in a form that is the engine's own."""
    resources: Resources
    drives: Sequence[Attachment]
    """Those that `attach` will be given, in that order."""


class Instance(Protocol):
    @property
    def accelerator(self) -> Accelerator | None:
        """For a virtual machine that this server booted."""

    @property
    def guest(self) -> Guest: ...

    @property
    def pid(self) -> int:
        """A process in the network namespace from which its traffic leaves."""

    async def bind(self, hostname: str, resources: Resources) -> None:
        """Give it its name and limits. After a failure, destroy it."""

    async def attach(self, attachments: Sequence[Attachment]) -> None:
        """Only between `bind` and the first command."""

    def frozen(self, *, flushed: bool = False) -> AbstractAsyncContextManager[None]:
        """While this is entered, none of its processes runs.

        Its drives have all that was written to them. For its own layer that takes `flushed`.
        No upload has a temporary name.
        """

    def cpu_ms(self) -> int:
        """The processor time that it has used."""

    def memory_bytes(self) -> int:
        """What it holds of the host's memory, less caches."""

    def kill(self) -> None:
        """Have its processes die at once, saving nothing. Destroy it afterwards."""

    async def destroy(self) -> None:
        """Returns once no process of it is left and nothing holds its files. Twice is fine."""


class EmptyContainer(Instance, Protocol):
    """An instance that was booted before its files were known, as only a container can be."""

    async def take_root(self, plan: Plan) -> None:
        """Once, before `bind`. After a failure, destroy it."""
