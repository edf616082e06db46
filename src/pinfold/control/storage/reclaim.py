"""The reclaimer deletes the volumes that the catalog no longer names and that nobody is using.

Every change follows one order: make the data durable, then name it in the catalog; or drop the
name, then the data. A crash in between leaves only garbage, which the next sweep removes.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

import sqlalchemy as sa

from pinfold.control.catalog import Catalog, Transaction
from pinfold.control.concurrency import Background
from pinfold.host.storage import Storage
from pinfold.model.errors import PinfoldError
from pinfold.model.records import (
    BaseImage,
    CacheEntry,
    DriveVersion,
    Memory,
    Mount,
    Snapshot,
    new_id,
)

log = logging.getLogger(__name__)
_Pinnable = BaseImage | CacheEntry | DriveVersion | Memory | Mount | Snapshot | str | None
Found = TypeVar("Found", bound=_Pinnable)

MAX_BACKLOG = 128
_AT_ONCE = 16
"""Several deletions run at once, since they mostly wait for the kernel, which batches them."""


class Reclaimer:
    """Deletes volumes, and holds the pins that protect volumes, images and snapshots in use."""

    def __init__(self, catalog: Catalog, volumes: Storage, background: Background) -> None:
        self._catalog = catalog
        self._volumes = volumes
        self._background = background
        self._pins: Counter[str] = Counter()
        self._pin_lock = asyncio.Lock()
        """The lock held both to look up and pin, and to decide that something may be deleted."""
        self._unwanted: dict[str, object] = {}
        """Each volume's latest undecided release attempt. The volume's last unpin retries it."""
        self._deleting: set[str] = set()
        self._backlog_room = asyncio.Semaphore(MAX_BACKLOG)
        self._backlog_turns = asyncio.Semaphore(_AT_ONCE)
        self._backlog = background.group()
        read = catalog.read
        self._tables = (
            read.sessions,
            read.mounts,
            read.snapshots,
            read.versions,
            read.memory_volumes,
            read.build_cache,
        )
        """The tables that name volumes, in the order a volume passes through, so none is missed."""
        volume = sa.bindparam("volume", type_=sa.Text)
        lookups = (sa.select(rows.c.id).where(rows.c.volume == volume) for rows in self._tables)
        self._names_of_volume = sa.union_all(*lookups).subquery().select()

    @contextlib.asynccontextmanager
    async def find_and_pin(self, find: Callable[[], Found]) -> AsyncIterator[Found]:
        """Look up a record or a volume, and keep its files during the block, even if deleted."""
        with contextlib.ExitStack() as pins:
            async with self._pin_lock:
                for key in filter(None, _keys_of(found := find())):
                    pins.enter_context(self.pinned(key))
            yield found

    @contextlib.contextmanager
    def pinned(self, key: str) -> Iterator[None]:
        """Pin a volume, image or snapshot that is new, or whose record a held lock protects.

        Anything else may be deleted just after it is looked up, so it needs `find_and_pin`.
        """
        self._pins[key] += 1
        try:
            yield
        finally:
            self._pins[key] -= 1
            if not self._pins[key]:
                del self._pins[key]
                if self._unwanted.pop(key, None):
                    self._background.start(self.release([key]))

    def is_pinned(self, key: str) -> bool:
        return key in self._pins

    @contextlib.asynccontextmanager
    async def new_volume(self) -> AsyncIterator[str]:
        """Yield an id for a volume, which is deleted afterwards unless the catalog names it."""
        volume = new_id("vol")
        try:
            with self.pinned(volume):
                yield volume
        finally:
            await self.release([volume])

    async def commit(self, change: Callable[[Transaction], object]) -> None:
        """Write to the catalog, and then delete the volumes that the change released."""
        await self.release(await self._catalog.write(lambda t: (change(t), t.released)[1]))

    async def release(self, volumes: Iterable[str]) -> None:
        """Delete those of `volumes` that have lost their last name, once they are not pinned."""
        for volume in volumes:
            if await self._claim(volume):
                try:
                    await self._volumes.delete(volume)
                except (OSError, PinfoldError) as error:
                    log.warning("volume %s is left for the next sweep: %s", volume, error)
                finally:
                    self._deleting.remove(volume)

    async def defer(self, cleanup: Callable[[], Awaitable[None]]) -> None:
        """Run `cleanup` in the background, so that a request need not wait for deletions.

        This waits only while the backlog is full, so callers cannot outrun the deletions.
        """

        async def in_turn() -> None:
            async with self._backlog_turns:
                await cleanup()

        await self._backlog_room.acquire()
        self._backlog.start(in_turn()).add_done_callback(lambda _: self._backlog_room.release())

    async def drain(self) -> None:
        """Wait for all that has been deferred so far."""
        await self._backlog.wait()

    async def orphan_volumes(self) -> list[str]:
        """List the volumes that nothing names or uses. `release` checks each one again."""
        stored = await self.unused(self._volumes.volumes(), self._named_volumes)
        return [volume for volume in stored if volume not in self._deleting]

    async def unused(self, keys: Iterable[str], named: Callable[[], Iterable[str]]) -> list[str]:
        """Return those of `keys` that are neither pinned nor `named` in the catalog."""
        async with self._pin_lock:
            # The pins come first, since whoever unpins has recorded the name by then.
            return sorted(set(keys) - self._pins.keys() - set(named()))

    def _named_volumes(self) -> Iterator[str]:
        return (volume for rows in self._tables for (volume,) in rows.values("volume"))

    async def _claim(self, volume: str) -> bool:
        """Claim a volume for deletion. Return False if it is pinned, named or already claimed."""
        attempt = self._unwanted[volume] = object()
        if volume in self._pins:
            return False
        # A cancelled caller may have unpinned it while the write that names it goes on.
        await self._catalog.settle()
        async with self._pin_lock:
            is_named = bool(self._catalog.read.sessions.query(self._names_of_volume, volume=volume))
            if volume in self._pins or self._unwanted.get(volume) is not attempt:
                return False  # It has been pinned or released since, so a later attempt decides.
            del self._unwanted[volume]
            if is_named or volume in self._deleting:
                return False
            self._deleting.add(volume)
            return True


def _keys_of(record: _Pinnable) -> tuple[str | None, ...]:
    if isinstance(record, str):
        return (record,)
    if isinstance(record, Snapshot):
        return record.id, record.volume, record.image_digest
    if isinstance(record, Memory):
        return tuple(record.volumes)
    if isinstance(record, BaseImage):
        return (record.digest,)
    return (record.volume,) if record else ()
