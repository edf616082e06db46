"""The server's side of an emulation."""

import asyncio
import base64
from collections.abc import AsyncIterable
from importlib import import_module
from typing import Literal, NamedTuple

from pinfold.host.confined.run import Job, run_job
from pinfold.host.ids import IdRange
from pinfold.model.execution import TerminalSize

View = Literal["paint", "text", "none"]
"""Bytes that redraw the screen on a terminal, its plain text, or only the state."""

_TIMEOUT_S = 120


class Emulated(NamedTuple):
    view: bytes
    state: bytes
    """For `Step.RESTORE`."""


async def emulate(
    size: TerminalSize, steps: AsyncIterable[bytes], view: View, ids: IdRange
) -> Emulated:
    """Raises a PinfoldError or TimeoutError if the output is too much for the helper's limits."""
    # Slow to import, and most servers never need it.
    module = await asyncio.to_thread(import_module, "pinfold.host.screens.job")
    job = Job(module.replay, {}, {**size._asdict(), "view": view}, as_root_of=ids)
    async with asyncio.timeout(_TIMEOUT_S):
        return Emulated(*map(base64.b64decode, await run_job(job, steps)))
