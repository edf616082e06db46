"""Bounds the file that catches what the server and its helpers print past the log."""

import asyncio
import contextlib
import os
from pathlib import Path

from pinfold.model.units import MIB

MAX_BYTES = MIB
_INTERVAL_S = 1


async def keep_short(path: Path) -> None:
    """It cannot be rotated under its writers. They append, so they go on from the new end."""
    while True:
        with contextlib.suppress(OSError):
            if path.stat().st_size > MAX_BYTES:
                os.truncate(path, 0)
        await asyncio.sleep(_INTERVAL_S)
