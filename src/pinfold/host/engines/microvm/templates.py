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
from pinfold.host.engines.container.staging import KVM, STAGED_GUEST
from pinfold.host.engines.contract import Attachment
from pinfold.host.engines.microvm import disks, qemu
from pinfold.host.engines.microvm.cache import Cache, Probe
from pinfold.host.engines.microvm.initramfs import build_initramfs
from pinfold.host.engines.microvm.jail import new_jail, run_tool
from pinfold.host.engines.microvm.process import QemuProcess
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
from pinfold.model.machine.execution import ROOT, Resources
from pinfold.model.machine.images import Progress
from pinfold.model.records import new_id

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Setup:
    """Holds what every microVM boot needs: the toolchain, the initramfs and the KVM probe."""

    toolchain: Toolchain
    boot_files: Attachment
    probe: Probe

    def hardware(self, resources: Resources) -> qemu.Hardware:
        return qemu.Hardware(
            "emulation" if self.probe.why_emulated else "kvm",
            self.probe.counter_khz,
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
        self._guest_version = hashlib.sha256(build_initramfs(STAGED_GUEST, ())).hexdigest()
        self._packing = asyncio.Lock()

    async def setup(
        self, progress: Progress, *, rebuild: bool = False, probe: bool = False
    ) -> Setup:
        """Find or build the set-up. `rebuild` fetches new packages, and `probe` retries KVM."""
        if platform.machine() != "x86_64":
            raise UnavailableError("The microvm engine needs an x86-64 host.")
        cache = self._cache
        if not (rebuild or probe) and (toolchain := cache.toolchain()):
            boot_files, found = self._boot_files(toolchain), cache.probe(toolchain)
            if found and cache.has(boot_files.source):
                return Setup(toolchain, boot_files, found)
        async with cache.locked(progress):
            if rebuild or not (toolchain := cache.toolchain()):
                toolchain = await build_toolchain(cache.directory, cache.work, progress)
            await remove_retired(cache.directory)
            if not cache.has((boot_files := self._boot_files(toolchain)).source):
                async with cache.making(boot_files.source) as draft:
                    content = build_initramfs(STAGED_GUEST, toolchain.early_modules())
                    (draft / "initramfs").write_bytes(content)
            if probe or not (found := cache.probe(toolchain)):
                counter = await self._run_in_jail(toolchain, (), ["/dev/pinfold-guest", "counter"])
                why = await self._try_kvm(toolchain, boot_files, progress)
                found = cache.keep_probe(toolchain, why, int(counter))
        return Setup(toolchain, boot_files, found)

    async def template(
        self,
        setup: Setup,
        hardware: qemu.Hardware,
        progress: Progress,
        damaged: Template | None = None,
    ) -> Template:
        """Find or build the template for this hardware, replacing it if it is `damaged`."""
        command = qemu.qemu_command(hardware, "restored")
        place = self._cache.place("template", setup.probe, setup.boot_files.source.name, command)

        def present() -> Template:
            return Template(Attachment(place, "/template", True), place.stat().st_ino)

        def is_usable() -> bool:
            return self._cache.has(place) and present() != damaged

        if not is_usable():
            async with self._cache.locked(progress):
                if not is_usable():
                    progress("Booting a diskless machine, for sessions to start from")
                    await self._save_template(setup, hardware, place)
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

    def _boot_files(self, toolchain: Toolchain) -> Attachment:
        place = self._cache.place("boot", toolchain.root.name, self._guest_version)
        return Attachment(place, "/boot-files", True)

    async def _try_kvm(
        self, toolchain: Toolchain, boot_files: Attachment, progress: Progress
    ) -> str | None:
        """Try a boot with KVM. Return why it cannot be used, or None if it can."""
        if not self._cache.allow_kvm:
            return "engine.kvm is false in config.toml."
        progress("Trying KVM")
        if not KVM.exists():
            return f"There is no {KVM}."
        try:
            hardware = qemu.Hardware("kvm", 0, 1, 256)
            async with self._diskless(toolchain, [boot_files], hardware, "kvm trial"):
                return None
        except UnavailableError as error:
            return f"A trial boot with KVM failed. {error.message}"

    async def _save_template(self, setup: Setup, hardware: qemu.Hardware, place: Path) -> None:
        async with self._cache.making(place) as draft:
            os.chown(draft, self._ids.base + QEMU_ID, self._ids.base + QEMU_ID)
            attachments = [setup.boot_files, Attachment(draft, "/template", False)]
            async with self._diskless(setup.toolchain, attachments, hardware, "to save") as machine:
                await machine.save()
        log.info("saved a template for %s", hardware)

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
            with contextlib.closing(await QemuProcess.start(jail, hardware, start)) as machine:
                yield machine
            await jail.destroy()

    async def _run_in_jail(
        self, toolchain: Toolchain, attachments: Sequence[Attachment], argv: Sequence[str]
    ) -> str:
        async with new_jail(self._containers, new_id("tool"), toolchain, attachments) as jail:
            output = await run_tool(jail, argv, ROOT)
            await jail.destroy()
        return output
