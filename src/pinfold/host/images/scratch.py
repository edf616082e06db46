"""Work that leaves nothing behind, however often it is cancelled."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from typing import TypeVar

from pinfold.host.trees.remove import remove_tree

_Result = TypeVar("_Result")


async def uninterrupted(work: Awaitable[_Result]) -> _Result:
    """Finish `work`. A cancellation that comes meanwhile is raised afterwards."""
    task = asyncio.ensure_future(work)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from task.exception()
    return task.result()


@contextlib.asynccontextmanager
async def scratch_directory(parent: Path) -> AsyncIterator[Path]:
    """A new directory, removed at the end unless it has been renamed away."""
    path = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield path
    finally:
        await uninterrupted(remove_tree(path))
