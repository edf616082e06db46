"""All homes on a machine share this cache of the toolchain, the trial of KVM and the templates.

No snapshot or image depends on the cache. Whatever is missing or stale is made again.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import AsyncIterator
from pathlib import Path

from pinfold.host.engines.microvm import kvm
from pinfold.host.engines.microvm.toolchain import Toolchain, find_toolchain
from pinfold.host.images.builtin.cache import locked_cache, require_private
from pinfold.host.images.image_directory import sync_tree
from pinfold.host.images.scratch import scratch_directory
from pinfold.host.trees.remove import remove_tree
from pinfold.model.io.durable import write_durably
from pinfold.model.machine.images import Progress

KEPT_OF_A_KIND = 8


class Cache:
    """The cache is the directory in which the microVM engine keeps what it has built."""

    def __init__(self, parent: Path, *, allow_kvm: bool) -> None:
        self.directory = parent / "microvm"
        self.work = self.directory / "work"
        self.trials = kvm.KvmTrials(self.directory, allow_kvm=allow_kvm)
        self._counter_file = self.directory / "counter.json"

    def locked(self, progress: Progress) -> contextlib.AbstractAsyncContextManager[None]:
        """Take the lock that any change to the cache needs."""
        return locked_cache(self.directory, lambda: progress("Waiting for another microVM set-up"))

    def toolchain(self) -> Toolchain | None:
        if found := find_toolchain(self.directory):
            require_private(self.directory)
        return found

    def counter_khz(self) -> int | None:
        """Return the rate of the time stamp counter, if it was measured since the host booted."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return int(json.loads(self._counter_file.read_bytes())[kvm.this_computer().boot_id])
        return None

    def keep_counter(self, khz: int) -> None:
        write_durably(self._counter_file, json.dumps({kvm.this_computer().boot_id: khz}).encode())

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
