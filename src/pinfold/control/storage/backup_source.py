"""Lets a backup freeze a running server's sessions, and pin its volumes while reading them."""

import contextlib
import logging
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pinfold.control.concurrency import KeyedLocks
from pinfold.control.settings import Settings
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.engines.contract import Instance
from pinfold.host.stores import Stores
from pinfold.model.errors import UnavailableError
from pinfold.model.records import Session

log = logging.getLogger(__name__)


@dataclass(slots=True)
class LiveBackupSource:
    """Gives a backup access to a home on which a server is running."""

    home: Path
    settings: Settings
    stores: Stores
    _reclaimer: Reclaimer
    _sandbox_locks: KeyedLocks
    _instances: Mapping[str, Instance]

    def pinned(self, key: str) -> contextlib.AbstractContextManager[None]:
        return self._reclaimer.pinned(key)

    def new_volume(self) -> contextlib.AbstractAsyncContextManager[str]:
        return self._reclaimer.new_volume()

    @contextlib.asynccontextmanager
    async def paused(self, session: Session) -> AsyncIterator[bool]:
        """Freeze a session during the block, and yield whether it will go on running."""
        async with (
            self._sandbox_locks.hold(session.project, session.sandbox_name),
            contextlib.AsyncExitStack() as stack,
        ):
            if instance := self._instances.get(session.id):
                try:
                    await stack.enter_async_context(instance.frozen(flushed=True))
                except UnavailableError as error:
                    # A virtual machine that will not write its disk must not prevent the backup.
                    log.warning("session %s is backed up unflushed: %s", session.id, error)
                    await stack.enter_async_context(instance.frozen())
            else:
                # It has ended since the catalog was read, but its processes may still be dying.
                await self._reclaimer.drain()
            yield instance is not None
