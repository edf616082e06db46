"""Booting and adopting virtual machines."""

import asyncio
import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.engines.container.engine import ContainerEngine
from pinfold.host.engines.contract import Attachment, Instance, Plan
from pinfold.host.engines.microvm import disks, qemu
from pinfold.host.engines.microvm.cache import Cache
from pinfold.host.engines.microvm.instance import VirtualMachine
from pinfold.host.engines.microvm.jail import new_jail
from pinfold.host.engines.microvm.machine import Machine
from pinfold.host.engines.microvm.templates import Kit, Workshop
from pinfold.host.engines.microvm.toolchain import QEMU_ID
from pinfold.host.ids import IdRange
from pinfold.model.engines import MicrovmReport
from pinfold.model.errors import (
    InvalidRequestError,
    PinfoldError,
    SandboxStoppedError,
    UnavailableError,
)
from pinfold.model.execution import Resources
from pinfold.model.images import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class MicrovmOptions:
    allow_kvm: bool
    allow_emulation: bool
    patience_s: float


class _BlankFailedError(UnavailableError):
    """Before the machine had read anything of the session's."""


class MicrovmEngine:
    def __init__(
        self,
        containers: ContainerEngine,
        ids: IdRange,
        options: MicrovmOptions,
        *,
        cache: Path,
        work: Path,
    ) -> None:
        self._containers = containers
        self._ids = ids
        self._options = options
        self._cache = Cache(cache, allow_kvm=options.allow_kvm)
        self._workshop = Workshop(containers, self._cache, ids, work)
        self._boot_slots = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))
        self._machines: weakref.WeakSet[VirtualMachine] = weakref.WeakSet()

    def report(self) -> MicrovmReport | None:
        return self._cache.report()

    async def prepare(
        self, image: Path, resources: Resources, progress: Progress, *, rebuild: bool, probe: bool
    ) -> None:
        """Do now what the first boot of such a session would have to."""
        kit = self._allowed(await self._workshop.kit(progress, rebuild=rebuild, probe=probe))
        await self._workshop.image(kit, image, progress)
        await self._workshop.template(kit, kit.hardware(resources), progress)

    async def boot(self, name: str, plan: Plan) -> Instance:
        try:
            instance = await self._boot(name, plan)
        except SandboxStoppedError as error:
            # Clients take a 410 here to mean that the sandbox's files are lost.
            raise UnavailableError("QEMU's container ended while it was starting.") from error
        self._machines.add(instance)
        return instance

    async def adopt(self, name: str, jail: Instance) -> Instance | None:
        """The machine in a container that was adopted. One that is lost is destroyed."""
        instance = jail
        try:
            machine = VirtualMachine(await Machine.adopt(jail), None, self._options.patience_s)
            instance = machine
            await machine.resume()
        except PinfoldError as error:
            log.warning("session %s cannot be adopted: %s", name, error)
            try:
                await instance.destroy()
            except UnavailableError as failure:
                log.error("%s", failure)
            return None
        self._machines.add(machine)
        return machine

    async def close(self) -> None:
        """Machines keep running."""
        for each in list(self._machines):
            await each.leave()

    async def _boot(self, name: str, plan: Plan) -> VirtualMachine:
        kit = self._allowed(await self._workshop.kit(log.info))
        places = [kit.boot_files, await self._workshop.image(kit, plan.image, log.info)]
        places.append(Attachment(plan.layer, "/disk", False))
        # virtiofsd sees them as the container engine mounts them, read-only where they must be.
        for number, each in enumerate(plan.drives):
            places.append(Attachment(each.source, f"/drives/{number}", each.read_only))
        size, owner = disks.disk_size(plan.resources), self._ids.base + QEMU_ID
        is_new = disks.claim_session_disk(plan.layer, size, owner)
        launch = functools.partial(self._launch, name, plan, kit, format_disk=is_new)
        if plan.drives:
            # virtiofsd maps the machine's memory, which a clone of a template cannot share.
            return await launch("with drives", places)
        hardware = kit.hardware(plan.resources)
        template = await self._workshop.template(kit, hardware, log.info)
        try:
            return await launch("restored", [*places, template.files])
        except _BlankFailedError as error:
            log.warning("a template is made again, as its clone did not start: %s", error)
        template = await self._workshop.template(kit, hardware, log.info, damaged=template)
        return await launch("restored", [*places, template.files])

    async def _launch(
        self,
        name: str,
        plan: Plan,
        kit: Kit,
        start: qemu.Start,
        places: Sequence[Attachment],
        *,
        format_disk: bool,
    ) -> VirtualMachine:
        hardware = kit.hardware(plan.resources)
        async with contextlib.AsyncExitStack() as slot:
            await slot.enter_async_context(self._boot_slots)
            async with (
                new_jail(
                    self._containers,
                    name,
                    kit.toolchain,
                    places,
                    cpus=hardware.cpus,
                    memory_mib=hardware.memory_mib,
                    kvm=hardware.accelerator == "kvm",
                ) as jail,
                contextlib.AsyncExitStack() as undo,
            ):
                # The machine does not look at its disk until it is told to start.
                formatting = asyncio.create_task(
                    disks.format_session_disk(jail) if format_disk else _nothing()
                )
                undo.push_async_callback(_abandon, formatting)
                try:
                    machine = await Machine.start(jail, hardware, start, drives=len(plan.drives))
                except UnavailableError as error:
                    raise _BlankFailedError(error.message) from None
                instance = VirtualMachine(machine, hardware.accelerator, self._options.patience_s)
                undo.push_async_callback(instance.leave)
                await formatting
                # From here a hostile disk can stall it, and others must not queue behind that.
                await slot.aclose()
                await instance.start(plan.resources)
                undo.pop_all()
        return instance

    def _allowed(self, kit: Kit) -> Kit:
        if kit.probe.why_emulated and not self._options.allow_emulation:
            raise InvalidRequestError(
                f"engine: microvm needs KVM here, since engine.emulation is false in config.toml. "
                f"{kit.probe.why_emulated} `pinfold setup --engine microvm` tries again.",
                code="engine_unavailable",
            )
        return kit


async def _nothing() -> None:
    pass


async def _abandon(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
