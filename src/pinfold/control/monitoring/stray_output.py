"""Limits the size of the file that catches the stderr of the server and its helpers."""

import contextlib
import os
from pathlib import Path

from pinfold.model.units import MIB

MAX_BYTES = MIB


async def keep_short(path: Path) -> None:
    """Empty the file if it is too long. Its writers append, so it needs no rotation."""
    with contextlib.suppress(OSError):
        if path.stat().st_size > MAX_BYTES:
            os.truncate(path, 0)
