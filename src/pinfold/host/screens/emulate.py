"""The server runs the terminal emulator through this module, in a helper process."""

import asyncio
import base64
from collections.abc import AsyncIterable
from importlib import import_module
from typing import Literal, NamedTuple

from pinfold.host.confined.run import Job, run_job
from pinfold.host.ids import IdRange
from pinfold.model.machine.execution import TerminalSize

View = Literal["paint", "text", "none"]
"""What to return: bytes that redraw the screen, its plain text, or only the state."""

_TIMEOUT_S = 120


class Emulated(NamedTuple):
    """Holds the result of an emulation: the view that was asked for, and the emulator's state."""

    view: bytes
    state: bytes
    """The emulator's state, from which a later emulation can carry on with `Step.RESTORE`."""


async def emulate(
    size: TerminalSize, steps: AsyncIterable[bytes], view: View, ids: IdRange
) -> Emulated:
    """Replay `steps`. Raise a PinfoldError or TimeoutError past the helper's limits."""
    # The import is deferred because it is slow, and most servers never need it.
    module = await asyncio.to_thread(import_module, "pinfold.host.screens.job")
    job = Job(module.replay, {}, {**size._asdict(), "view": view}, as_root_of=ids)
    async with asyncio.timeout(_TIMEOUT_S):
        return Emulated(*map(base64.b64decode, await run_job(job, steps)))
