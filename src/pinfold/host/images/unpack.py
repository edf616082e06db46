"""This is the server's side of unpacking. It moves bytes, and confined jobs interpret them."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.confined.run import Job, Tree, run_job
from pinfold.host.ids import IdRange
from pinfold.host.images.blueprint import Layer
from pinfold.host.images.jobs.archive import split_archive
from pinfold.host.images.jobs.layers import apply_layers
from pinfold.host.images.jobs.merge import merge
from pinfold.host.images.jobs.scrub import Traces
from pinfold.host.images.jobs.streams import CHUNK_BYTES, size_complaint
from pinfold.model.errors import TooLargeError


@dataclass(frozen=True, slots=True)
class Unpacker:
    """Runs the jobs that unpack. After a failure the caller must remove the partial directory."""

    ids: IdRange
    max_bytes: int
    spare_bytes: int = 0
    """How much of the disk a merge must leave free."""

    async def split(self, archive: AsyncIterable[bytes], directory: Path) -> dict[str, Path]:
        """Store the files of a tar in `directory`, and return them by their names in the tar."""
        job = Job(split_archive, self._root(directory), {"max_bytes": self.max_bytes}, self.ids)
        numbers = await run_job(job, archive)
        return {name: directory / str(int(number)) for name, number in numbers.items()}

    async def apply(self, layers: Sequence[Layer], rootfs: Path, *, cwd: str = "/") -> int:
        """Apply the layers to `rootfs`, checking each one's digests, and return its new size."""
        claims = [(each.path.stat().st_size, each.digest, each.diff_id) for each in layers]
        if sum(length for length, _, _ in claims) > self.max_bytes:
            raise TooLargeError(size_complaint(self.max_bytes))
        arguments = {"layers": claims, "cwd": cwd, "max_bytes": self.max_bytes}
        job = Job(apply_layers, self._root(rootfs), arguments, self.ids)
        return int(await run_job(job, _concatenate(layers)))

    async def merge(self, base: Path, upper: Path | None, traces: Traces, rootfs: Path) -> int:
        """Fill `rootfs` with `base` as an overlay's upper layer changes it, and return its size.

        `rootfs` lies below the parent of `base`, since no hard link can cross two mounts.
        """
        trees = {"/image": Tree(base.parent, writable=True)}
        trees |= {"/layer": Tree(upper)} if upper else {}
        arguments = {
            "target": f"/image/{rootfs.relative_to(base.parent)}",
            "base": f"/image/{base.name}",
            "layer": upper and "/layer",
            "traces": traces._asdict(),
            "max_bytes": self.max_bytes,
            "spare_bytes": self.spare_bytes,
        }
        return int(await run_job(Job(merge, trees, arguments)))

    def make_root(self, path: Path) -> None:
        path.mkdir()
        path.chmod(0o755)
        os.chown(path, self.ids.base, self.ids.base)
        os.utime(path, (0, 0))

    def _root(self, path: Path) -> dict[str, Tree]:
        if not path.exists():
            self.make_root(path)
        return {"/": Tree(path, writable=True)}


async def _concatenate(layers: Sequence[Layer]) -> AsyncIterator[bytes]:
    for layer in layers:
        with layer.path.open("rb") as file:
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield chunk
