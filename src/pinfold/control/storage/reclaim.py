"""Deleting the volumes and images that nothing needs.

Every change follows one order: make the data durable, then name it in the catalog; or drop the
name, then the data. A crash in between leaves only garbage, which the next sweep removes.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator

from pinfold.control.catalog import Catalog
from pinfold.control.concurrency import Background
from pinfold.host.machine import Host
from pinfold.model.errors import PinfoldError
from pinfold.model.records import new_id

log = logging.getLogger(__name__)


class Reclaimer:
    def __init__(self, catalog: Catalog, host: Host, background: Background) -> None:
        self._catalog = catalog
        self._host = host
        self._background = background
        self._pins: Counter[str] = Counter()
        self._deferred: set[str] = set()
        self._deleting: set[str] = set()
        self._arriving_images = 0
        self._image_sweep = asyncio.Lock()
        self.before_image_removal: Callable[[str], Awaitable[None]] | None = None
        """For the warm pool, whose blanks lie on images but are no reason to keep one."""

    @contextlib.contextmanager
    def pinned(self, key: str) -> Iterator[None]:
        """Keep a volume, an image or a snapshot while it is in use, even if it loses its last name.

        Enter this straight after reading the key from the catalog, with no await between.
        """
        self._pins[key] += 1
        try:
            yield
        finally:
            self._pins[key] -= 1
            if not self._pins[key]:
                del self._pins[key]
                if key in self._deferred:
                    self._deferred.remove(key)
                    self._background.start(self.release([key]))

    def is_pinned(self, key: str) -> bool:
        return key in self._pins

    @contextlib.asynccontextmanager
    async def new_volume(self) -> AsyncIterator[str]:
        """An id for a volume, which is deleted after the block unless the catalog names it."""
        volume = new_id("vol")
        try:
            with self.pinned(volume):
                yield volume
        finally:
            await self.release([volume])

    async def release(self, volumes: Iterable[str | None]) -> None:
        """Delete those of `volumes` that have lost their last name."""
        for volume in filter(None, volumes):
            await self._catalog.settle()
            if volume in self._pins:
                self._deferred.add(volume)
            elif volume not in self._deleting and not self._is_named(volume):
                self._deleting.add(volume)
                try:
                    await self._host.volumes.delete(volume)
                except (OSError, PinfoldError) as error:
                    log.warning("volume %s is left for the next sweep: %s", volume, error)
                finally:
                    self._deleting.remove(volume)

    def orphan_volumes(self) -> list[str]:
        read = self._catalog.read
        # In the order that a volume passes through them, so that one on the move is not missed.
        tables = (read.sessions, read.mounts, read.snapshots, read.versions)
        named = {volume for rows in tables for (volume,) in rows.values("volume")}
        busy = self._pins.keys() | self._deleting
        return sorted(set(self._host.volumes.volumes()) - named - busy)

    @contextlib.asynccontextmanager
    async def image_arriving(self) -> AsyncIterator[None]:
        """Holds off sweeps: an image cannot be pinned until its digest is known."""
        async with self._image_sweep:
            self._arriving_images += 1
        try:
            yield
        finally:
            self._arriving_images -= 1

    def orphan_images(self) -> list[str]:
        if self._arriving_images:
            return []
        read = self._catalog.read
        named = read.images.values("digest") + read.sandboxes.values("image_digest")
        for rows in (read.sessions, read.snapshots):
            named += rows.values("image_digest", where=rows.c.volume.is_not(None))
        needed = {digest for (digest,) in named} | self._pins.keys()
        return sorted(set(self._host.images.digests()) - needed)

    async def sweep_images(self) -> None:
        async with self._image_sweep:
            for digest in self.orphan_images():
                if self.before_image_removal:
                    await self.before_image_removal(digest)
                await self._host.images.remove(digest)

    def _is_named(self, volume: str) -> bool:
        read = self._catalog.read
        tables = (read.sessions, read.mounts, read.snapshots, read.versions)
        return any(rows.exists(volume=volume) for rows in tables)
