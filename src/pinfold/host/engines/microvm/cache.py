"""All homes on a machine share this cache of the toolchain, the KVM probe and the templates.

No snapshot or image depends on the cache. Whatever is missing or stale is made again.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.engines.microvm.toolchain import Toolchain, find_toolchain
from pinfold.host.images.builtin.cache import locked_cache, require_private
from pinfold.host.images.image_directory import sync_tree
from pinfold.host.images.scratch import scratch_directory
from pinfold.host.trees.remove import remove_tree
from pinfold.model.io.durable import write_durably
from pinfold.model.machine.engines import MicrovmReport
from pinfold.model.machine.images import Progress

KEPT_OF_A_KIND = 8


@dataclass(frozen=True, slots=True)
class Probe:
    """A probe is the result of trying KVM. It holds until a reboot or a new toolchain."""

    basis: str
    why_emulated: str | None
    counter_khz: int


class Cache:
    """The cache is the directory in which the microVM engine keeps what it has built."""

    def __init__(self, parent: Path, *, allow_kvm: bool) -> None:
        self.directory = parent / "microvm"
        self.work = self.directory / "work"
        self.allow_kvm = allow_kvm
        # There are two files, so that one home's `engine.kvm` decides nothing for another.
        self._probe_file = self.directory / ("probe.json" if allow_kvm else "probe-no-kvm.json")

    def locked(self, progress: Progress) -> contextlib.AbstractAsyncContextManager[None]:
        """Take the lock that any change to the cache needs."""
        return locked_cache(self.directory, lambda: progress("Waiting for another microVM set-up"))

    def toolchain(self) -> Toolchain | None:
        if found := find_toolchain(self.directory):
            require_private(self.directory)
        return found

    def probe(self, toolchain: Toolchain) -> Probe | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            found = Probe(**json.loads(self._probe_file.read_bytes()))
            return found if found.basis == _basis(toolchain) else None
        return None

    def keep_probe(self, toolchain: Toolchain, why_emulated: str | None, counter_khz: int) -> Probe:
        probe = Probe(_basis(toolchain), why_emulated, counter_khz)
        write_durably(self._probe_file, json.dumps(dataclasses.asdict(probe)).encode())
        return probe

    def report(self) -> MicrovmReport | None:
        """Describe the engine, or return None if it has not been set up since the host booted."""
        if not (toolchain := self.toolchain()) or not (probe := self.probe(toolchain)):
            return None
        why = probe.why_emulated
        return MicrovmReport("emulation" if why else "kvm", why, toolchain.versions)

    def place(self, kind: str, *inputs: object) -> Path:
        """Return the path for the cached directory that is made from these inputs."""
        return self.directory / f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"

    @staticmethod
    def has(place: Path) -> bool:
        """Say whether a cached directory exists, and mark it as used."""
        try:
            os.utime(place)
        except FileNotFoundError:
            return False
        return True

    @contextlib.asynccontextmanager
    async def making(self, place: Path) -> AsyncIterator[Path]:
        """Yield a directory to fill, then move it to `place`, writable by root alone.

        This deletes the least recently used entries of the same kind, past KEPT_OF_A_KIND.
        """
        async with scratch_directory(self.work) as draft:
            yield draft
            for path, mode in ((draft, 0o755), *((each, 0o644) for each in draft.iterdir())):
                os.chown(path, 0, 0)
                path.chmod(mode)
            await sync_tree(draft)
            kin = set(self.directory.glob(f"{place.name.partition('-')[0]}-*")) - {place}
            for stale in sorted(kin, key=lambda each: -each.stat().st_mtime)[KEPT_OF_A_KIND - 1 :]:
                await remove_tree(stale.replace(self.work / stale.name))
            with contextlib.suppress(FileNotFoundError):
                place.replace(self.work / place.name)
            draft.replace(place)
            await remove_tree(self.work / place.name)


def _basis(toolchain: Toolchain) -> str:
    return f"{toolchain.root.name} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
