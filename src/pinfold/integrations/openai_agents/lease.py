"""Keeping a sandbox from timing out while a session has it open."""

import asyncio
import logging
import time
from datetime import UTC, datetime

from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError
from pinfold.sdk.sandbox.sandbox import AsyncSandbox

_SHORTEST_EXTENSION_SECONDS = 1

logger = logging.getLogger(__package__)


class Lease:
    """Holds the deadline one timeout ahead, so that a killed process leaves nothing running."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._sandbox = sandbox
        self._task: asyncio.Task[None] | None = None

    def hold(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._renew())

    async def release(self) -> None:
        task, self._task = self._task, None
        if task and not task.done():
            task.cancel()
            await asyncio.wait([task])

    async def _renew(self) -> None:
        info, now = self._sandbox.info, datetime.now(UTC)
        length = info.timeout.total_seconds()
        # Only this first estimate compares our clock with the server's.
        left = min(max(((info.expires_at or now) - now).total_seconds(), 0), length)
        deadline = time.monotonic() + left
        exhausted = None
        while True:
            shortfall = time.monotonic() + length - deadline
            try:
                if shortfall >= _SHORTEST_EXTENSION_SECONDS:
                    info = await self._sandbox.refresh()
                    # An extension would wake a sandbox that someone has stopped.
                    if info.status == "running" and info.session_id != exhausted:
                        await self._sandbox.extend_timeout(shortfall)
                    if info.status != "snapshotting":
                        deadline += shortfall
            except NotFoundError:
                return
            except PinfoldError as error:
                if isinstance(error, InvalidRequestError):  # It is the longest session allowed.
                    exhausted = info.session_id
                logger.warning("Sandbox %s could not be extended: %s", info.name, error)
            await asyncio.sleep(length / 4)
