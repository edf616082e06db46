"""Brings the server's copy of a build's context up to date, from the changes that a client sends.

The copy is a sealed volume in the build cache. A change clones it, so builds that overlap each keep
the files that they began with.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pinfold.control.builds.keys import digest_of
from pinfold.control.builds.reports import ContextWanted, Reports
from pinfold.control.capacity.quotas import Quotas, require_disk_space
from pinfold.control.settings import Settings
from pinfold.control.storage.build_cache import BuildCache
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.machine import Host
from pinfold.host.threads import in_thread
from pinfold.host.trees.build_context import ContextEntry
from pinfold.model import build_context
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.io import tar
from pinfold.model.records import CacheEntry, new_id
from pinfold.model.units import GIB, now_ms

_METADATA_BYTES = 4 * GIB
"""The room that a volume needs beyond its files' data, at the most files that a context has."""


class ContextCopy:
    """A copy is one state of a context. Making one takes time, so do that in a thread."""

    def __init__(self, entry: CacheEntry | None, listing: Mapping[str, ContextEntry]) -> None:
        self.entry = entry
        self._listing = listing
        self._children: defaultdict[str, dict[str, ContextEntry]] = defaultdict(dict)
        for path, each in listing.items():
            directory, _, name = path.rpartition("/")
            self._children[directory][name] = each
        stamps = {path: each.stamp for path, each in listing.items()}
        self.groups = build_context.grouped(stamps, build_context.group_count(len(stamps)))
        self.group_digests = [build_context.group_digest(each) for each in self.groups]

    def digest(self, patterns: Iterable[str]) -> str:
        """Return a digest of the names, modes and content of all that the patterns reach."""
        checksum = hashlib.sha256()
        for path in sorted(build_context.paths_read(patterns, self._children.__getitem__)):
            each = self._listing[path]
            text = f"{path}\0{each.mode}\0{each.checksum}\0{each.target}\0"
            checksum.update(build_context.as_bytes(text))
        return checksum.hexdigest()


@dataclass(frozen=True, slots=True)
class _Handover:
    """A handover joins a build that waits for its context to the request that brings it."""

    known: ContextCopy
    changes: asyncio.Future[AsyncIterator[bytes]]
    outcome: asyncio.Future[PinfoldError | None]


class Contexts:
    """Asks clients for their contexts, and stores them."""

    def __init__(
        self,
        settings: Settings,
        host: Host,
        reclaimer: Reclaimer,
        quotas: Quotas,
        cache: BuildCache,
    ) -> None:
        self._max_bytes = settings.limits.upload
        self._host = host
        self._reclaimer = reclaimer
        self._quotas = quotas
        self._cache = cache
        self._waiting: dict[tuple[str, str], _Handover] = {}

    @contextlib.asynccontextmanager
    async def fetched(
        self, project: str, name: str, patterns: Sequence[str], reports: Reports
    ) -> AsyncIterator[ContextCopy]:
        """Ask the client for what the patterns reach, and pin the result during the block."""
        key, build_id, loop = (
            digest_of("context", name),
            new_id("build"),
            asyncio.get_running_loop(),
        )
        async with contextlib.AsyncExitStack() as pins:
            entry = await pins.enter_async_context(self._cache.pinned(project, key))
            known = await self._load(entry)
            handover = _Handover(known, loop.create_future(), loop.create_future())
            self._waiting[project, build_id] = handover
            outcome: PinfoldError | None = _not_waiting(build_id)
            try:
                reports.add(ContextWanted(build_id, patterns, known.group_digests))
                changes = await handover.changes
                if (first := await anext(changes, b"")) or not entry:
                    volume = await pins.enter_async_context(self._reclaimer.new_volume())
                    changed = CacheEntry(new_id("cache"), project, key, now_ms(), volume)
                    await self._store(
                        entry, changed, self._while_there_is_room(first or tar.END, changes)
                    )
                    known = await self._load(changed)
                outcome = None
            except PinfoldError as error:
                outcome = error
                raise
            finally:
                del self._waiting[project, build_id]
                handover.outcome.set_result(outcome)
            yield known

    def stamps(self, project: str, build_id: str, groups: Iterable[int]) -> list[dict[str, str]]:
        """Return some groups of the stamps that a waiting build has."""
        known, wanted = self._handover(project, build_id).known, set(groups)
        return [each for number, each in enumerate(known.groups) if number in wanted]

    async def deliver(self, project: str, build_id: str, changes: AsyncIterator[bytes]) -> None:
        """Give a waiting build its changes, and wait until it has stored them."""
        handover = self._handover(project, build_id)
        handover.changes.set_result(changes)
        if error := await asyncio.shield(handover.outcome):
            raise error

    def _handover(self, project: str, build_id: str) -> _Handover:
        handover = self._waiting.get((project, build_id))
        if handover is None or handover.changes.done():
            raise _not_waiting(build_id)
        return handover

    async def _load(self, entry: CacheEntry | None) -> ContextCopy:
        if not entry:
            return ContextCopy(None, {})
        return await in_thread(ContextCopy, entry, await self._host.context_listing(entry.volume))

    async def _store(
        self, earlier: CacheEntry | None, entry: CacheEntry, changes: AsyncIterator[bytes]
    ) -> None:
        host, limit = self._host, self._max_bytes + _METADATA_BYTES
        require_disk_space(host.volumes)
        self._quotas.require_storage(entry.project)
        if earlier:
            await host.volumes.clone(earlier.volume, entry.volume, limit_bytes=limit)
        else:
            await host.create_volume(entry.volume, "drive", limit_bytes=limit)
        await host.update_context(entry.volume, changes, self._max_bytes)
        await host.seal_volume(entry.volume, "drive")
        size = await host.volumes.size(entry.volume)
        await self._cache.add(dataclasses.replace(entry, size_bytes=size))

    async def _while_there_is_room(
        self, first: bytes, rest: AsyncIterator[bytes]
    ) -> AsyncIterator[bytes]:
        yield first
        async for chunk in rest:
            require_disk_space(self._host.volumes)
            yield chunk


def _not_waiting(build_id: str) -> NotFoundError:
    return NotFoundError(f"No build {build_id[:80]!r} is waiting for its context. Build again.")
