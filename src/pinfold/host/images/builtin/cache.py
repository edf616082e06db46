"""Caches built layers, for every home on the machine."""

import asyncio
import contextlib
import hashlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import zstandard

from pinfold.host.images.blueprint import ARCHITECTURE, Layer
from pinfold.host.images.jobs.streams import Hashed, copy
from pinfold.host.images.scratch import scratch_directory
from pinfold.host.threads import in_thread
from pinfold.host.trees.remove import remove_tree
from pinfold.model.egress.policy import Mirror
from pinfold.model.errors import UnavailableError
from pinfold.model.io.durable import locked
from pinfold.model.machine.images import Progress

_SUFFIX = ".tar.zst"
_LOCK_POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class LayerRecipe:
    """Says how to build one layer, and when a cached one is out of date."""

    name: str
    inputs: object
    """The cache key, as JSON. It must change with the recipe, but not with newer packages."""
    make: Callable[[Path, Sequence[Mirror], Progress], Awaitable[Path]]
    """The function that builds the layer: it writes a tar in the empty directory it is given."""

    @property
    def key(self) -> str:
        text = json.dumps([ARCHITECTURE, self.inputs], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


class LayerCache:
    """Keeps the newest layer of each name, in a file called NAME.KEY.DIFF_ID.tar.zst."""

    def __init__(self, directory: Path, mirrors: Sequence[Mirror]) -> None:
        self._layers = directory / "layers"
        self._mirrors = mirrors

    def locked(self, progress: Progress) -> contextlib.AbstractAsyncContextManager[None]:
        """Lock the cache. Hold the lock while calling `find` or `make`, and reading a layer."""
        waiting = "Waiting for another image build on this machine"
        return locked_cache(self._layers, lambda: progress(waiting))

    def find(self, recipe: LayerRecipe) -> Layer | None:
        path = next(self._layers.glob(f"{recipe.name}.{recipe.key}.*{_SUFFIX}"), None)
        return Layer(path, "sha256:" + path.name.split(".")[2]) if path else None

    async def make(self, recipe: LayerRecipe, progress: Progress) -> Layer:
        """Build the layer. It replaces the cached one only if that succeeds."""
        async with scratch_directory(self._layers / "work") as scratch:
            tar = await recipe.make(scratch, self._mirrors, progress)
            progress(f"Caching the {recipe.name} layer")
            packed = scratch / f"layer{_SUFFIX}"
            diff_id = await in_thread(_compress, tar, packed)
            for stale in self._layers.glob(f"{recipe.name}.*{_SUFFIX}"):
                stale.unlink()
            name = f"{recipe.name}.{recipe.key}.{diff_id.removeprefix('sha256:')}{_SUFFIX}"
            return Layer(packed.replace(self._layers / name), diff_id)


@contextlib.asynccontextmanager
async def locked_cache(directory: Path, on_wait: Callable[[], None]) -> AsyncIterator[None]:
    """Lock a directory of the cache during the block, and give it an empty `work` directory."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    require_private(directory)
    with contextlib.ExitStack() as held:
        if not _try_lock(directory, held):
            on_wait()
            # Polled, because a thread that is blocked in flock cannot be cancelled.
            while not _try_lock(directory, held):  # noqa: ASYNC110
                await asyncio.sleep(_LOCK_POLL_SECONDS)
        await remove_tree(directory / "work")
        (directory / "work").mkdir()
        yield


def require_private(directory: Path) -> None:
    for path in (directory.parent, directory):
        if (status := path.stat()).st_uid != os.geteuid() or status.st_mode & 0o022:
            raise UnavailableError(
                f"Other users can write to the image cache {path}, and so could plant files "
                "in every sandbox. Remove it, or choose a directory that only root can write."
            )


def _try_lock(directory: Path, held: contextlib.ExitStack) -> bool:
    try:
        held.enter_context(locked(directory, wait=False))
    except BlockingIOError:
        return False
    return True


def _compress(tar: Path, packed: Path) -> str:
    with tar.open("rb") as source, packed.open("wb") as target:
        hashed = Hashed(source)
        with zstandard.ZstdCompressor(threads=-1).stream_writer(target, closefd=False) as writer:
            copy(hashed, writer)
        target.flush()
        os.fsync(target)
        return hashed.finish()
