"""This module builds what microVMs start from: the toolchain, templates and image disks."""

import asyncio
import contextlib
import hashlib
import logging
import os
import platform
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.engines.container.engine import ContainerEngine
from pinfold.host.engines.container.staging import STAGED_GUEST
from pinfold.host.engines.contract import Attachment
from pinfold.host.engines.microvm import disks, kvm, qemu
from pinfold.host.engines.microvm.cache import Cache
from pinfold.host.engines.microvm.initramfs import build_initramfs
from pinfold.host.engines.microvm.jail import new_jail, run_tool
from pinfold.host.engines.microvm.process import QemuProcess, answering_within
from pinfold.host.engines.microvm.toolchain import (
    QEMU_ID,
    Toolchain,
    build_toolchain,
    remove_retired,
)
from pinfold.host.ids import IdRange
from pinfold.host.images.scratch import scratch_directory
from pinfold.model.errors import UnavailableError
from pinfold.model.io.durable import sync_directory
from pinfold.model.machine.engines import Renewal
from pinfold.model.machine.execution import ROOT, Resources
from pinfold.model.machine.images import Progress
from pinfold.model.records import new_id

log = logging.getLogger(__name__)

TRIAL_TIMEOUT_S = 20
"""Each step of a trial has this long. Where KVM is nested, /dev/kvm may open and guests hang."""
_NO_RENEWAL = Renewal()
_HOLES_LIBRARY = Path(__file__).with_name("pinfold-holes.so")
"""It is built from preload/holes.c."""


@dataclass(frozen=True, slots=True)
class Setup:
    """Holds what every microVM boot needs: the toolchain, the initramfs and the host's traits."""

    toolchain: Toolchain
    boot_files: Attachment
    counter_khz: int
    verdict: kvm.Verdict

    def hardware(self, resources: Resources) -> qemu.Hardware:
        return qemu.Hardware(
            self.verdict.accelerator,
            self.counter_khz,
            min(resources.vcpus, len(os.sched_getaffinity(0))),
            qemu.machine_memory_mib(resources),
        )


@dataclass(frozen=True, slots=True)
class Template:
    """A template is a saved microVM that booted with no disks or network, and ran nothing else."""

    files: Attachment
    inode: int
    """The directory's inode, which tells this template from a later one at the same path."""


class TemplateBuilder:
    """Builds each thing that a boot needs on first use, and finds it in the cache afterwards."""

    def __init__(self, containers: ContainerEngine, cache: Cache, ids: IdRange, work: Path) -> None:
        self._containers = containers
        self._cache = cache
        self._ids = ids
        self._work = work
        self._holes_library = _HOLES_LIBRARY.read_bytes()
        own_files = build_initramfs(STAGED_GUEST, ()) + self._holes_library
        self._guest_version = hashlib.sha256(own_files).hexdigest()
        self._packing = asyncio.Lock()

    async def setup(self, progress: Progress, renewal: Renewal = _NO_RENEWAL) -> Setup:
        """Find or build the set-up."""
        if platform.machine() != "x86_64":
            raise UnavailableError("The microvm engine needs an x86-64 host.")
        cache = self._cache
        if not (renewal.rebuild or renewal.probe) and (found := self._existing_setup()):
            return found
        async with cache.locked(progress):
            if renewal.rebuild or not (toolchain := cache.toolchain()):
                toolchain = await build_toolchain(cache.directory, cache.work, progress)
            await remove_retired(cache.directory)
            if not cache.has((boot_files := self._boot_files(toolchain)).source):
                async with cache.making(boot_files.source) as draft:
                    content = build_initramfs(STAGED_GUEST, toolchain.early_modules())
                    (draft / "initramfs").write_bytes(content)
                    (draft / Path(qemu.HOLES_LIBRARY).name).write_bytes(self._holes_library)
            if not (counter_khz := cache.counter_khz()):
                argv = ["/dev/pinfold-guest", "counter"]
                cache.keep_counter(counter_khz := int(await self._run_in_jail(toolchain, (), argv)))
            name = toolchain.root.name
            verdict = cache.trials.verdict(name, again=renewal.probe, consent=renewal.accept_risk)
            if not verdict:
                progress("Trying KVM")
                verdict = await cache.trials.run(name, lambda: self._try_kvm(toolchain, boot_files))
        return Setup(toolchain, boot_files, counter_khz, verdict)

    async def template(
        self,
        setup: Setup,
        hardware: qemu.Hardware,
        progress: Progress,
        damaged: Template | None = None,
    ) -> Template:
        """Find or build the template for this hardware, replacing it if it is `damaged`."""
        command = qemu.qemu_command(hardware, "restored")
        # A reboot may bring another kernel or microcode, under which the state would not fit.
        boot_id = kvm.this_computer().boot_id
        place = self._cache.place("template", boot_id, setup.boot_files.source.name, command)

        def present() -> Template:
            return Template(Attachment(place, qemu.SAVED, True), place.stat().st_ino)

        def is_usable() -> bool:
            return self._cache.has(place) and present() != damaged

        if not is_usable():
            async with self._cache.locked(progress):
                if not is_usable():
                    progress("Booting a diskless machine, for sessions to start from")
                    async with self._cache.making(place) as new:
                        await self._save_template(setup.toolchain, setup.boot_files, hardware, new)
                    log.info("saved a template for %s", hardware)
        return present()

    async def image(self, setup: Setup, rootfs: Path, progress: Progress) -> Attachment:
        if not (place := disks.image_directory(rootfs)).exists():
            async with self._packing:
                if not place.exists():
                    progress("Packing the image as a disk")
                    await self._pack_image(setup.toolchain, rootfs)
        return Attachment(place, "/image", True)

    async def _pack_image(self, toolchain: Toolchain, rootfs: Path) -> None:
        """Pack an image as a disk, in a container: the image is hostile, and has shifted ids."""
        async with scratch_directory(self._work) as draft:
            os.chown(draft, self._ids.base, self._ids.base)
            script = f"mkfs.erofs --quiet {qemu.IMAGE_DISK} /source && sync {qemu.IMAGE_DISK}"
            attachments = Attachment(rootfs, "/source", True), Attachment(draft, "/image", False)
            await self._run_in_jail(toolchain, attachments, ["sh", "-c", script])
            draft.chmod(0o755)
            sync_directory(draft)
            draft.replace(disks.image_directory(rootfs))

    def _existing_setup(self) -> Setup | None:
        cache = self._cache
        if not (toolchain := cache.toolchain()) or cache.trials.is_unfinished():
            return None
        boot_files, counter_khz = self._boot_files(toolchain), cache.counter_khz()
        verdict = cache.trials.verdict(toolchain.root.name)
        if counter_khz and verdict and cache.has(boot_files.source):
            return Setup(toolchain, boot_files, counter_khz, verdict)
        return None

    def _boot_files(self, toolchain: Toolchain) -> Attachment:
        place = self._cache.place("boot", toolchain.root.name, self._guest_version)
        return Attachment(place, "/boot-files", True)

    async def _try_kvm(self, toolchain: Toolchain, boot_files: Attachment) -> kvm.Verdict:
        """Boot a machine with KVM. If that works, save another and restore it."""
        hardware = qemu.Hardware("kvm", 0, min(2, len(os.sched_getaffinity(0))), 256)

        async def check(start: qemu.Start, *template: Attachment) -> None:
            async with (
                answering_within(TRIAL_TIMEOUT_S),
                self._diskless(toolchain, [boot_files, *template], hardware, start) as machine,
            ):
                # A machine can answer although its timers are dead.
                await machine.control.ask("sleep")

        try:
            await check("cold")
        except UnavailableError as error:
            return kvm.Verdict(why_emulated=f"A trial boot with KVM failed. {error.message}")
        try:
            async with scratch_directory(self._cache.work) as draft:
                async with answering_within(TRIAL_TIMEOUT_S):
                    await self._save_template(toolchain, boot_files, hardware, draft)
                await check("restored", Attachment(draft, qemu.SAVED, True))
        except UnavailableError as error:
            return kvm.Verdict(why_cold=f"A trial with KVM restored no template. {error.message}")
        return kvm.Verdict()

    async def _save_template(
        self, toolchain: Toolchain, boot_files: Attachment, hardware: qemu.Hardware, draft: Path
    ) -> None:
        os.chown(draft, self._ids.base + QEMU_ID, self._ids.base + QEMU_ID)
        attachments = [boot_files, Attachment(draft, qemu.SAVED, False)]
        async with self._diskless(toolchain, attachments, hardware, "to save") as machine:
            await machine.save()

    @contextlib.asynccontextmanager
    async def _diskless(
        self,
        toolchain: Toolchain,
        attachments: Sequence[Attachment],
        hardware: qemu.Hardware,
        start: qemu.Start,
    ) -> AsyncIterator[QemuProcess]:
        name = new_id("diskless")
        async with new_jail(self._containers, name, toolchain, attachments, hardware) as jail:
            machine = await QemuProcess.start(jail, hardware, start, diskless=True)
            with contextlib.closing(machine):
                yield machine
            await jail.destroy()

    async def _run_in_jail(
        self, toolchain: Toolchain, attachments: Sequence[Attachment], argv: Sequence[str]
    ) -> str:
        async with new_jail(self._containers, new_id("tool"), toolchain, attachments) as jail:
            output = await run_tool(jail, argv, ROOT)
            await jail.destroy()
        return output
