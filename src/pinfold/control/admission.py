"""Whether the machine has room for another session."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping

from pinfold.control.context import Context
from pinfold.control.live import LiveSession
from pinfold.model.errors import CapacityError
from pinfold.model.records import SandboxConfig


class Admission:
    def __init__(self, context: Context, live: Mapping[str, LiveSession]) -> None:
        self._context = context
        self._live = live
        self._booting = 0
        self.on_shortage: Callable[[], None] = lambda: None
        """Asks the warm pool to give up its blanks."""

    @contextlib.asynccontextmanager
    async def admitted(self, project: str, config: SandboxConfig) -> AsyncIterator[None]:
        """Holds a session's place from before any work is done for it until it is live."""
        if not self.has_spare_room():
            raise CapacityError(
                f"{self._context.settings.limits.sessions:,} sandboxes are running, which is the "
                "server's limit. Stop some, or raise limits.sessions in config.toml."
            )
        self._booting += 1
        try:
            yield
        finally:
            self._booting -= 1

    def has_spare_room(self) -> bool:
        """For a blank session, which nobody is waiting for."""
        return len(self._live) + self._booting < self._context.settings.limits.sessions
