"""A session in the making, which belongs to no sandbox and has run nothing."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from pinfold.control.context import Context
from pinfold.host.engines.contract import EmptyContainer, Instance
from pinfold.model.engines import EngineName
from pinfold.model.execution import Resources
from pinfold.model.records import Mount, new_id


@dataclass(frozen=True, slots=True)
class Recipe:
    engine: EngineName
    image: str
    resources: Resources


class UnboundSession:
    """It starts as two names. Each step does only what is left, so any may be done in advance.

    End with `hand_over` or `discard`.
    """

    def __init__(self, context: Context) -> None:
        self.name = new_id("sbx")
        self.volume = new_id("vol")
        self._context = context
        self._shell: EmptyContainer | None = None
        self._instance: Instance | None = None
        self._limit_bytes: int | None = None
        self._pin = contextlib.ExitStack()
        self._pin.enter_context(context.reclaimer.pinned(self.volume))

    @property
    def has_died(self) -> bool:
        started = self._instance or self._shell
        return bool(started and started.guest.closed.done())

    async def start_shell(self) -> None:
        if self._shell is None:
            self._shell = await self._context.host.boot_shell(self.name)

    async def boot(
        self, recipe: Recipe, *, source: str | None = None, mounts: Sequence[Mount] = ()
    ) -> Instance:
        """Its files are the image's, or a copy of the volume `source`."""
        if self._instance:
            assert source is None
            await self._fit_volume(recipe, None)
            return self._instance
        steps = [self._fit_volume(recipe, source)]
        if recipe.engine == "container":
            steps.append(self.start_shell())
        # Each to its end, so that `discard` finds all that was made.
        for outcome in await asyncio.gather(*steps, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        self._instance = await self._context.host.boot(
            self.name,
            image=recipe.image,
            volume=self.volume,
            engine=recipe.engine,
            resources=recipe.resources,
            mounts=mounts,
            shell=self._shell,
        )
        return self._instance

    def hand_over(self) -> None:
        """To the catalog, which now names it."""
        self._pin.close()

    async def discard(self) -> None:
        with self._pin:
            if started := self._instance or self._shell:
                started.kill()
                await self._context.host.destroy(self.name, started)
        await self._context.reclaimer.release([self.volume])

    async def _fit_volume(self, recipe: Recipe, source: str | None) -> None:
        host = self._context.host
        limit = host.layer_limit(recipe.engine, recipe.resources.disk_bytes)
        if source:
            await host.volumes.clone(source, self.volume, limit_bytes=limit)
        elif self._limit_bytes is None:
            await host.create_volume(self.volume, "layer", limit_bytes=limit)
        elif self._limit_bytes != limit:
            await host.volumes.set_limit(self.volume, limit)
        self._limit_bytes = limit
