"""Booting and adopting virtual machines."""

import asyncio
import contextlib
import logging
import os
import weakref
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.engines.container.engine import ContainerEngine
from pinfold.host.engines.contract import Attachment, Instance, Plan
from pinfold.host.engines.microvm import disks, qemu
from pinfold.host.engines.microvm.cache import Cache
from pinfold.host.engines.microvm.instance import VirtualMachine
from pinfold.host.engines.microvm.jail import new_jail
from pinfold.host.engines.microvm.machine import Machine
from pinfold.host.engines.microvm.toolchain import QEMU_ID
from pinfold.host.engines.microvm.workshop import Kit, Workshop
from pinfold.host.ids import IdRange
from pinfold.model.engines import MicrovmReport
from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.model.execution import Resources
from pinfold.model.images import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class MicrovmOptions:
    allow_emulation: bool
    patience_s: float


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
        self._cache = Cache(cache)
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
        def progress(step: str) -> None:
            log.info("%s", step)

        kit = self._allowed(await self._workshop.kit(progress))
        hardware = kit.hardware(plan.resources)
        places = [kit.boot_files, await self._workshop.image(kit, plan.image, progress)]
        # virtiofsd maps the machine's memory, which a clone of a template cannot share.
        start: qemu.Start = "with drives" if plan.drives else "restored"
        if start == "restored":
            places.append(await self._workshop.template(kit, hardware, progress))
        # virtiofsd sees them as the container engine mounts them, read-only where they must be.
        for number, each in enumerate(plan.drives):
            places.append(Attachment(each.source, f"/drives/{number}", each.read_only))
        size, owner = disks.disk_size(plan.resources), self._ids.base + QEMU_ID
        is_new = disks.claim_session_disk(plan.layer, size, owner)
        async with (
            self._boot_slots,
            new_jail(
                self._containers,
                name,
                kit.toolchain,
                [*places, Attachment(plan.layer, "/disk", False)],
                cpus=hardware.cpus,
                memory_mib=hardware.memory_mib,
                kvm=hardware.accelerator == "kvm",
            ) as jail,
            contextlib.AsyncExitStack() as undo,
        ):
            # The machine does not look at its disk until it is told to start.
            formatting = asyncio.create_task(
                disks.format_session_disk(jail) if is_new else _nothing()
            )
            undo.push_async_callback(_abandon, formatting)
            machine = await Machine.start(jail, hardware, start, drives=len(plan.drives))
            instance = VirtualMachine(machine, hardware.accelerator, self._options.patience_s)
            undo.push_async_callback(instance.leave)
            await formatting
            await instance.start(plan.resources)
            undo.pop_all()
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
            await instance.destroy()
            return None
        self._machines.add(machine)
        return machine

    async def close(self) -> None:
        """Machines keep running."""
        for each in list(self._machines):
            await each.leave()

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
