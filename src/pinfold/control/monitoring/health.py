"""This module checks whether the server can work. Anyone may ask, so it must cost very little."""

import asyncio
import logging
import math
import os
import time
from pathlib import Path

import sqlalchemy as sa

from pinfold.control.catalog import Catalog
from pinfold.host.storage import Storage

log = logging.getLogger(__name__)

_FRESH_S = 1
_PATIENCE_S = 5


class Health:
    """Examines the disk and the catalog, at most once a second."""

    def __init__(self, home: Path, catalog: Catalog, volumes: Storage) -> None:
        self._catalog = catalog
        self._volumes = volumes
        self._catalog_path = home / "catalog"
        self._turn = asyncio.Lock()
        self._checked_at = -math.inf
        self._problem: str | None = None

    async def is_good(self) -> bool:
        """Say whether the server is healthy. What is wrong goes to the log, once."""
        async with self._turn:
            if time.monotonic() - self._checked_at >= _FRESH_S:
                problem = await self._examine()
                if problem and problem != self._problem:
                    log.error("the server is unhealthy: %s", problem)
                elif self._problem and not problem:
                    log.info("the server is healthy again")
                self._problem, self._checked_at = problem, time.monotonic()
        return self._problem is None

    async def _examine(self) -> str | None:
        catalog = self._catalog
        try:
            if self._volumes.room().level == "critical":
                return "its storage is full, or has turned read-only"
            if os.statvfs(self._catalog_path).f_flag & os.ST_RDONLY:
                return "the catalog's filesystem is read-only"
            catalog.read.sandboxes.first(id="")
            async with asyncio.timeout(_PATIENCE_S):
                await catalog.settle()
        except TimeoutError:
            return f"a write to the catalog has taken over {_PATIENCE_S} s"
        except OSError as error:
            return f"its files cannot be reached: {error}"
        except sa.exc.DatabaseError as error:
            return f"the catalog cannot be read: {error.orig}"
        return None
