"""A running server holds its volumes still, and keeps them, while a backup reads them."""

import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from pinfold.control.context import Context
from pinfold.host.stores import Stores
from pinfold.model.errors import UnavailableError
from pinfold.model.records import Session

log = logging.getLogger(__name__)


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
