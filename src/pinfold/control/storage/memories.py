"""A snapshot may have memory: the dump of its session's processes, encrypted in its own volume.

No export and no backup holds that volume, so only what this server saved is ever restored.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from pinfold.control.catalog import Catalog, Transaction
from pinfold.control.concurrency import Background
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.vault import Vault, WrongKeyError
from pinfold.host.dumps.encryption import DumpKey
from pinfold.host.dumps.tmpfs import Dump
from pinfold.host.engines.pausing import RestoreError
from pinfold.host.machine import Host
from pinfold.host.threads import in_thread
from pinfold.model.records import Memory, MemoryVolume, new_id
from pinfold.model.units import MIB

_SLACK_BYTES = 16 * MIB


@dataclasses.dataclass(slots=True)
class _Shared:
    """This is the one plain dump of a memory, with the number of those who use it."""

    dump: asyncio.Task[Dump]
    users: int = 0


class Memories:
    """Stores dumps, and has each in plain form only once, and only while it is used."""

    def __init__(
        self,
        catalog: Catalog,
        vault: Vault,
        host: Host,
        reclaimer: Reclaimer,
        background: Background,
    ) -> None:
        self._catalog = catalog
        self._vault = vault
        self._host = host
        self._reclaimer = reclaimer
        self._background = background
        self._plain: dict[str, _Shared] = {}

    def pinned(
        self, snapshot_id: str | None
    ) -> contextlib.AbstractAsyncContextManager[Memory | None]:
        """Find a snapshot's memory if it has any, and pin its volumes during a block."""
        rows = self._catalog.read.memories
        return self._reclaimer.find_and_pin(
            lambda: rows.first(id=snapshot_id) if snapshot_id else None
        )

    def new_dump(
        self, snapshot_id: str, most_bytes: int
    ) -> contextlib.AbstractAsyncContextManager[Dump]:
        """Give a block an empty dump, which is also what `opened` gives for that snapshot."""
        return self._using(snapshot_id, lambda: self._host.new_dump(most_bytes))

    def opened(self, memory: Memory) -> contextlib.AbstractAsyncContextManager[Dump]:
        """Give a block the plain dump of a pinned memory, or raise `RestoreError`."""
        return self._using(memory.id, lambda: self._decrypt(memory))

    def is_open(self, memory: Memory) -> bool:
        return memory.id in self._plain

    def keep_open(self, memory: Memory, until: asyncio.Future[Any]) -> None:
        """Let later restores share a dump that is open now, for as long as a machine maps it."""
        self._plain[memory.id].users += 1
        until.add_done_callback(lambda _: self._release(memory.id))

    @contextlib.asynccontextmanager
    async def stored(self, memory: Memory) -> AsyncIterator[Memory]:
        """Encrypt a new memory's dump, and yield the record for `add_memory` within the block."""
        key = DumpKey.generate(memory.id)
        async with self._reclaimer.new_volume() as volume:
            await self._host.store_dump(await self._plain[memory.id].dump, volume, key)
            sealed_key = self._vault.seal(key.secret.hex())
            yield dataclasses.replace(memory, volume=volume, sealed_key=sealed_key)

    @contextlib.asynccontextmanager
    async def _using(
        self, key: str, make: Callable[[], Coroutine[Any, Any, Dump]]
    ) -> AsyncIterator[Dump]:
        if key not in self._plain:
            self._plain[key] = _Shared(asyncio.create_task(make()))
        (shared := self._plain[key]).users += 1
        try:
            yield await asyncio.shield(shared.dump)
        finally:
            self._release(key)

    def _release(self, key: str) -> None:
        async def discard(made: asyncio.Task[Dump]) -> None:
            [dump] = await asyncio.gather(made, return_exceptions=True)
            if isinstance(dump, Dump):
                await in_thread(dump.unmount)

        (shared := self._plain[key]).users -= 1
        if not shared.users:
            del self._plain[key]
            self._background.start(discard(shared.dump))

    async def _decrypt(self, memory: Memory) -> Dump:
        assert memory.volume
        try:
            key = DumpKey(bytes.fromhex(self._vault.open(memory.sealed_key)), memory.id)
        except WrongKeyError:
            raise RestoreError("The server no longer has the key to the saved memory.") from None
        dump = await self._host.new_dump(memory.size_bytes + _SLACK_BYTES)
        try:
            await self._host.load_dump(dump, memory.volume, key)
        except BaseException:
            await in_thread(dump.unmount)
            raise
        return dump


def add_memory(tables: Transaction, memory: Memory) -> None:
    """Record a memory. The drives that its session wrote have been committed by now."""
    mounts = tuple(
        dataclasses.replace(each, head=tables.drives.one(id=each.drive_id).head)
        if each.writable
        else each
        for each in memory.mounts
    )
    tables.memories.insert(dataclasses.replace(memory, mounts=mounts))
    for volume in memory.volumes:
        tables.memory_volumes.insert(MemoryVolume(new_id("pin"), memory.id, volume))


def drop_memory(tables: Transaction, snapshot_id: str) -> None:
    """Delete a snapshot's memory, if it has any, and leave its files."""
    snapshot = tables.snapshots.first(id=snapshot_id)
    if snapshot is None or snapshot.memory_bytes is None:
        return
    tables.released += (each.volume for each in tables.memory_volumes.all(memory_id=snapshot_id))
    tables.memory_volumes.delete(memory_id=snapshot_id)
    tables.memories.delete(id=snapshot_id)
    size = snapshot.size_bytes - snapshot.memory_bytes
    tables.snapshots.update(snapshot_id, size_bytes=size, memory_bytes=None)
