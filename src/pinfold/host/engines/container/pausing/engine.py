"""Implements `Pausing` for containers."""

import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from pinfold.host.cancellation import uninterrupted
from pinfold.host.engines.container import staging
from pinfold.host.engines.container.engine import ContainerEngine
from pinfold.host.engines.container.instance import Container
from pinfold.host.engines.container.pausing.dump import Dump
from pinfold.host.engines.container.pausing.restore import Restore
from pinfold.host.engines.container.pausing.toolchain import fetch_toolchain, has_toolchain
from pinfold.host.engines.contract import Instance, Plan
from pinfold.host.engines.pausing import DumpError, RestoreError
from pinfold.host.guest.files import Files
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.execution import ROOT, Resources
from pinfold.model.machine.images import Progress
from pinfold.model.records import new_id

_SMALLEST = Resources(vcpus=1, memory_mib=64, processes=16, disk_bytes=0)


class ContainerPausing:
    """Saves and restores the containers that were booted as pausable."""

    def __init__(self, engine: ContainerEngine, *, cache: Path) -> None:
        self._engine = engine
        self._cache = cache

    @property
    def is_prepared(self) -> bool:
        return has_toolchain(self._cache)

    async def prepare(self, progress: Progress) -> None:
        await self._toolchain(progress)

    @contextlib.asynccontextmanager
    async def dumped(self, instance: Instance, dump: Path) -> AsyncIterator[None]:
        assert isinstance(instance, Container)
        try:
            toolchain = await self._toolchain()
        except UnavailableError as error:
            await instance.guest.close_between_drafts()
            await instance.connect()
            raise DumpError(str(error)) from None
        async with Dump(self._engine, instance, dump).held(toolchain):
            yield

    async def restore(
        self,
        name: str,
        plan: Plan,
        dump: Path,
        hostname: str,
        connect: Callable[[int], Awaitable[None]],
    ) -> Instance:
        # A failure to fetch is no fault of the dump, which a later try can still restore.
        toolchain = await self._toolchain()
        return await Restore(self._engine, name, plan, dump).run(toolchain, hostname, connect)

    async def prove(self) -> None:
        """Dump and restore a container without files. Raise `UnavailableError` if that fails."""
        await self._toolchain()
        with tempfile.TemporaryDirectory(dir=staging.STAGING) as scratch:
            image, layer, dump = (Path(scratch, name) for name in ("image", "layer", "dump"))
            for each in (image, layer, dump):
                each.mkdir()
                os.chown(each, self._engine.ids.base, self._engine.ids.base)
            try:
                await self._round_trip(Plan(image, layer, _SMALLEST, (), pausable=True), dump)
            except (DumpError, RestoreError) as error:
                raise UnavailableError(
                    f"CRIU cannot save and restore a container on this machine: {error}."
                ) from None

    async def _round_trip(self, plan: Plan, dump: Path) -> None:
        async def leave_unwired(_: int) -> None:
            pass

        first = await self._engine.boot_empty(new_id("sbx"), plan.resources, pausable=True)
        try:
            await first.take_root(plan)
            first.bind("first", plan.resources)
            await Files(first.guest, ROOT).mkdir("/dev/shm/kept", parents=False)
            async with self.dumped(first, dump):
                first.kill()
        finally:
            await uninterrupted(first.destroy())
        second = await self.restore(new_id("sbx"), plan, dump, "second", leave_unwired)
        try:
            await Files(second.guest, ROOT).stat("/dev/shm/kept", follow=False)
        finally:
            await uninterrupted(second.destroy())

    async def _toolchain(self, progress: Progress = lambda _: None) -> Path:
        if "\nSeccomp:\t0\n" not in Path("/proc/self/status").read_text():
            raise UnavailableError(
                "CRIU cannot work under the seccomp filter that the server has. Run the server "
                "without one: in Docker with --privileged, and in systemd with no SystemCallFilter."
            )
        return await fetch_toolchain(self._cache, progress)
