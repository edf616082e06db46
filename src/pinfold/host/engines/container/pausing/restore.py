"""Restores a container, and confines it as the launcher would before any of its code runs."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from pinfold.host.cancellation import uninterrupted
from pinfold.host.engines.container import mounts, parking, seccomp, spec, staging
from pinfold.host.engines.container.engine import ContainerEngine
from pinfold.host.engines.container.instance import Container
from pinfold.host.engines.container.pausing import (
    cgroups,
    descriptors,
    host_mounts,
    manifest,
    survey,
)
from pinfold.host.engines.container.pausing.criu import Criu, CriuError, Job, running, take_steps
from pinfold.host.engines.container.spec import Step
from pinfold.host.engines.contract import Attachment, Plan
from pinfold.host.engines.pausing import RestoreError
from pinfold.host.linux.files import closing_fd
from pinfold.host.threads import in_thread
from pinfold.model.errors import UnavailableError

_ROOT = "/mnt/root"
_STAGES = ("pre-restore", "setup-namespaces", "post-setup-namespaces", "post-restore", "pre-resume")
_LONGEST_CAUSE = 300


class Restore:
    """Takes one dump through one restore."""

    def __init__(self, engine: ContainerEngine, name: str, plan: Plan, dump: Path) -> None:
        self._engine = engine
        self._plan = plan
        self._dump = dump
        self._cgroup = engine.cgroups.session(name)
        self._container = engine.container(name, self._cgroup)
        self._manifest = manifest.Manifest.read(dump)

    async def run(
        self, toolchain: Path, hostname: str, connect: Callable[[int], Awaitable[None]]
    ) -> Container:
        """Implement `Pausing.restore`."""
        await in_thread(self._refuse_what_has_changed)
        try:
            await in_thread(self._engine.mend_cgroups)
            await take_steps(cgroups.make(self._cgroup, self._manifest.cgroups, self._engine.ids))
            async with running(self._job(toolchain)) as criu:
                await self._follow(criu, hostname, connect)
            self._cgroup.thaw_commands()
        except BaseException as error:
            await uninterrupted(self._destroy())
            # A gateway or a worker that is unavailable may be back for another try.
            if isinstance(error, CriuError | OSError):
                raise RestoreError(str(error)[:_LONGEST_CAUSE]) from error
            raise
        return self._container

    async def _follow(
        self, criu: Criu, hostname: str, connect: Callable[[int], Awaitable[None]]
    ) -> None:
        try:
            with closing_fd(await self._rebuild(criu, connect)) as referrals:
                await self._confine(criu, hostname)
                await criu.finish()
                try:
                    await parking.unpark(self._container, referrals, hostname)
                except UnavailableError as error:
                    raise RestoreError("the sandbox's first process did not go on") from error
        except BaseException:
            # Otherwise criu's death would let go of the processes that it has restored.
            self._cgroup.kill_all()
            raise

    def _refuse_what_has_changed(self) -> None:
        saved = self._manifest
        for what, now in manifest.describe_machine(self._engine.ids, self._cgroup).items():
            if saved.machine.get(what) != now:
                raise RestoreError(f"they were saved with another {what}")
        if not self._has_todays_guards():
            raise RestoreError("they were confined in another way than this version requires")
        if saved.drives != {each.path: each.read_only for each in self._plan.drives}:
            raise RestoreError("they were saved with other drives, or drives at other paths")
        for path, stamp in saved.open_drive_files.items():
            under = (each for each in self._plan.drives if path.startswith(f"{each.path}/"))
            drive = max(under, key=lambda each: len(each.path))
            if _stamp(drive.source, os.path.relpath(path, drive.path)) != stamp:
                raise RestoreError(f"{path!r}, which a process has open, has changed")

    def _has_todays_guards(self) -> bool:
        """Say whether the guards that come from the dump are those that a launch would set up."""
        saved, covered = self._manifest, (f"/{each}" for each in spec.covered_paths())
        return (
            seccomp.is_pausable_filter(bytes.fromhex(saved.filter))
            and saved.capabilities == spec.capability_bits()
            and all(each in saved.mount_flags for each in covered if os.path.exists(each))
        )

    def _job(self, toolchain: Path) -> Job:
        saved, base = self._manifest, self._engine.ids.base
        # The first process opens images as the host's root with no power, then as the container's.
        for path in (self._dump, *self._dump.iterdir()):
            os.chown(path, 0, base)
            path.chmod(0o750 if path == self._dump else 0o640)
        arguments = [
            *("restore", "--root", _ROOT, "--restore-detached"),
            *(f"--external=mnt[{index}]:/mnt/{index}" for index in range(len(saved.mounts))),
            *cgroups.arguments(self._cgroup, dumping=False),
        ]
        own = self._engine.cgroups.session(self._cgroup.name + parking.CRIU_SUFFIX)
        room = sum(saved.sizes.values())
        steps = [*cgroups.show_to_criu(self._cgroup), *self._host_mounts()]
        return Job(toolchain, own, self._dump, room, steps, arguments, _STAGES)

    def _host_mounts(self) -> Iterator[Step]:
        """Provide the launcher's mounts in criu's /mnt, and mount points for the files."""
        yield "make_read_only", "dump"
        yield "mkdir", f".{_ROOT}"
        sources = host_mounts.sources(self._cgroup)
        for index, point in enumerate(self._manifest.mounts):
            place = f"mnt/{index}"
            if point in self._manifest.drives:
                yield "mkdir", place
            elif point != host_mounts.GUEST:
                if point not in sources:
                    raise RestoreError("another version of Pinfold saved them")
                yield "mkdir" if os.path.isdir(sources[point]) else "mkfile", place
                yield "bind", sources[point], place
                if self._manifest.mount_flags[point].startswith("ro"):
                    yield "make_read_only", place

    async def _rebuild(self, criu: Criu, connect: Callable[[int], Awaitable[None]]) -> int:
        """Take criu to where the first process will fork, and return its seccomp listener."""
        await criu.reach("pre-restore")
        await self._provide_files(criu)
        pid = await criu.reach("setup-namespaces")
        self._container.restored(int(pid))
        criu.reap_later(int(pid))
        ids, limits = (
            self._engine.ids,
            cgroups.enter_and_limit(self._cgroup, pid, self._plan.resources),
        )
        await take_steps([*limits, ("chdir", "/"), ("enter", pid), *spec.network_settings(ids)])
        await in_thread(cgroups.limit_added, self._cgroup, self._manifest.cgroups, ids)
        await connect(int(pid))
        await criu.reach("post-setup-namespaces")
        staging.stage_pausable_filters()
        steps = [("load_referrals", str(staging.REFERRAL_FILTER)), ("refer_calls_of", pid)]
        return (await take_steps(steps))[0]

    async def _provide_files(self, criu: Criu) -> None:
        worker, ids, points = self._engine.worker, self._engine.ids, self._manifest.mounts
        namespace = f"/proc/{criu.supervisor.pid}/ns/mnt"
        await worker.call(mounts.mount_overlay_for_restore, namespace, self._plan, ids, _ROOT)
        if drives := [
            Attachment(each.source, f"/mnt/{points.index(each.path)}", each.read_only)
            for each in self._plan.drives
        ]:
            await worker.call(mounts.attach, namespace, drives)
        program = self._guest_program(criu)
        program.write_bytes((self._dump / manifest.GUEST_PROGRAM).read_bytes())
        program.chmod(0o711)
        # criu reads it as the container's root, which must not be able to afterwards.
        os.chown(program, ids.base, ids.base)

    def _guest_program(self, criu: Criu) -> Path:
        index = self._manifest.mounts.index(host_mounts.GUEST)
        return Path(f"/proc/{criu.supervisor.pid}/root/mnt/{index}")

    async def _confine(self, criu: Criu, hostname: str) -> None:
        """Add what criu does not restore, and freeze the commands before criu lets go of them."""
        container, saved = self._container, self._manifest
        pid = await criu.reach("post-restore")
        os.chown(self._guest_program(criu), 0, 0)
        await in_thread(cgroups.return_guest, self._cgroup)
        container.fit_shm(self._plan.resources)
        names = ("sethostname", hostname), spec.last_pid(max(map(int, saved.confinement)))
        await take_steps([("chdir", "/"), ("enter", pid), *spec.user_settings(), *names])
        self._engine.affinities.tie(self._cgroup, container.pid, self._plan.resources.vcpus)
        await criu.reach("pre-resume")
        await in_thread(self._cgroup.freeze_commands, container.pid)
        await in_thread(self._check_and_mend_threads)

    def _check_and_mend_threads(self) -> None:
        saved, processors = self._manifest, sorted(os.sched_getaffinity(self._container.pid))
        flags = host_mounts.mounts_of(self._container.pid)
        for point, _ in sorted(flags.items() ^ saved.mount_flags.items()):
            raise RestoreError(f"{point!r} would not be mounted as it was")
        for thread in survey.list_threads(self._cgroup):
            if thread.confinement != saved.confinement.get(thread.id_inside):
                raise RestoreError(f"{thread} would not be confined as it was")
            descriptors.give_back(thread, saved.owners.get(thread.id_inside, {}))
            ranks = saved.affinities.get(thread.id_inside, range(len(processors)))
            os.sched_setaffinity(thread.id, {processors[each % len(processors)] for each in ranks})

    async def _destroy(self) -> None:
        self._cgroup.kill_all()
        await self._container.destroy()


def _stamp(tree: Path, path: str) -> list[int] | None:
    """Return the size and time of a file in a sandbox's tree, following none of its symlinks."""
    *parents, name = path.split("/")
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        directory = stack.enter_context(closing_fd(os.open(tree, os.O_PATH)))
        for each in parents:
            opened = os.open(each, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=directory)
            directory = stack.enter_context(closing_fd(opened))
        found = os.lstat(name, dir_fd=directory)
        return [found.st_size, found.st_mtime_ns]
    return None
