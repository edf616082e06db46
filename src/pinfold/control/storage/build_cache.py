"""The build cache keeps, for each project, what its builds may use again.

Nothing depends on an entry once its build is over, so any may be deleted at any time, and no
backup holds one. A step's entry goes before, or with, that of the step before it.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pinfold.control.catalog import Catalog, Tables, Transaction
from pinfold.control.settings import Settings
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.storage import Storage
from pinfold.model.records import NEVER, CacheEntry
from pinfold.model.units import format_duration, format_size, now_ms

MAX_ENTRIES = 1000


@dataclass(frozen=True, slots=True)
class Surplus:
    """A surplus is some of one project's entries that are to go, with the reason why."""

    project: str
    entries: list[CacheEntry]
    why: str


@dataclass(frozen=True, slots=True)
class BuildCache:
    """Finds, adds and evicts entries."""

    _settings: Settings
    _catalog: Catalog
    _volumes: Storage
    _reclaimer: Reclaimer

    def pinned(
        self, project: str, key: str
    ) -> contextlib.AbstractAsyncContextManager[CacheEntry | None]:
        """Look for an entry, and keep its files during a block even if it is evicted."""
        return self._reclaimer.find_and_pin(lambda: self.find(project, key))

    def find(self, project: str, key: str) -> CacheEntry | None:
        return self._catalog.read.build_cache.first(project=project, key=key)

    async def add(self, entry: CacheEntry, *, inherited_bytes: int = 0) -> None:
        """Add an entry, whose volume is sealed, in place of any with its key.

        `inherited_bytes` is the whole size of its parent, which counts only once if it is shared.
        """

        def replace(tables: Transaction) -> None:
            rows, size = tables.build_cache, entry.size_bytes
            _delete(tables, rows.all(project=entry.project, key=entry.key))
            if self._volumes.clones_share_data and rows.exists(id=entry.parent_id):
                size = max(size - inherited_bytes, 0)
            rows.insert(dataclasses.replace(entry, size_bytes=size))

        await self._reclaimer.commit(replace)

    async def note_use(self, ids: Collection[str]) -> None:
        """Give all that one build used the same time, so that none outlasts its parent."""

        def touch(tables: Tables) -> None:
            now = now_ms()
            for each in ids:
                tables.build_cache.update(each, last_used_at=now)

        await self._catalog.write(touch, sync=False)

    async def trim(self, project: str) -> None:
        for each in self.surplus(project):
            await self.remove(each.entries)

    def surplus(self, project: str | None, *, everything: bool = False) -> list[Surplus]:
        """List what has expired or does not fit, in one project or in all."""
        by_project = defaultdict(list)
        for entry in self._catalog.read.build_cache.all(**{"project": project} if project else {}):
            by_project[entry.project].append(entry)
        if everything:
            return [Surplus(name, all_, "it was asked for") for name, all_ in by_project.items()]
        found = (each for item in by_project.items() for each in self._surplus_of(*item))
        return [each for each in found if each.entries]

    async def remove(self, entries: Iterable[CacheEntry]) -> None:
        await self._reclaimer.commit(lambda tables: _delete(tables, entries))

    def _surplus_of(self, project: str, entries: list[CacheEntry]) -> list[Surplus]:
        age_ms, most = self._settings.retention.build_cache, self._most_bytes(project)
        old = Surplus(project, [], f"unused for {format_duration(age_ms)}")
        over = Surplus(
            project, [], f"the cache holds {format_size(most)} and {MAX_ENTRIES:,} entries at most"
        )
        size, now = 0, now_ms()
        # The sort is stable, so a step stays ahead of those that follow it.
        for count, entry in enumerate(sorted(entries, key=lambda each: -each.last_used_at), 1):
            size += entry.size_bytes
            if NEVER < age_ms <= now - entry.last_used_at:
                old.entries.append(entry)
            elif size > most or count > MAX_ENTRIES:
                over.entries.append(entry)
        return [old, over]

    def _most_bytes(self, project: str) -> int:
        """Return a project's bound, which leaves half of a storage quota for what it asks for."""
        most = self._settings.retention.build_cache_size
        quota, _ = self._settings.quotas.of(project, "storage")
        return most if quota is None else min(most, quota // 2)


def _delete(tables: Transaction, entries: Iterable[CacheEntry]) -> None:
    """Delete entries with their descendants, which no key could lead to any more."""
    pending = [*entries]
    while pending:
        entry = pending.pop()
        pending += tables.build_cache.all(parent_id=entry.id)
        tables.build_cache.delete(id=entry.id)
        tables.released.append(entry.volume)
