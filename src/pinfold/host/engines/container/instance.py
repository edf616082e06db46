"""A container is a cgroup and a socket, by which a restarted server can find it again."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.container import mounts
from pinfold.host.engines.container.affinity import Affinities
from pinfold.host.engines.container.spec import shm_bytes
from pinfold.host.engines.contract import Attachment, Plan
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
    ) -> None:
        self.socket_path = socket_path
        self.cgroup = cgroup
        self._ids = ids
        self._affinities = affinities
        self._worker = worker
        self._init: Process | None = None
        self._launched_with: Resources | None = None
        self._freeze_lock = asyncio.Lock()

    def launched(self, pid: int, resources: Resources) -> None:
        self._init, self._launched_with = Process(pid), resources

    def adopt(self, pid: int) -> None:
        self._init = Process(pid)
        self._affinities.adopt(self.cgroup, pid)

    async def connect(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, wire.INPUT_WINDOW)
            with short_address(self.socket_path) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            raise UnavailableError(f"The sandbox's first process is gone: {error}.") from None
        self.guest = await Guest.connect(connection)

    @property
    def pid(self) -> int:
        assert self._init
        return self._init.pid

    async def take_root(self, plan: Plan) -> None:
        with self._namespace("mnt") as namespace:
            layers = str(plan.image), str(plan.layer)
            await self._worker.call(
                mounts.mount_overlay_root, shared(namespace), *layers, self._ids
            )

    async def take_read_only_root(self, root: Path) -> None:
        """Give the container a trusted `root` that already has all of its mount points."""
        with self._namespace("mnt") as namespace:
            await self._worker.call(mounts.mount_read_only_root, shared(namespace), root)

    def bind(self, hostname: str, resources: Resources) -> None:
        with self._namespace("uts") as namespace:
            if resources != self._launched_with:
                self.cgroup.limit(resources)
                linux.reconfigure(f"/proc/{self.pid}/root/dev/shm", size=str(shm_bytes(resources)))
            self._affinities.tie(self.cgroup, self.pid, resources.vcpus)
            with linux.visiting(namespace, "uts"):
                socket.sethostname(hostname)
        self.guest.bind(hostname)

    async def attach(self, attachments: Sequence[Attachment]) -> None:
        with self._namespace("mnt") as namespace:
            await self._worker.call(mounts.attach, shared(namespace), attachments)

    @contextlib.asynccontextmanager
    async def frozen(self, *, flushed: bool = False) -> AsyncIterator[None]:
        async with self._freeze_lock, self.guest.uploads.paused(), self.cgroup.frozen():
            yield

    def cpu_ms(self) -> int:
        return self.cgroup.cpu_ms()

    def memory_bytes(self) -> int:
        return self.cgroup.memory_bytes()

    def kill(self) -> None:
        self.guest.close()
        if self._init:
            self._init.kill()

    async def destroy(self) -> None:
        if hasattr(self, "guest"):
            await self.guest.close_between_drafts()
        self._affinities.release(self.cgroup)
        # Killing thaws the cgroup, so wait for any copy that needs the session to stay frozen.
        async with self._freeze_lock:
            if self._init:
                # The kernel ends a pid namespace with its first process.
                self._init.kill()
            await self.cgroup.destroy(self._init)
        self.socket_path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _namespace(self, kind: str) -> Iterator[int]:
        try:
            opened = os.open(f"/proc/{self.pid}/ns/{kind}", os.O_RDONLY)
        except (FileNotFoundError, ProcessLookupError):
            raise UnavailableError(_GONE) from None
        with closing_fd(opened) as namespace:
            self._require_alive()  # Checked after opening, in case the pid was reused.
            yield namespace

    def _require_alive(self) -> None:
        """Raise if the guest has died, since its pid may be a host process's by now."""
        if not (self._init and self._init.is_alive()):
            raise UnavailableError(_GONE)
