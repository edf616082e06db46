"""Carries out a `COPY` or an `ADD`."""

import contextlib
import dataclasses
import os
from dataclasses import dataclass

from pinfold.control.builds.dockerfile.steps import Context, Copy, Download, InlineFile, origins
from pinfold.control.builds.steps.job import Job, Layer
from pinfold.control.builds.steps.origins import OpenOrigin, opened
from pinfold.control.builds.steps.sandboxes import CONTEXT, Share, StepSandboxes
from pinfold.control.builds.steps.selection import select
from pinfold.control.builds.steps.tools import Tools
from pinfold.host.guest import building
from pinfold.host.guest.building import LOOSE, Placement, parcel
from pinfold.host.guest.link import Guest
from pinfold.model.units import SECOND_MS, now_ms


@dataclass(frozen=True, slots=True)
class Copies:
    """Brings a step's sources into its sandbox, one after another."""

    _sandboxes: StepSandboxes
    _tools: Tools

    async def copy(self, job: Job, step: Copy, layer: Layer, volume: str) -> None:
        shares = [Share(job.context, CONTEXT)] if job.context and Context() in origins(step) else []
        mode = f"{step.mode:o}" if isinstance(step.mode, int) else step.mode or ""
        placement = Placement(step.destination, step.owner or "", mode, step.link)
        origin: OpenOrigin | None = None
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            sandbox = await enter(self._sandboxes.changing(job, layer, volume, shares))
            for source in step.sources:
                if isinstance(source, InlineFile):
                    await building.place(sandbox.guest, placement, _inline(source))
                elif isinstance(source, Download):
                    unpack = step.unpack_downloads
                    await self._tools.download(job, source, sandbox.guest, placement, unpack=unpack)
                else:
                    origin = origin or await enter(
                        opened(self._sandboxes, job, step.origin, sandbox)
                    )
                    await self._copy_path(job, step, source, origin, sandbox.guest, placement)

    async def _copy_path(
        self,
        job: Job,
        step: Copy,
        source: str,
        origin: OpenOrigin,
        guest: Guest,
        placement: Placement,
    ) -> None:
        matches = await select(origin, source, step.exclude, parents=step.parents)
        # Otherwise each match would overwrite the one before.
        if len(matches) > 1:
            directory = placement.destination.rstrip("/") + "/"
            placement = dataclasses.replace(placement, destination=directory)
        if not step.unpack:
            if orders := [order for match in matches for order in match.orders]:
                await origin.copy_to(guest, orders, placement)
            return
        for match in matches:
            path = match.file
            if not (path and await self._tools.unpack(job, origin, path, guest, placement)):
                await origin.copy_to(guest, match.orders, placement)


def _inline(file: InlineFile) -> bytes:
    return parcel(
        file.name, 0o644, os.fsencode(file.text), flags=LOOSE, seconds=now_ms() // SECOND_MS
    )
