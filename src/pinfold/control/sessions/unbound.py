"""An unbound session is one in the making, which belongs to no sandbox and has run no command."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from pinfold.control.network.egress import Egress
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.cancellation import meanwhile
from pinfold.host.dumps.tmpfs import Dump
from pinfold.host.engines.contract import EmptyContainer, Instance
from pinfold.host.machine import Host
from pinfold.host.threads import in_thread
from pinfold.model.egress.policy import Policy
from pinfold.model.machine.engines import EngineName
from pinfold.model.machine.execution import Resources
from pinfold.model.records import Authority, BaseImage, Mount, new_id

_NO_RULES = Policy("deny-all")


@dataclass(frozen=True, slots=True)
class Recipe:
    """A recipe says what a session boots from."""

    engine: EngineName
    image: BaseImage
    resources: Resources
    source: str | None = None
    """The volume of the snapshot whose files it starts with, if it has one."""
    pausable: bool = False


class UnboundSession:
    """Takes those steps of a boot that need no sandbox.

    It starts as a name and a volume id. Each step skips what is done, so any may run early. End
    with `hand_over` or `discard`.
    """

    authority: Authority
    """The CA that the session is to trust, once it has booted."""

    def __init__(self, host: Host, reclaimer: Reclaimer, egress: Egress) -> None:
        self.name = new_id("sbx")
        self.volume = new_id("vol")
        self._host = host
        self._reclaimer = reclaimer
        self._egress = egress
        self._container: EmptyContainer | None = None
        self._instance: Instance | None = None
        self._limit_bytes: int | None = None
        self._trusted: tuple[Authority, bool] | None = None
        """The CA that has been written into /etc, and whether into programs' own stores too."""
        self._pin = contextlib.ExitStack()
        self._pin.enter_context(reclaimer.pinned(self.volume))

    @property
    def has_died(self) -> bool:
        started = self._instance or self._container
        return bool(started and started.guest.closed.done())

    async def start_container(self, resources: Resources, *, pausable: bool = False) -> None:
        if self._container is None:
            boot = self._host.boot_empty_container
            self._container = await boot(self.name, resources, pausable=pausable)

    async def boot(
        self, recipe: Recipe, mounts: Sequence[Mount] = (), authority: Authority | None = None
    ) -> Instance:
        """Give the session its volume, an instance that runs on it, and `authority` or a new CA."""
        if self._instance:
            self.authority = authority or self.authority
            await self._fit_volume(recipe)
            return self._instance
        async with meanwhile(self._fit_volume(recipe)):
            if recipe.engine == "container":
                await self.start_container(recipe.resources, pausable=recipe.pausable)
            self.authority = authority or await in_thread(self._egress.new_authority, self.name)
        self._instance = await self._host.boot(
            self.name,
            image=recipe.image.digest,
            volume=self.volume,
            engine=recipe.engine,
            resources=recipe.resources,
            mounts=mounts,
            container=self._container,
            pausable=recipe.pausable,
        )
        return self._instance

    async def restore(
        self,
        recipe: Recipe,
        mounts: Sequence[Mount],
        opening: Awaitable[Dump],
        hostname: str,
        configure_network: Callable[[], Awaitable[None]],
    ) -> Instance:
        """Give the session its volume, and a bound instance in which a dump's processes run on."""
        async with meanwhile(self._fit_volume(recipe)):
            dump = await opening
        self._instance = await self._host.restore(
            self.name,
            dump,
            image=recipe.image.digest,
            volume=self.volume,
            engine=recipe.engine,
            resources=recipe.resources,
            mounts=mounts,
            hostname=hostname,
            configure_network=configure_network,
        )
        return self._instance

    async def write_etc_files(self, base: BaseImage, policy: Policy = _NO_RULES) -> None:
        assert self._instance
        own_stores = self._egress.needs_own_stores(policy)
        if self._trusted != (self.authority, own_stores):
            guest, image = self._instance.guest, self._host.images.get(base.digest)
            await self._egress.write_etc_files(
                guest, image, self.authority.certificate, own_stores=own_stores
            )
            self._trusted = self.authority, own_stores

    def hand_over(self) -> None:
        """Stop pinning the volume, which the catalog now names."""
        self._pin.close()

    async def discard(self) -> None:
        with self._pin:
            if started := self._instance or self._container:
                started.kill()
                await self._host.destroy(self.name, started)
        await self._reclaimer.release([self.volume])

    async def _fit_volume(self, recipe: Recipe) -> None:
        host = self._host
        limit = host.layer_limit(recipe.engine, recipe.resources.disk_bytes)
        if self._limit_bytes is None and recipe.source:
            await host.volumes.clone(recipe.source, self.volume, limit_bytes=limit)
        elif self._limit_bytes is None:
            await host.create_volume(self.volume, "layer", limit_bytes=limit)
        elif self._limit_bytes != limit:
            await host.volumes.set_limit(self.volume, limit)
        self._limit_bytes = limit
