"""This module boots microVMs, and adopts running ones."""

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
from pinfold.host.engines.microvm.process import QemuProcess
from pinfold.host.engines.microvm.templates import Setup, TemplateBuilder
from pinfold.host.engines.microvm.toolchain import QEMU_ID
from pinfold.host.ids import IdRange
from pinfold.model.errors import (
    InvalidRequestError,
    PinfoldError,
    SandboxStoppedError,
    UnavailableError,
)
from pinfold.model.machine.engines import MicrovmReport
from pinfold.model.machine.execution import Resources
from pinfold.model.machine.images import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class MicrovmOptions:
    """These are the `engine` settings that concern microVMs."""

    allow_kvm: bool
    allow_emulation: bool
    patience_s: float


class _QemuStartError(UnavailableError):
    """QEMU failed before it had read anything of the session's, so a template may be at fault."""


class MicrovmEngine:
    """Boots each microVM in a container, from a template where that is possible."""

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
        self._builder = TemplateBuilder(containers, self._cache, ids, work)
        self._boot_slots = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))
        self._machines: weakref.WeakSet[VirtualMachine] = weakref.WeakSet()

    def report(self) -> MicrovmReport | None:
        return self._cache.report()

    async def prepare(
        self, image: Path, resources: Resources, progress: Progress, *, rebuild: bool, probe: bool
    ) -> None:
        """Build the toolchain, image disk and template now, so that the first boot need not."""
        setup = self._allowed(await self._builder.setup(progress, rebuild=rebuild, probe=probe))
        await self._builder.image(setup, image, progress)
        await self._builder.template(setup, setup.hardware(resources), progress)

    async def boot(self, name: str, plan: Plan) -> Instance:
        try:
            instance = await self._boot(name, plan)
        except SandboxStoppedError as error:
            # Clients take a 410 here to mean that the sandbox's files are lost.
            raise UnavailableError("QEMU's container ended while it was starting.") from error
        self._machines.add(instance)
        return instance

    async def adopt(self, name: str, jail: Instance) -> Instance | None:
        """Reconnect to the microVM in an adopted container, or destroy it if that fails."""
        instance = jail
        try:
            machine = VirtualMachine(await QemuProcess.adopt(jail), None, self._options.patience_s)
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
        """Disconnect from the microVMs, which keep running."""
        for each in list(self._machines):
            await each.leave()

    async def _boot(self, name: str, plan: Plan) -> VirtualMachine:
        setup = self._allowed(await self._builder.setup(log.info))
        attachments = [setup.boot_files, await self._builder.image(setup, plan.image, log.info)]
        attachments.append(Attachment(plan.layer, "/disk", False))
        # virtiofsd sees drives as the container engine mounts them, read-only where they must be.
        for number, each in enumerate(plan.drives):
            attachments.append(Attachment(each.source, f"/drives/{number}", each.read_only))
        size, owner = disks.disk_size(plan.resources), self._ids.base + QEMU_ID
        is_new = disks.claim_session_disk(plan.layer, size, owner)
        launch = functools.partial(self._launch, name, plan, setup, format_disk=is_new)
        if plan.drives:
            # virtiofsd maps the machine's memory, which a clone of a template cannot share.
            return await launch("with drives", attachments)
        hardware = setup.hardware(plan.resources)
        template = await self._builder.template(setup, hardware, log.info)
        try:
            return await launch("restored", [*attachments, template.files])
        except _QemuStartError as error:
            log.warning("a template is made again, as its clone did not start: %s", error)
        template = await self._builder.template(setup, hardware, log.info, damaged=template)
        return await launch("restored", [*attachments, template.files])

    async def _launch(
        self,
        name: str,
        plan: Plan,
        setup: Setup,
        start: qemu.Start,
        attachments: Sequence[Attachment],
        *,
        format_disk: bool,
    ) -> VirtualMachine:
        hardware = setup.hardware(plan.resources)
        async with contextlib.AsyncExitStack() as slot:
            await slot.enter_async_context(self._boot_slots)
            async with (
                new_jail(self._containers, name, setup.toolchain, attachments, hardware) as jail,
                contextlib.AsyncExitStack() as undo,
            ):
                # The machine does not look at its disk until it is told to start.
                formatting = asyncio.create_task(
                    disks.format_session_disk(jail) if format_disk else asyncio.sleep(0)
                )
                undo.push_async_callback(_abandon, formatting)
                try:
                    machine = await QemuProcess.start(jail, hardware, start, len(plan.drives))
                except UnavailableError as error:
                    raise _QemuStartError(error.message) from None
                instance = VirtualMachine(machine, hardware.accelerator, self._options.patience_s)
                undo.push_async_callback(instance.leave)
                await formatting
                # Free the boot slot now: a hostile disk can stall the rest of this boot.
                await slot.aclose()
                await instance.start(plan.resources)
                undo.pop_all()
        return instance

    def _allowed(self, setup: Setup) -> Setup:
        if setup.probe.why_emulated and not self._options.allow_emulation:
            raise InvalidRequestError(
                f"engine: microvm needs KVM here, since engine.emulation is false in config.toml. "
                f"{setup.probe.why_emulated} `pinfold setup --engine microvm` tries again.",
                code="engine_unavailable",
            )
        return setup


async def _abandon(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
