"""A home that is being backed up: by its server or, while it has none, by the command itself."""

import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Protocol

from pinfold.control.context import Context
from pinfold.control.settings import Settings
from pinfold.host import remains
from pinfold.host.stores import Stores
from pinfold.model.errors import UnavailableError
from pinfold.model.records import Session, new_id

log = logging.getLogger(__name__)


class Source(Protocol):
    home: Path
    settings: Settings
    stores: Stores

    def pinned(self, key: str) -> contextlib.AbstractContextManager[None]:
        """Keep a volume or an image, even if it loses its last name."""

    def new_volume(self) -> contextlib.AbstractAsyncContextManager[str]:
        """An id for a volume that is deleted after the block."""

    def paused(self, session: Session) -> contextlib.AbstractAsyncContextManager[bool]:
        """Nothing writes its volumes within this. Yields whether anything may afterwards."""


class ServedSource:
    def __init__(self, home: Path, context: Context) -> None:
        self.home = home
        self.settings = context.settings
        self.stores = Stores.of(home, context.host)
        self._context = context

    def pinned(self, key: str) -> contextlib.AbstractContextManager[None]:
        return self._context.reclaimer.pinned(key)

    def new_volume(self) -> contextlib.AbstractAsyncContextManager[str]:
        return self._context.reclaimer.new_volume()

    @contextlib.asynccontextmanager
    async def paused(self, session: Session) -> AsyncIterator[bool]:
        context = self._context
        async with (
            context.sandbox_locks.hold(session.project, session.sandbox_name),
            contextlib.AsyncExitStack() as stack,
        ):
            if instance := context.instances.get(session.id):
                try:
                    await stack.enter_async_context(instance.frozen(flushed=True))
                except UnavailableError as error:
                    # A virtual machine that will not write its disk must not prevent the backup.
                    log.warning("session %s is backed up unflushed: %s", session.id, error)
                    await stack.enter_async_context(instance.frozen())
            else:
                # It has ended since the catalog was read, but its processes may still be dying.
                await context.teardown.drain()
            yield instance is not None


class UnservedSource:
    """The caller holds the home's lock, so nothing is deleted. Sandboxes may still be running."""

    def __init__(self, home: Path, settings: Settings, stores: Stores) -> None:
        self.home = home
        self.settings = settings
        self.stores = stores
        self._cgroups = remains.sessions(home)

    def pinned(self, key: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def new_volume(self) -> AsyncIterator[str]:
        try:
            yield (volume := new_id("vol"))
        finally:
            await self.stores.volumes.delete(volume)

    @contextlib.asynccontextmanager
    async def paused(self, session: Session) -> AsyncIterator[bool]:
        cgroup = self._cgroups.get(session.id)
        async with cgroup.frozen() if cgroup else contextlib.nullcontext():
            yield cgroup is not None
