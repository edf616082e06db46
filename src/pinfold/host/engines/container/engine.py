"""Starts containers with the launcher, and adopts running ones."""

import asyncio
import logging
import os
from pathlib import Path

from pinfold.host.cgroups.envelope import Envelope
from pinfold.host.cgroups.tree import CgroupTree, SessionCgroup
from pinfold.host.engines.container import parking, staging
from pinfold.host.engines.container.affinity import Affinities
from pinfold.host.engines.container.instance import Container
from pinfold.host.engines.container.launcher import launch
from pinfold.host.engines.container.unmounts import Unmounts
from pinfold.host.ids import IdRange
from pinfold.host.linux import syscalls as linux
from pinfold.host.threads import in_thread
from pinfold.host.worker import Worker
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.execution import Resources

log = logging.getLogger(__name__)


class ContainerEngine:
    """Starts and adopts containers. The calling process needs its own mount namespace."""

    def __init__(
        self, directory: Path, ids: IdRange, cgroups: CgroupTree, envelope: Envelope, worker: Worker
    ) -> None:
        self._sockets = directory
        self.ids = ids
        self.cgroups = cgroups
        self._envelope = envelope
        self.worker = worker
        self._unmounts = Unmounts()
        self.affinities = Affinities()
        # Boots are limited, since more at once only makes each slower.
        self._boot_slots = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))
        directory.mkdir(mode=0o700, exist_ok=True)
        staging.mount_staging()
        # A guest becomes our child when its launcher exits, so the host's init need not reap it.
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)

    async def boot_empty(
        self,
        name: str,
        resources: Resources,
        *,
        kvm_user: int | None = None,
        pausable: bool = False,
    ) -> Container:
        """Boot a container on an empty root, so that no image or sandbox's file misleads a step.

        `kvm_user` gets /dev/kvm.
        """
        kvm = None if kvm_user is None else staging.stage_kvm(self.ids.base + kvm_user)
        if pausable:
            staging.stage_pausable_filters()
        try:
            return await self._boot(name, resources, kvm, pausable)
        except UnavailableError:
            # The usual cause is that something has removed the cgroups above the session's.
            await in_thread(self.mend_cgroups)
            return await self._boot(name, resources, kvm, pausable)

    async def _boot(
        self, name: str, resources: Resources, kvm: Path | None, pausable: bool
    ) -> Container:
        container = self.container(name, self.cgroups.session(name))
        container.pausable = pausable
        try:
            async with self._boot_slots:
                await self._launch(container, resources, kvm)
            await container.connect()
        except BaseException:
            await container.destroy()
            raise
        return container

    async def adopt(self, wanted: set[str]) -> dict[str, Container]:
        """Return those of the named instances that still run, and destroy every other."""
        adopted: dict[str, Container] = {}
        existing = self.cgroups.existing()

        async def consider(name: str, cgroup: SessionCgroup) -> None:
            container = self.container(name, cgroup)
            if name in wanted and (pid := cgroup.init_pid()):
                try:
                    container.adopt(pid)
                    if criu := existing.get(name + parking.CRIU_SUFFIX):
                        await parking.recover(container, criu)
                    else:
                        cgroup.thaw()
                        await container.connect()
                except (OSError, UnavailableError) as error:
                    log.warning("session %s cannot be adopted: %s", name, error)
                else:
                    adopted[name] = container
                    return
            try:
                await container.destroy()
            except UnavailableError as error:
                log.error("%s", error)

        # The cgroup of a dead server's criu holds what a parked guest needs, so it goes last.
        for of_criu in (False, True):
            names = [name for name in existing if name.endswith(parking.CRIU_SUFFIX) == of_criu]
            await asyncio.gather(*(consider(name, existing[name]) for name in names))
        for path in self._sockets.iterdir():
            if path.name not in adopted:
                path.unlink()
        return adopted

    def close(self) -> None:
        """Remove the home's root cgroups if they are empty. Instances keep running."""
        self.cgroups.close()

    def container(self, name: str, cgroup: SessionCgroup) -> Container:
        """Return the object for a container that is yet to be launched, adopted or restored."""
        shared = self.ids, self.affinities, self.worker, self._unmounts
        return Container(self._sockets / name, cgroup, *shared)

    async def _launch(self, container: Container, resources: Resources, kvm: Path | None) -> None:
        subject = container.cgroup.bare(), container.socket_path, self.ids, resources, kvm
        pid, failure = await self.worker.call(launch, *subject, container.pausable)
        if pid:
            container.launched(pid, resources)
        if failure:
            raise UnavailableError(
                f"The sandbox could not be started: {failure}. "
                "`pinfold doctor` checks what it needs."
            )

    def mend_cgroups(self) -> None:
        self.cgroups.make_roots()
        self._envelope.reapply()
