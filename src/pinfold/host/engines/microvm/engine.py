"""This module boots microVMs, restores saved ones, and adopts running ones."""

import asyncio
import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.cgroups.sockets import Uncharged
from pinfold.host.engines.container.engine import ContainerEngine
from pinfold.host.engines.container.instance import Container
from pinfold.host.engines.contract import Attachment, Instance, Plan
from pinfold.host.engines.microvm import disks, qemu
from pinfold.host.engines.microvm.cache import Cache
from pinfold.host.engines.microvm.dumps import open_dump
from pinfold.host.engines.microvm.instance import VirtualMachine
from pinfold.host.engines.microvm.jail import new_jail
from pinfold.host.engines.microvm.makeup import Makeup
from pinfold.host.engines.microvm.process import QemuProcess
from pinfold.host.engines.microvm.sharing import MappedDump, Shares
from pinfold.host.engines.microvm.templates import Setup, TemplateBuilder
from pinfold.host.engines.microvm.toolchain import QEMU_ID
from pinfold.host.engines.pausing import Pausing, RestoreError
from pinfold.host.ids import IdRange
from pinfold.model.errors import (
    InvalidRequestError,
    PinfoldError,
    SandboxStoppedError,
    UnavailableError,
)
from pinfold.model.machine.engines import MicrovmReport, Renewal
from pinfold.model.machine.execution import Resources
from pinfold.model.machine.images import Progress
from pinfold.model.units import MIB

log = logging.getLogger(__name__)

_EMULATED = (
    "MicroVMs are emulated on this machine. That is slow, and QEMU does not count emulation as a "
    "security boundary."
)
_COLD = "MicroVMs boot cold on this machine, which is slower."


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
        uncharged: Uncharged,
        *,
        cache: Path,
        work: Path,
    ) -> None:
        self._containers = containers
        self._ids = ids
        self._options = options
        self._shares = Shares(uncharged)
        self._cache = Cache(cache, allow_kvm=options.allow_kvm)
        self._builder = TemplateBuilder(containers, self._cache, ids, work)
        self._boot_slots = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))
        self._machines: weakref.WeakSet[VirtualMachine] = weakref.WeakSet()
        self._unrestorable: dict[qemu.Hardware, str] = {}
        """Why each size of machine boots cold, until a restart or an operator's set-up."""
        self._boot_failure: str | None = None
        """Why the latest machine did not start at all."""
        self.pausing: Pausing = MicrovmPausing(self)

    def report(self) -> MicrovmReport:
        trials, toolchain = self._cache.trials, self._cache.toolchain()
        if not toolchain or not (verdict := trials.verdict(toolchain.root.name)):
            return MicrovmReport(trials.risk())
        warnings = [
            f"{what} {why}"
            for what, why in (
                (_EMULATED, verdict.why_emulated),
                (_COLD, verdict.why_cold or next(iter(self._unrestorable.values()), None)),
                ("The latest microVM did not boot.", self._boot_failure),
            )
            if why
        ]
        warning = " ".join(warnings) or None
        return MicrovmReport(trials.risk(), verdict.accelerator, warning, toolchain.versions)

    async def prepare(
        self, image: Path, resources: Resources, progress: Progress, renewal: Renewal
    ) -> None:
        """Build the toolchain, image disk and template now, so that the first boot need not."""
        setup = self._allowed(await self._builder.setup(progress, renewal))
        if renewal.rebuild or renewal.probe:
            self._unrestorable, self._boot_failure = {}, None
        await self._builder.image(setup, image, progress)
        if self._may_restore(setup, resources):
            await self._builder.template(setup, setup.hardware(resources), progress)

    async def boot(self, name: str, plan: Plan) -> Instance:
        try:
            instance = await self._boot(name, plan)
        except SandboxStoppedError as error:
            # Clients take a 410 here to mean that the sandbox's files are lost.
            raise UnavailableError("QEMU's container ended while it was starting.") from error
        self._machines.add(instance)
        return instance

    async def restore(
        self,
        name: str,
        plan: Plan,
        dump: Path,
        hostname: str,
        connect: Callable[[int], Awaitable[None]],
    ) -> Instance:
        """Start a microVM from a dump. See `Pausing.restore`."""
        setup = self._allowed(await self._builder.setup(log.info))
        attachments = await self._attachments(setup, plan)
        hardware, makeup = setup.hardware(plan.resources), Makeup.of(setup, plan)
        memory = open_dump(dump, makeup, hardware.memory_mib * MIB)
        mapped = None if plan.drives else memory
        label = makeup.encode() + (mapped.suffix if mapped else "")
        attachments.append(Attachment(dump, qemu.SAVED, read_only=True))
        self._claim_disk(plan)
        async with (
            new_jail(self._containers, name, setup.toolchain, attachments, hardware) as jail,
            contextlib.AsyncExitStack() as undo,
        ):
            await connect(jail.pid)
            try:
                machine = await QemuProcess.start(
                    jail, hardware, "resumed", drives=len(plan.drives), name=label
                )
                instance = VirtualMachine(machine, hardware.accelerator, self._options.patience_s)
                undo.push_async_callback(instance.leave)
                # From here on, only QEMU's mapping keeps any of the dump.
                await jail.unmount([qemu.SAVED])
                await instance.carry_on(hostname, plan.resources)
            except (UnavailableError, SandboxStoppedError) as error:
                raise RestoreError(error.message) from None
            undo.pop_all()
        self._keep(name, instance, mapped)
        return instance

    async def adopt(self, name: str, jail: Container) -> Instance | None:
        """Reconnect to the microVM in an adopted container, or destroy it if that fails."""
        instance: Instance = jail
        try:
            machine = VirtualMachine(await QemuProcess.adopt(jail), None, self._options.patience_s)
            instance = machine
            await machine.resume()
            mapped = await machine.mapped_dump()
        except (PinfoldError, OSError) as error:
            log.warning("session %s cannot be adopted: %s", name, error)
            try:
                await instance.destroy()
            except UnavailableError as failure:
                log.error("%s", failure)
            return None
        self._keep(name, machine, mapped)
        return machine

    async def close(self) -> None:
        """Disconnect from the microVMs, which keep running."""
        for each in list(self._machines):
            await each.leave()

    def _keep(self, name: str, machine: VirtualMachine, mapped: MappedDump | None) -> None:
        self._machines.add(machine)
        if mapped:
            self._shares.add(name, mapped)
            machine.when_gone = functools.partial(self._shares.remove, name)

    async def _attachments(self, setup: Setup, plan: Plan) -> list[Attachment]:
        attachments = [setup.boot_files, await self._builder.image(setup, plan.image, log.info)]
        attachments.append(Attachment(plan.layer, "/disk", False))
        # virtiofsd sees drives as the container engine mounts them, read-only where they must be.
        for number, each in enumerate(plan.drives):
            attachments.append(Attachment(each.source, f"/drives/{number}", each.read_only))
        return attachments

    def _claim_disk(self, plan: Plan) -> bool:
        size, owner = disks.disk_size(plan.resources), self._ids.base + QEMU_ID
        return disks.claim_session_disk(plan.layer, size, owner)

    async def _boot(self, name: str, plan: Plan) -> VirtualMachine:
        setup = self._allowed(await self._builder.setup(log.info))
        attachments = await self._attachments(setup, plan)
        is_new = self._claim_disk(plan)
        launch = functools.partial(self._launch, name, plan, setup, format_disk=is_new)
        # virtiofsd maps the machine's memory, which a clone of a template cannot share.
        if plan.drives or not self._may_restore(setup, plan.resources):
            return await launch("cold", attachments)
        hardware, template = setup.hardware(plan.resources), None
        for _ in ("as it is", "made afresh"):
            try:
                template = await self._builder.template(setup, hardware, log.info, damaged=template)
            except UnavailableError as error:
                why = f"A template could not be saved. {error.message}"
                break
            try:
                return await launch("restored", [*attachments, template.files])
            except _QemuStartError as error:
                why = f"A template did not restore. {error.message}"
                log.warning("%s", why)
        machine = await launch("cold", attachments)
        # Only now is it known that the fault lies with templates.
        self._unrestorable[hardware] = why
        log.warning("microVMs with %s boot cold. %s", hardware, why)
        return machine

    def _may_restore(self, setup: Setup, resources: Resources) -> bool:
        return not (setup.verdict.why_cold or setup.hardware(resources) in self._unrestorable)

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
        hardware, drives = setup.hardware(plan.resources), len(plan.drives)
        makeup = Makeup.of(setup, plan).encode() if plan.pausable else ""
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
                    machine = await QemuProcess.start(
                        jail, hardware, start, drives=drives, name=makeup
                    )
                except UnavailableError as error:
                    if start == "cold":
                        self._boot_failure = error.message
                    raise _QemuStartError(error.message) from None
                self._boot_failure = None
                instance = VirtualMachine(machine, hardware.accelerator, self._options.patience_s)
                undo.push_async_callback(instance.leave)
                await formatting
                # Free the boot slot now: a hostile disk can stall the rest of this boot.
                await slot.aclose()
                await instance.start(plan.resources, for_build=bool(plan.build_hostname))
                undo.pop_all()
        return instance

    def _allowed(self, setup: Setup) -> Setup:
        if setup.verdict.why_emulated and not self._options.allow_emulation:
            raise InvalidRequestError(
                f"engine: microvm needs KVM here, since engine.emulation is false in config.toml. "
                f"{setup.verdict.why_emulated} `pinfold setup --engine microvm` tries it.",
                code="engine_unavailable",
            )
        return setup


class MicrovmPausing:
    """Implements `Pausing` with QEMU's own state, which no program of root's ever interprets."""

    def __init__(self, engine: MicrovmEngine) -> None:
        self.restore = engine.restore

    async def prepare(self, progress: Progress) -> None:
        """Do nothing, since whatever boots a microVM can save it."""

    def dumped(self, instance: Instance, dump: Path) -> AbstractAsyncContextManager[None]:
        assert isinstance(instance, VirtualMachine)
        return instance.dumped(dump)


async def _abandon(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
