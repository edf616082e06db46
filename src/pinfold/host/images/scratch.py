"""A scratch directory leaves nothing behind, however often its work is cancelled."""

import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from pinfold.host.cancellation import uninterrupted
from pinfold.host.trees.remove import remove_tree


@contextlib.asynccontextmanager
async def scratch_directory(parent: Path) -> AsyncIterator[Path]:
    """Give a new directory, and remove it at the end unless it has been renamed away."""
    path = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield path
    finally:
        await uninterrupted(remove_tree(path))
