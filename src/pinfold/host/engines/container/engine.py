"""Booting, adopting and destroying containers.

runc only starts them. From then on a container is its cgroup and its socket, which a restarted
server can find again.
"""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import shutil
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from pinfold.host.cgroups.tree import CgroupTree, SessionCgroup
from pinfold.host.engines.container import mounts
from pinfold.host.engines.container.spec import BIND_CAPABILITIES, BIND_SYSCTLS, container_spec
from pinfold.host.engines.contract import Attachment, Instance, Plan
from pinfold.host.guest import wire
from pinfold.host.guest.link import Guest
from pinfold.host.ids import IdRange
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.process import STANDARD_PATH, Process, find_program, spawn
from pinfold.model.errors import UnavailableError
from pinfold.model.execution import Resources
from pinfold.model.units import MIB

log = logging.getLogger(__name__)

_BOOT_TIMEOUT_S = 60
MountRoot = Callable[[Path], contextlib.AbstractContextManager[None]]


class ContainerEngine:
    """The calling process must have a mount namespace of its own."""

    def __init__(self, directory: Path, ids: IdRange, cgroups: CgroupTree) -> None:
        self._sockets = directory
        self._ids = ids
        self._cgroups = cgroups
        self._runc = find_program("runc") or "runc"
        self._cpu_users = Counter(dict.fromkeys(os.sched_getaffinity(0), 0))
        # More at once only makes each slower, and each copies the others' mounts.
        self._boot_slots = asyncio.Semaphore(2 * len(self._cpu_users))
        directory.mkdir(mode=0o700, exist_ok=True)
        mounts.mount_staging()
        # Guests become our children when runc exits, so the host's init need not reap them.
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)

    async def boot(self, name: str, plan: Plan) -> Instance:
        root = partial(mounts.mounted_root, image=plan.image, layer=plan.layer, ids=self._ids)
        return await self._boot(name, root, kvm=None)

    async def boot_read_only(self, name: str, root: Path, *, kvm_user: int | None) -> Instance:
        """For our own tools, in a root that has every mount point. `kvm_user` gets /dev/kvm."""
        kvm = None if kvm_user is None else mounts.stage_kvm(self._ids.base + kvm_user)
        return await self._boot(name, partial(mounts.read_only_root, source=root), kvm=kvm)

    async def _boot(self, name: str, root: MountRoot, *, kvm: Path | None) -> Instance:
        container = self._container(name, self._cgroups.session(name))
        try:
            async with self._boot_slots:
                with self._bundle(name) as bundle, root(bundle / "rootfs"):
                    pid = await self._run_runc(container, bundle, kvm)
            await container.connect(pid, fresh=True)
        except BaseException:
            await container.destroy()
            raise
        return container

    async def adopt(self, wanted: set[str]) -> dict[str, Instance]:
        """Those of the named instances that still run. Every other is destroyed."""
        adopted: dict[str, Instance] = {}

        async def consider(name: str, cgroup: SessionCgroup) -> None:
            container = self._container(name, cgroup)
            if name in wanted and (pid := cgroup.init_pid()):
                try:
                    cgroup.thaw()
                    await container.connect(pid, fresh=False)
                except (OSError, UnavailableError) as error:
                    log.warning("session %s cannot be adopted: %s", name, error)
                else:
                    adopted[name] = container
                    return
            try:
                await container.destroy()
            except UnavailableError as error:
                log.error("%s", error)

        await asyncio.gather(*(consider(*each) for each in self._cgroups.existing().items()))
        for path in self._sockets.iterdir():
            if path.name not in adopted:
                path.unlink()
        return adopted

    def close(self) -> None:
        """Let go of the machine. Instances keep running."""
        self._cgroups.close()

    def _container(self, name: str, cgroup: SessionCgroup) -> "_Container":
        return _Container(self._sockets / name, cgroup, self._cpu_users)

    @contextlib.contextmanager
    def _bundle(self, name: str) -> Iterator[Path]:
        bundle = mounts.STAGING / name
        bundle.mkdir(mode=0o711)
        try:
            yield bundle
        finally:
            # Never by a recursive walk: were the unmount to fail, that would enter the sandbox.
            with contextlib.suppress(FileNotFoundError):
                (bundle / "rootfs").rmdir()
            shutil.rmtree(bundle)

    async def _run_runc(self, container: "_Container", bundle: Path, kvm: Path | None) -> int:
        """Returns the guest's pid."""
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            with _short_address(container.socket_path) as address:
                listener.bind(address)
            listener.listen()
            cgroup_fds = stack.enter_context(container.cgroup.create(self._ids.base))
            spec = container_spec(
                rootfs=bundle / "rootfs",
                guest=mounts.STAGED_GUEST,
                ids=self._ids,
                cgroup=container.cgroup.runc_path,
                cgroup_fds=len(cgroup_fds),
                cookie=container.cookie,
                kvm=kvm,
            )
            config = bundle / "config.json"
            config.touch(mode=0o600)
            config.write_text(json.dumps(spec))
            passed = [listener.fileno(), *cgroup_fds]
            argv = [self._runc, "--root", str(bundle / "state"), "--log", str(bundle / "log")]
            argv += ["--log-format", "json", "run", "--detach", "--bundle", str(bundle)]
            argv += ["--pid-file", str(bundle / "pid"), "--preserve-fds", str(len(passed))]
            # Keyrings are an allowance per uid, which all sandboxes share.
            argv += ["--no-new-keyring", bundle.name]
            async with spawn(argv, [None, None, None, *passed], {"PATH": STANDARD_PATH}) as runc:
                try:
                    code = await asyncio.wait_for(runc.wait(), _BOOT_TIMEOUT_S)
                except TimeoutError:
                    raise UnavailableError(f"runc did not finish in {_BOOT_TIMEOUT_S} s.") from None
        if code:
            raise UnavailableError(
                f"runc could not start the sandbox: {_last_message(bundle / 'log') or code}. "
                "`pinfold doctor` checks what it needs."
            )
        return int((bundle / "pid").read_text())


class _Container:
    guest: Guest
    accelerator = None

    def __init__(self, socket_path: Path, cgroup: SessionCgroup, cpu_users: Counter[int]) -> None:
        self.socket_path = socket_path
        self.cgroup = cgroup
        self.cookie = secrets.randbits(64)
        self._cpu_users = cpu_users
        self._cpus: list[int] = []
        self._init: Process | None = None
        self._stillness = asyncio.Lock()

    async def connect(self, pid: int, *, fresh: bool) -> None:
        self._init = Process(pid)
        if fresh:
            await self.cgroup.settle(pid)
        else:
            self._use_cpus(list(os.sched_getaffinity(pid) & self._cpu_users.keys()))
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, wire.INPUT_WINDOW)
            with _short_address(self.socket_path) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            raise UnavailableError(f"The sandbox's first process is gone: {error}.") from None
        self.guest = await Guest.connect(connection)

    @property
    def pid(self) -> int:
        assert self._init
        return self._init.pid

    async def bind(self, hostname: str, resources: Resources) -> None:
        self.cgroup.limit(resources)
        # The quota alone leaves nproc at the host's count, and build tools size themselves by it.
        idlest = sorted(self._cpu_users, key=self._cpu_users.__getitem__)
        self._use_cpus(idlest[: resources.vcpus])
        os.sched_setaffinity(self.pid, self._cpus)
        request = wire.bind_request(
            hostname=hostname,
            cookie=self.cookie,
            shm_bytes=resources.memory_mib * MIB // 2,
            dropped=sum(1 << number for number in BIND_CAPABILITIES.values()),
            sysctls=BIND_SYSCTLS,
        )
        await self.guest.bind(request)

    async def attach(self, attachments: Sequence[Attachment]) -> None:
        await mounts.attach(self.pid, attachments)

    @contextlib.asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        async with self._stillness, self.cgroup.frozen():
            yield

    def cpu_ms(self) -> int:
        return self.cgroup.cpu_ms()

    async def destroy(self) -> None:
        if hasattr(self, "guest"):
            self.guest.close()
        self._use_cpus([])
        # Dying takes a thaw, which would let writers run under whoever is copying their files.
        async with self._stillness:
            if self._init:
                # The kernel ends a pid namespace with its first process.
                self._init.kill()
            await self.cgroup.destroy(self._init)
        self.socket_path.unlink(missing_ok=True)

    def _use_cpus(self, cpus: list[int]) -> None:
        self._cpu_users.subtract(self._cpus)
        self._cpu_users.update(cpus)
        self._cpus = cpus


@contextlib.contextmanager
def _short_address(path: Path) -> Iterator[str]:
    """A socket's address has room for 107 bytes, and PINFOLD_HOME may be longer."""
    with closing_fd(os.open(path.parent, os.O_PATH)) as directory:
        yield f"/proc/self/fd/{directory}/{path.name}"


def _last_message(runc_log: Path) -> str | None:
    try:
        return str(json.loads(runc_log.read_bytes().splitlines()[-1])["msg"])
    except (OSError, ValueError, LookupError):
        return None
