"""Making what a machine starts from, once: the toolchain, the probe, templates and image disks."""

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
from pinfold.host.engines.microvm.machine import Machine
from pinfold.host.engines.microvm.toolchain import (
    QEMU_ID,
    Toolchain,
    build_toolchain,
    remove_retired,
)
from pinfold.host.ids import IdRange
from pinfold.model.errors import UnavailableError
from pinfold.model.execution import ROOT, Resources
from pinfold.model.images import Progress
from pinfold.model.records import new_id

log = logging.getLogger(__name__)

_KVM_PATIENCE_S = 10
"""A boot with KVM takes under a second. Where it is nested, /dev/kvm may open and guests hang."""


@dataclass(frozen=True, slots=True)
class Kit:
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
    """A machine that has booted with no disks and no network, and has run nothing else."""

    files: Attachment
    inode: int
    """Tells it from the one that replaces it."""


class Workshop:
    def __init__(self, containers: ContainerEngine, cache: Cache, ids: IdRange, work: Path) -> None:
        self._containers = containers
        self._cache = cache
        self._ids = ids
        self._work = work
        self._guest_version = hashlib.sha256(build_initramfs(STAGED_GUEST, ())).hexdigest()
        self._packing = asyncio.Lock()

    async def kit(self, progress: Progress, *, rebuild: bool = False, probe: bool = False) -> Kit:
        """`rebuild` fetches current packages, and `probe` tries KVM again."""
        if platform.machine() != "x86_64":
            raise UnavailableError("The microvm engine needs an x86-64 host.")
        cache = self._cache
        if not (rebuild or probe) and (toolchain := cache.toolchain()):
            boot_files, found = self._boot_files(toolchain), cache.probe(toolchain)
            if found and cache.has(boot_files.source):
                return Kit(toolchain, boot_files, found)
        async with cache.locked(progress):
            if rebuild or not (toolchain := cache.toolchain()):
                toolchain = await build_toolchain(cache.directory, cache.work, progress)
            await remove_retired(cache.directory)
            if not cache.has((boot_files := self._boot_files(toolchain)).source):
                async with cache.making(boot_files.source) as draft:
                    content = build_initramfs(STAGED_GUEST, toolchain.early_modules())
                    (draft / "initramfs").write_bytes(content)
            if probe or not (found := cache.probe(toolchain)):
                counter = await self._errand(toolchain, (), ["/dev/pinfold-guest", "counter"])
                why = await self._try_kvm(toolchain, boot_files, progress)
                found = cache.keep_probe(toolchain, why, int(counter))
        return Kit(toolchain, boot_files, found)

    async def template(
        self, kit: Kit, hardware: qemu.Hardware, progress: Progress, damaged: Template | None = None
    ) -> Template:
        """Another than `damaged`."""
        command = qemu.qemu_command(hardware, "restored")
        place = self._cache.place("template", kit.probe, kit.boot_files.source.name, command)

        def present() -> Template:
            return Template(Attachment(place, "/template", True), place.stat().st_ino)

        def is_usable() -> bool:
            return self._cache.has(place) and present() != damaged

        if not is_usable():
            async with self._cache.locked(progress):
                if not is_usable():
                    progress("Booting a blank machine, for sessions to start from")
                    await self._save_template(kit, hardware, place)
        return present()

    async def image(self, kit: Kit, rootfs: Path, progress: Progress) -> Attachment:
        async def errand(places: Sequence[Attachment], argv: Sequence[str]) -> None:
            await self._errand(kit.toolchain, places, argv)

        if not (place := disks.image_directory(rootfs)).exists():
            async with self._packing:
                if not place.exists():
                    progress("Packing the image as a disk")
                    await disks.pack_image(rootfs, self._work, self._ids.base, errand)
        return Attachment(place, "/image", True)

    def _boot_files(self, toolchain: Toolchain) -> Attachment:
        place = self._cache.place("boot", toolchain.root.name, self._guest_version)
        return Attachment(place, "/boot-files", True)

    async def _try_kvm(
        self, toolchain: Toolchain, boot_files: Attachment, progress: Progress
    ) -> str | None:
        """Why it cannot be used."""
        if not self._cache.allow_kvm:
            return "engine.kvm is false in config.toml."
        progress("Trying KVM")
        if not KVM.exists():
            return f"There is no {KVM}."
        try:
            hardware = qemu.Hardware("kvm", 0, 1, 256)
            async with self._blank(toolchain, [boot_files], hardware, "cold", _KVM_PATIENCE_S):
                return None
        except UnavailableError as error:
            return f"A trial boot with KVM failed. {error.message}"

    async def _save_template(self, kit: Kit, hardware: qemu.Hardware, place: Path) -> None:
        async with self._cache.making(place) as draft:
            os.chown(draft, self._ids.base + QEMU_ID, self._ids.base + QEMU_ID)
            places = [kit.boot_files, Attachment(draft, "/template", False)]
            async with self._blank(kit.toolchain, places, hardware, "to save") as machine:
                await machine.save()
        log.info("saved a template for %s", hardware)

    @contextlib.asynccontextmanager
    async def _blank(
        self,
        toolchain: Toolchain,
        places: Sequence[Attachment],
        hardware: qemu.Hardware,
        start: qemu.Start,
        timeout_s: float | None = None,
    ) -> AsyncIterator[Machine]:
        async with new_jail(
            self._containers,
            new_id("blank"),
            toolchain,
            places,
            cpus=hardware.cpus,
            memory_mib=hardware.memory_mib,
            kvm=hardware.accelerator == "kvm",
        ) as jail:
            machine = await Machine.start(jail, hardware, start, blank=True, timeout_s=timeout_s)
            with contextlib.closing(machine):
                yield machine
            await jail.destroy()

    async def _errand(
        self, toolchain: Toolchain, places: Sequence[Attachment], argv: Sequence[str]
    ) -> str:
        name = new_id("tool")
        async with new_jail(
            self._containers, name, toolchain, places, cpus=1, memory_mib=2048
        ) as jail:
            output = await run_tool(jail, argv, ROOT)
            await jail.destroy()
        return output
