"""Every engine provides these interfaces.

An instance is a running session as its host sees it. It boots unbound, is bound to a sandbox once,
and is then destroyed. Until it is bound it runs only the guest's own applets. It outlives the
server, and the next server adopts it.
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
    """A plan holds a boot's inputs. The engine may keep its own files beside `image` or `layer`."""

    image: Path
    layer: Path
    """Where changes to the image go, in a form that is the engine's own."""
    resources: Resources
    drives: Sequence[Attachment]
    """The drives that `attach` will be given, in that order."""
    build_hostname: str | None = None
    """Set for a step of a build. Such an instance is never bound, since that writes to /etc. It
    has its limits from the start, and its layer gets nothing but /dev, /proc and /sys."""
    pausable: bool = False
    """Whether the instance's processes may be saved, as `pausing.py` describes."""


@dataclass(frozen=True, slots=True)
class Bind:
    """Shows one path of a sandbox at another. Neither has a symlink on the way."""

    source: str
    target: str
    read_only: bool


@dataclass(frozen=True, slots=True)
class Tmpfs:
    """Names a directory of a sandbox to cover with an empty one in memory."""

    target: str
    size_bytes: int

    @property
    def options(self) -> dict[str, str]:
        return {"mode": "1777", "size": str(self.size_bytes)}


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

    def bind(self, hostname: str, resources: Resources) -> None:
        """Give the instance its hostname and its final limits. After a failure, destroy it."""

    async def attach(self, attachments: Sequence[Attachment]) -> None:
        """Mount drives. Call it only between `bind` and the first command."""

    async def mount(self, mount: Bind | Tmpfs) -> None:
        """Make a mount for a step of a build, before anything of the image has run."""

    async def unmount(self, paths: Sequence[str]) -> None:
        """Detach the mounts at `paths`, in that order. A path that has none is passed over."""

    def frozen(self, *, flushed: bool = False) -> AbstractAsyncContextManager[None]:
        """Freeze all of the instance's processes during the block.

        The host then sees every write to the drives and, if `flushed` is set, to the instance's
        layer. Uploads are paused first, so that none shows under a temporary name.
        """

    def cpu_ms(self) -> int:
        """Return the processor time that the instance has used."""

    def memory_bytes(self) -> int:
        """Return what the instance holds of the host's memory, less caches."""

    def kill(self) -> None:
        """Kill the instance's processes at once, saving nothing. Call `destroy` afterwards."""

    async def destroy(self) -> None:
        """Kill the instance, and wait until nothing holds its files. It is safe to call twice."""


class EmptyContainer(Instance, Protocol):
    """An empty container is an instance booted before its files are known. No microVM can be."""

    async def take_root(self, plan: Plan) -> None:
        """Give the container its files, once, before `bind`. After a failure, destroy it."""
