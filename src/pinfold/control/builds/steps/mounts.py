"""Gives a command its mounts, and takes them away without leaving a mount point behind."""

import contextlib
import stat
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pinfold.control.builds.steps.sandboxes import WORK, StepSandbox
from pinfold.host.engines.contract import Bind, Tmpfs
from pinfold.host.guest import building
from pinfold.host.guest.building import Placement, call_applet, parcel
from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.model.units import MIB, SECOND_MS, now_ms

_MEMORY = f"{WORK}/memory"
_PAGE_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class MemoryFile:
    """This is a file that a command sees at `target`, and that only ever lies in memory."""

    target: str
    content: bytes
    mode: int = 0o644
    uid: int = 0
    gid: int = 0
    read_only: bool = True


class Shown(NamedTuple):
    """This is a file or directory of the sandbox that a command sees at `target`."""

    target: str
    source: str
    is_directory: bool
    read_only: bool


class _Point(NamedTuple):
    """This is a mount point, without symlinks."""

    path: str
    made: int
    """How many of the path's last names had to be made."""
    depth: int
    """How many other mounts it lies in."""

    @property
    def words(self) -> tuple[str, str]:
        return self.path, str(self.made)


@contextlib.asynccontextmanager
async def mounted(
    sandbox: StepSandbox, mounts: Sequence[MemoryFile | Shown | Tmpfs], hidden: Sequence[str] = ()
) -> AsyncIterator[None]:
    """Make mounts for the block, and unmount `hidden`, the places that they came from.

    They also go after a failure, since the user may then want a shell in these files.
    """
    instance, guest = sandbox.instance, sandbox.guest
    ready = [each for each in mounts if not isinstance(each, MemoryFile)]
    ready[:0] = await _write(sandbox, [each for each in mounts if isinstance(each, MemoryFile)])
    points: list[_Point] = []

    async def undo() -> None:
        # A point that lies in a cache can be removed only while the cache is still mounted.
        for depth in sorted({each.depth for each in points}, reverse=True):
            level = [each for each in reversed(points) if each.depth == depth]
            await instance.unmount([each.path for each in level])
            if words := [word for each in level if each.made for word in each.words]:
                await call_applet(guest, "unpoint", *words)

    try:
        # A mount below another comes after it.
        for each in sorted(ready, key=lambda each: each.target.split("/")):
            is_directory = isinstance(each, Tmpfs) or each.is_directory
            target, made = await call_applet(guest, "point", each.target, is_directory)
            if target in ("/", "/dev") or f"{target}/".startswith(("/proc/", "/sys/", f"{WORK}/")):
                raise InvalidRequestError(f"Nothing can be mounted at {target}. Pick another path.")
            depth = sum(target.startswith(f"{outer.path}/") for outer in points)
            points.append(_Point(target, int(made), depth))
            await instance.mount(
                Tmpfs(target, each.size_bytes)
                if isinstance(each, Tmpfs)
                else Bind(each.source, target, each.read_only)
            )
        await instance.unmount([_MEMORY, *hidden])
        yield
    except PinfoldError:
        with contextlib.suppress(PinfoldError):
            await undo()
        raise
    await undo()


async def _write(sandbox: StepSandbox, files: Sequence[MemoryFile]) -> list[Shown]:
    size = MIB + sum(len(each.content) + _PAGE_BYTES for each in files)
    await call_applet(sandbox.guest, "point", _MEMORY, True)
    await sandbox.instance.mount(Tmpfs(_MEMORY, size))
    now = now_ms() // SECOND_MS
    parcels = b"".join(
        parcel(str(n), stat.S_IMODE(f.mode), f.content, uid=f.uid, gid=f.gid, seconds=now)
        for n, f in enumerate(files)
    )
    await building.place(sandbox.guest, Placement(f"{_MEMORY}/", staging=True), parcels)
    return [Shown(f.target, f"{_MEMORY}/{n}", False, f.read_only) for n, f in enumerate(files)]
