"""What every part of control works with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from pinfold.control.catalog import Catalog, Tables
from pinfold.control.commands.fairness import Fairness
from pinfold.control.concurrency import Background, KeyedLocks
from pinfold.control.monitoring.events import Events
from pinfold.control.monitoring.notices import News
from pinfold.control.network.previews import Previews
from pinfold.control.sandboxes.pending import Arrivals
from pinfold.control.sessions.teardown import Teardown
from pinfold.control.settings import Settings
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.vault import Vault
from pinfold.host.engines.contract import Instance
from pinfold.host.machine import Host
from pinfold.model.errors import StorageFullError
from pinfold.model.network import HostNetwork
from pinfold.model.units import format_size

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Context:
    settings: Settings
    catalog: Catalog
    host: Host
    reclaimer: Reclaimer
    background: Background
    teardown: Teardown
    vault: Vault
    surroundings: HostNetwork
    previews: Previews
    sandbox_locks: KeyedLocks = field(default_factory=KeyedLocks)
    """By project and name. Held for every change to a sandbox or its session."""
    drive_locks: KeyedLocks = field(default_factory=KeyedLocks)
    """By project and name. Take one at a time, and never a sandbox's lock after it."""
    arrivals: Arrivals = field(default_factory=Arrivals)
    fairness: Fairness = field(default_factory=Fairness)
    instances: dict[str, Instance] = field(default_factory=dict)
    """By session, from boot until no process of it is left."""
    events: Events = field(default_factory=Events)

    async def commit(self, change: Callable[[Tables, News], T]) -> T:
        """A synced write to the catalog, whose news is published only if it succeeds."""
        news: News = []
        result = await self.catalog.write(lambda tables: change(tables, news))
        self.events.publish(*news)
        return result

    def require_room(self) -> None:
        room = self.host.volumes.room()
        if room.level != "ok":
            raise StorageFullError(
                f"The server's disk has only {format_size(room.free_bytes)} free, so it takes no "
                "new work. Delete sandboxes, snapshots or drives; `pinfold df` shows their sizes."
            )
