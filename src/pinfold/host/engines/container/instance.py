"""A container is a cgroup and a socket, by which a restarted server can find it again."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.container import mounts
from pinfold.host.engines.container.affinity import Affinities
from pinfold.host.engines.container.spec import shm_bytes
from pinfold.host.engines.container.unmounts import Unmounts
from pinfold.host.engines.contract import Attachment, Bind, Plan, Tmpfs
from pinfold.host.guest import wire
from pinfold.host.guest.link import Guest
from pinfold.host.ids import IdRange
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd, short_address
from pinfold.host.linux.process import Process
from pinfold.host.worker import Worker, shared
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.execution import Resources

_GONE = "The sandbox's first process is gone."


class Container:
    """Implements `Instance` for a session that runs in a container."""

    guest: Guest
    accelerator = None

    def __init__(
        self,
        socket_path: Path,
        cgroup: SessionCgroup,
        ids: IdRange,
        affinities: Affinities,
        worker: Worker,
        unmounts: Unmounts,
    ) -> None:
        self.socket_path = socket_path
        self.cgroup = cgroup
        self._ids = ids
        self._affinities = affinities
        self._worker = worker
        self._unmounts = unmounts
        self._init: Process | None = None
        self._launched_with: Resources | None = None
        self._has_overlay = False
        self._held_root: int | None = None
        """A descriptor that keeps the overlay mounted from `kill` until `destroy`."""
        self.freeze_lock = asyncio.Lock()
        self.pausable = False
        """Whether this server launched the container so that it can be dumped."""
        self.killed = False

    def launched(self, pid: int, resources: Resources) -> None:
        self._init, self._launched_with = Process(pid), resources

    def adopt(self, pid: int) -> None:
        self._init = Process(pid)
        self._affinities.adopt(self.cgroup, pid)

    def restored(self, pid: int) -> None:
        self._init, self._has_overlay = Process(pid), True

    async def connect(self) -> None:
        self.guest = await Guest.connect(self.dial())

    def dial(self) -> socket.socket:
        """Open a new connection to the guest, which then drops any other."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, wire.INPUT_WINDOW)
            with short_address(self.socket_path) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            raise UnavailableError(f"The sandbox's first process is gone: {error}.") from None
        return connection

    @property
    def init(self) -> Process:
        assert self._init
        return self._init

    @property
    def pid(self) -> int:
        return self.init.pid

    async def take_root(self, plan: Plan) -> None:
        assert self.pausable or not plan.pausable
        with self.namespace("mnt") as namespace:
            layers, gets_etc = (str(plan.image), str(plan.layer)), not plan.build_hostname
            await self._worker.call(
                mounts.mount_overlay_root,
                shared(namespace),
                *layers,
                self._ids,
                gets_etc,
                plan.pausable,
            )
        self._has_overlay = True
        if plan.build_hostname:
            self._name_and_limit(plan.build_hostname, plan.resources)

    async def take_read_only_root(self, root: Path) -> None:
        """Give the container a trusted `root` that already has all of its mount points."""
        with self.namespace("mnt") as namespace:
            await self._worker.call(mounts.mount_read_only_root, shared(namespace), root)

    def bind(self, hostname: str, resources: Resources) -> None:
        self._name_and_limit(hostname, resources)
        self.guest.bind(hostname)

    def _name_and_limit(self, hostname: str, resources: Resources) -> None:
        with self.namespace("uts") as namespace:
            if resources != self._launched_with:
                self.cgroup.limit(resources)
                self.fit_shm(resources)
            self._affinities.tie(self.cgroup, self.pid, resources.vcpus)
            with linux.visiting(namespace, "uts"):
                socket.sethostname(hostname)

    def fit_shm(self, resources: Resources) -> None:
        linux.reconfigure(f"/proc/{self.pid}/root/dev/shm", size=str(shm_bytes(resources)))

    async def attach(self, attachments: Sequence[Attachment]) -> None:
        with self.namespace("mnt") as namespace:
            await self._worker.call(mounts.attach, shared(namespace), attachments)

    async def mount(self, mount: Bind | Tmpfs) -> None:
        with self.namespace("mnt") as namespace:
            await self._worker.call(mounts.mount_inside, shared(namespace), mount, self._ids)

    async def unmount(self, paths: Sequence[str]) -> None:
        with self.namespace("mnt") as namespace:
            await self._worker.call(mounts.unmount_inside, shared(namespace), paths)

    @contextlib.asynccontextmanager
    async def frozen(self, *, flushed: bool = False) -> AsyncIterator[None]:
        async with self.freeze_lock, self.guest.uploads.paused(), self.cgroup.frozen():
            yield

    def cpu_ms(self) -> int:
        return self.cgroup.cpu_ms()

    def memory_bytes(self) -> int:
        return self.cgroup.memory_bytes()

    def kill(self) -> None:
        self.killed = True
        if self._has_overlay and self._held_root is None:
            with contextlib.suppress(OSError, UnavailableError):
                self._held_root = self._open("root", os.O_PATH)
        self.guest.close()
        if self._init:
            self._init.kill()

    async def destroy(self) -> None:
        if hasattr(self, "guest"):
            await self.guest.close_between_drafts()
        self._affinities.release(self.cgroup)
        # Killing thaws the cgroup, so wait for any copy that needs the session to stay frozen.
        async with self.freeze_lock:
            if self._init:
                # The kernel ends a pid namespace with its first process.
                self._init.kill()
            root, self._held_root = self._held_root, None
            try:
                await self.cgroup.destroy(self._init)
            finally:
                if root is not None:
                    await self._unmounts.close(root)
        self.socket_path.unlink(missing_ok=True)

    def namespace(self, kind: str) -> contextlib.AbstractContextManager[int]:
        return closing_fd(self._open(f"ns/{kind}", os.O_RDONLY))

    def _open(self, name: str, flags: int) -> int:
        """Open one of the guest's entries in /proc. Raise if the guest has died."""
        try:
            opened = os.open(f"/proc/{self.pid}/{name}", flags)
        except (FileNotFoundError, ProcessLookupError):
            raise UnavailableError(_GONE) from None
        # This is checked after opening, since the pid may be a host process's by then.
        if not (self._init and self._init.is_alive()):
            os.close(opened)
            raise UnavailableError(_GONE)
        return opened
