"""A home that is being backed up: by its server or, while it has none, by the command itself."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Protocol

from pinfold.control.settings import Settings
from pinfold.host import leftovers
from pinfold.host.stores import Stores
from pinfold.model.records import Session, new_id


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


class UnservedSource:
    """The caller holds the home's lock, so nothing is deleted. Sandboxes may still be running."""

    def __init__(self, home: Path, settings: Settings, stores: Stores) -> None:
        self.home = home
        self.settings = settings
        self.stores = stores
        self._cgroups = leftovers.sessions(home)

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
