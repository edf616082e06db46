"""`Host` is how control starts, finds and ends sessions on this machine, and fills volumes.

It takes sessions, volumes and images by name, so control never builds a path to a sandbox's files.
Control also uses objects directly: the host's `images`, `volumes`, `network` and `envelope`, each
`Instance` that the host returns, and each instance's `Guest`.
"""

import asyncio
import contextlib
import logging
import os
import resource
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

from pinfold.host.cancellation import uninterrupted
from pinfold.host.cgroups.envelope import CapacityOptions, Envelope
from pinfold.host.cgroups.gateway import GatewayCgroup
from pinfold.host.cgroups.killer import HogKiller, Kill
from pinfold.host.cgroups.tree import CgroupTree
from pinfold.host.dumps.encryption import DamagedDumpError, DumpKey, decrypt_dump, encrypt_dump
from pinfold.host.dumps.tmpfs import Dump
from pinfold.host.engines.container.engine import ContainerEngine
from pinfold.host.engines.container.pausing.engine import ContainerPausing
from pinfold.host.engines.container.staging import DRIVE_PATH as DRIVE_PATH
from pinfold.host.engines.container.staging import DRIVE_ROOT, STAGING
from pinfold.host.engines.contract import Attachment, EmptyContainer, Instance, Plan
from pinfold.host.engines.microvm.disks import session_disk_bytes, volume_limit
from pinfold.host.engines.microvm.engine import MicrovmEngine, MicrovmOptions
from pinfold.host.engines.pausing import Pausing, RestoreError
from pinfold.host.guest.files import Files
from pinfold.host.guest.link import Guest
from pinfold.host.ids import IdRange, claim_id_range
from pinfold.host.images.jobs.scrub import Traces
from pinfold.host.images.store import ImageStore
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import read_small
from pinfold.host.network import HOST_ALIAS, Network, NetworkOptions, Summary
from pinfold.host.ssh.installation import OpenSsh
from pinfold.host.storage import Storage
from pinfold.host.storage.drivers import open_storage
from pinfold.host.threads import in_thread
from pinfold.host.trees.archive import export_tree, import_tree
from pinfold.host.trees.build_context import ContextEntry, read_listing, update_context
from pinfold.host.trees.copy import keep_paths
from pinfold.host.trees.diff import diff_trees, trees_are_identical
from pinfold.host.worker import Worker
from pinfold.model.egress.policy import Mirror
from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError, UnavailableError
from pinfold.model.machine.engines import EngineName, MicrovmReport, Renewal
from pinfold.model.machine.execution import ROOT, Identity, Resources
from pinfold.model.machine.image_config import ImageConfig
from pinfold.model.machine.images import Image, Progress
from pinfold.model.machine.storage import DriverSetting, TreeDiff
from pinfold.model.records import Mount, new_id
from pinfold.model.units import MIB

log = logging.getLogger(__name__)

_IN_WORKER = [
    "pinfold.host.engines.container.launcher",
    "pinfold.host.engines.container.mounts",
    "pinfold.host.network.wiring",
]
AnyInstance = TypeVar("AnyInstance", bound=Instance)
VolumeKind = Literal["drive", "layer"]
TREES: dict[VolumeKind, str] = {"drive": "files", "layer": "upper"}
"""The directory of a volume that holds its files. Sandboxes can neither see nor replace it."""


@dataclass(frozen=True, slots=True)
class HostOptions:
    """These are the settings from config.toml that concern the machine."""

    storage_driver: DriverSetting
    reserve_bytes: int
    image_cache: Path
    max_image_bytes: int
    insecure_registries: Sequence[str]
    mirrors: Sequence[Mirror]
    cgroup_parent: Path | None
    capacity: CapacityOptions
    network: NetworkOptions
    microvm: MicrovmOptions


def isolate_process() -> None:
    """Enter a new mount namespace, and set the umask and file limit. Call it before any thread.

    The machine's mount table then never shows this process's mounts, and they vanish when the
    process exits, however it dies.
    """
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)
    os.umask(0o022)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _as_seen_from_here(mirror: Mirror) -> Mirror:
    """Undo the rewriting of a loopback mirror's URL for sandboxes."""
    return replace(mirror, url=mirror.url.replace(f"//{HOST_ALIAS}", "//localhost", 1))


@dataclass(frozen=True, slots=True)
class Host:
    """A host is one home's share of this machine, with its engines, images, volumes and network."""

    images: ImageStore
    volumes: Storage
    network: Network
    envelope: Envelope
    openssh: OpenSsh
    _hog_killer: HogKiller
    _containers: ContainerEngine
    _machines: MicrovmEngine
    container_pausing: ContainerPausing
    _worker: Worker
    _ids: IdRange

    @classmethod
    async def open(
        cls, home: Path, options: HostOptions, on_kill: Callable[[Kill], None]
    ) -> "Host":
        """Take over a home. `on_kill` is called before each kill that relieves a shortage."""
        ids = claim_id_range(home)
        run = home / "run"
        run.mkdir(mode=0o700, exist_ok=True)
        cgroups = CgroupTree(home, run / "cgroups.json", options.cgroup_parent)
        async with contextlib.AsyncExitStack() as undo:
            undo.callback(cgroups.close)
            envelope = Envelope(cgroups.roots, options.capacity, cgroups.uncharged)
            # This starts before adoption, since a guest that waits for memory cannot answer.
            hog_killer = HogKiller(cgroups, envelope, on_kill)
            undo.callback(hog_killer.close)
            worker = Worker(_IN_WORKER)
            undo.push_async_callback(worker.close)
            # The network opens first, so that the gateway starts while the rest does.
            gateway = GatewayCgroup(cgroups.gateway, envelope.gateway_memory)
            network = await Network.open(
                run / "network", ids, options.network, gateway, cgroups.uncharged, worker
            )
            undo.push_async_callback(network.close)
            containers = ContainerEngine(run / "guests", ids, cgroups, envelope, worker)
            images = ImageStore(
                home / "images",
                ids,
                cache=options.image_cache,
                max_bytes=options.max_image_bytes,
                spare_bytes=options.reserve_bytes,
                insecure_registries=options.insecure_registries,
                mirrors=[_as_seen_from_here(each) for each in options.mirrors],
            )
            machines = MicrovmEngine(
                containers,
                ids,
                options.microvm,
                cgroups.uncharged,
                cache=options.image_cache,
                work=images.work,
            )
            volumes = await open_storage(
                home / "volumes", driver=options.storage_driver, reserve_bytes=options.reserve_bytes
            )
            undo.pop_all()
        openssh = OpenSsh(options.image_cache)
        return cls(
            images,
            volumes,
            network,
            envelope,
            openssh,
            hog_killer,
            containers,
            machines,
            ContainerPausing(containers, cache=options.image_cache),
            worker,
            ids,
        )

    async def close(self) -> None:
        await self.network.close()
        await self._machines.close()
        await self._worker.close()
        self._hog_killer.close()
        self._containers.close()
        await self.volumes.close()

    def microvm_report(self) -> MicrovmReport:
        return self._machines.report()

    async def prepare_microvm(
        self, image: str, resources: Resources, progress: Progress, renewal: Renewal
    ) -> None:
        await self._machines.prepare(self.images.rootfs(image), resources, progress, renewal)

    @staticmethod
    def layer_limit(engine: EngineName, disk_bytes: int) -> int:
        """Return the limit for the volume of a session whose files may take `disk_bytes`."""
        return volume_limit(disk_bytes) if engine == "microvm" else disk_bytes

    async def boot_empty_container(
        self, name: str, resources: Resources, *, pausable: bool = False
    ) -> EmptyContainer:
        """Do the part of a container's boot that needs no image and no volume."""
        container = await self._containers.boot_empty(name, resources, pausable=pausable)
        return await self._connected(name, container)

    async def boot(
        self,
        name: str,
        *,
        image: str,
        volume: str,
        engine: EngineName,
        resources: Resources,
        mounts: Sequence[Mount] = (),
        container: EmptyContainer | None = None,
        build_hostname: str | None = None,
        pausable: bool = False,
    ) -> Instance:
        """Boot an unbound instance, whose network leads nowhere until it is configured.

        If `container` is given, it is used instead of a new one, and must have been booted as
        `name`. A failure destroys the instance, even a given container. `Plan` explains
        `build_hostname`.
        """
        drives, layer = self._attachments(mounts), self._tree(volume, "layer")
        plan = Plan(self.images.rootfs(image), layer, resources, drives, build_hostname, pausable)
        if engine == "microvm":
            return await self._connected(name, await self._machines.boot(name, plan))
        container = container or await self.boot_empty_container(name, resources, pausable=pausable)
        try:
            await container.take_root(plan)
        except BaseException:
            await self.destroy(name, container)
            raise
        return container

    def pausing(self, engine: EngineName) -> Pausing:
        return self._machines.pausing if engine == "microvm" else self.container_pausing

    async def restore(
        self,
        name: str,
        dump: Dump,
        *,
        image: str,
        volume: str,
        engine: EngineName,
        resources: Resources,
        mounts: Sequence[Mount],
        hostname: str,
        configure_network: Callable[[], Awaitable[None]],
    ) -> Instance:
        """Return a bound instance in which a dump's processes run on. See `Pausing.restore`."""

        async def connect(pid: int) -> None:
            await self.network.attach(name, pid)
            await configure_network()

        drives, layer = self._attachments(mounts), self._tree(volume, "layer")
        plan = Plan(self.images.rootfs(image), layer, resources, drives, pausable=True)
        try:
            await in_thread(self.network.load_names, name, dump.names)
            return await self.pausing(engine).restore(name, plan, dump.processes, hostname, connect)
        except BaseException:
            await self.network.detach(name)
            raise

    @staticmethod
    async def new_dump(most_bytes: int) -> Dump:
        return await in_thread(Dump.mount, STAGING / "dumps" / new_id("dump"), most_bytes)

    async def store_dump(self, dump: Dump, volume: str, key: DumpKey) -> None:
        """Create a sealed volume that holds a dump encrypted."""
        await self.volumes.create(volume, limit_bytes=2 * dump.size_bytes() + 64 * MIB)
        await encrypt_dump(dump.root, self.volumes.path(volume), key)
        await self.volumes.seal(volume)

    async def load_dump(self, dump: Dump, volume: str, key: DumpKey) -> None:
        """Fill a new dump from a volume that `store_dump` made."""
        try:
            await decrypt_dump(self.volumes.path(volume), dump.root, key)
        except (DamagedDumpError, NotFoundError) as error:
            raise RestoreError("The saved memory is damaged.") from error

    @contextlib.asynccontextmanager
    async def drive_container(
        self, volume: str, resources: Resources, *, writable: bool
    ) -> AsyncIterator[Guest]:
        """Yield the guest of a container with a drive's volume at `DRIVE_PATH`, and nothing else.

        It is never bound, so it takes file calls and runs no command.
        """
        container = await self._containers.boot_empty(new_id("sbx"), resources)
        try:
            await container.take_read_only_root(DRIVE_ROOT)
            await container.attach([Attachment(self._tree(volume), DRIVE_PATH, not writable)])
            yield container.guest
        finally:
            container.kill()
            await uninterrupted(container.destroy())

    async def adopt(self, wanted: Mapping[str, EngineName]) -> dict[str, Instance]:
        """Return those of the named instances that still run, and destroy every other."""
        running = await self._containers.adopt(set(wanted))
        jails = [name for name in running if wanted[name] == "microvm"]
        found = await asyncio.gather(*(self._machines.adopt(n, running.pop(n)) for n in jails))
        adopted: dict[str, Instance] = {**running}
        adopted |= {name: each for name, each in zip(jails, found, strict=True) if each}
        await self.network.retain(set(adopted))
        for name, instance in adopted.items():
            try:
                await self.network.attach(name, instance.pid)
            except UnavailableError as error:
                log.warning("session %s is without a network: %s", name, error)
        return adopted

    async def destroy(self, name: str, instance: Instance) -> Summary:
        """Destroy an instance, and return the log and totals of its network traffic."""
        try:
            traffic = await self.network.detach(name)
        finally:
            await instance.destroy()
        return traffic

    async def kill(self, name: str, instance: Instance) -> Summary:
        """Kill an instance without saving or waiting. Call the instance's `destroy` later."""
        instance.kill()
        return await self.network.detach(name)

    async def balance_processors(self) -> None:
        await self._containers.affinities.balance()

    @staticmethod
    def has_idle_cpu() -> bool:
        """Say whether a processor would be idle right now if the caller slept."""
        runnable = int(read_small("/proc/loadavg").split()[3].partition(b"/")[0])
        return runnable <= len(os.sched_getaffinity(0))

    async def create_volume(self, volume: str, kind: VolumeKind, *, limit_bytes: int) -> None:
        await self.volumes.create(volume, limit_bytes=limit_bytes)
        await in_thread(self._make_tree, volume, kind)

    async def seal_volume(self, volume: str, kind: VolumeKind) -> None:
        """Sync and seal a volume. Raises NotFoundError if a crash of the machine lost it."""
        if not self._tree(volume, kind).is_dir():
            if volume not in self.volumes.volumes():
                raise NotFoundError(f"There is no volume {volume}.")
            self._make_tree(volume, kind)
        await self.volumes.seal(volume)

    def export_volume(self, volume: str, kind: VolumeKind) -> AsyncGenerator[bytes]:
        return export_tree(self._tree(volume, kind), self._ids, layer=kind == "layer")

    async def import_volume(
        self, volume: str, kind: VolumeKind, source: AsyncIterable[bytes], max_bytes: int
    ) -> None:
        """Create a writable volume from an archive that `export_volume` wrote."""
        await self.create_volume(volume, kind, limit_bytes=max_bytes)
        tree = self._tree(volume, kind)
        await import_tree(tree, self._ids, source, layer=kind == "layer", max_bytes=max_bytes)

    async def derive_image(
        self, base: str, config: ImageConfig, change: str | None, volume: str | None, traces: Traces
    ) -> Image:
        """Add an image of a container's layer. See `ImageStore.derive`."""
        upper = self._tree(volume, "layer") if volume else None
        return await self.images.derive(base, config, change, upper, traces)

    def disk_bytes(self, volume: str) -> int:
        """Return the size of the disk in a microVM's volume."""
        return session_disk_bytes(self._tree(volume, "layer"))

    async def unpack_disk(self, image: str, disk: str, resources: Resources, volume: str) -> None:
        """Create `volume` as a container's layer, from a microVM's writable volume `disk`.

        A throwaway machine reads the disk, and runs none of its programs. It boots as for a build,
        so that it adds nothing to the files.
        """
        name = new_id("sbx")
        machine = await self.boot(
            name,
            image=image,
            volume=disk,
            engine="microvm",
            resources=resources,
            build_hostname="disk",
        )
        try:
            async with contextlib.aclosing(Files(machine.guest, ROOT).pack_layer()) as archive:
                await self.import_volume(volume, "layer", archive, self.images.max_bytes)
        finally:
            machine.kill()
            await uninterrupted(self.destroy(name, machine))

    async def update_context(
        self, volume: str, changes: AsyncIterable[bytes], max_bytes: int
    ) -> None:
        """Apply a client's changes to the context in a writable volume of the kind "drive"."""
        await update_context(self._tree(volume), self._ids, changes, max_bytes=max_bytes)

    async def context_listing(self, volume: str) -> dict[str, ContextEntry]:
        return await in_thread(read_listing, self._tree(volume))

    async def attach(
        self, instance: Instance, mounts: Sequence[Mount], *, user: str, claim: bool = True
    ) -> None:
        """Mount drives. With `claim`, `user` gets each writable one that no other account owns."""
        as_root = Files(instance.guest, ROOT)
        for mount in mounts:
            try:
                # Try as the user first, so that a parent such as ~/.cache is theirs.
                await Files(instance.guest, Identity(user)).mkdir(mount.path, parents=True)
            except InvalidRequestError:
                await as_root.mkdir(mount.path, parents=True)
        await instance.attach(self._attachments(mounts))
        for mount in mounts:
            if claim and mount.lease:
                await as_root.claim(mount.path, user=user)

    async def diff(self, old: str | None, new: str, limit: int) -> TreeDiff:
        """List the paths that differ between two sealed volumes of a drive."""
        before = self._tree(old) if old else None
        diverged = await self.volumes.divergence(old, new) if old else None
        return await diff_trees(before, self._tree(new), limit=limit, diverged=diverged)

    async def are_identical(self, old: str, new: str, paths: Sequence[str] | None) -> bool:
        """Say whether two sealed volumes of a drive, or just `paths` in them, are the same.

        Volumes that cannot be compared count as different, so that the caller keeps both.
        """
        with contextlib.suppress(OSError, PinfoldError):
            diverged = await self.volumes.divergence(old, new)
            before, after = self._tree(old), self._tree(new)
            return await trees_are_identical(before, after, paths, diverged=diverged)
        return False

    async def keep_paths(self, source: str, target: str, paths: Sequence[str]) -> None:
        """Replace `paths` in the volume `target` with those of `source`, deleting any it lacks."""
        await keep_paths(self._tree(source), self._tree(target), paths)

    async def _connected(self, name: str, instance: AnyInstance) -> AnyInstance:
        try:
            await self.network.attach(name, instance.pid)
        except BaseException:
            await self.destroy(name, instance)
            raise
        return instance

    def _attachments(self, mounts: Sequence[Mount]) -> list[Attachment]:
        return [Attachment(self._tree(m.volume), m.path, not m.lease) for m in mounts]

    def _make_tree(self, volume: str, kind: VolumeKind) -> None:
        self._tree(volume, kind).mkdir(mode=0o755)
        os.chown(self._tree(volume, kind), self._ids.base, self._ids.base)

    def _tree(self, volume: str, kind: VolumeKind = "drive") -> Path:
        return self.volumes.path(volume) / TREES[kind]
