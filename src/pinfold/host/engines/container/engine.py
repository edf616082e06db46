"""Starts containers with runc, and adopts running ones. runc is used only for the start."""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pinfold.host.cgroups.tree import CgroupTree, SessionCgroup
from pinfold.host.engines.container import staging
from pinfold.host.engines.container.instance import Container
from pinfold.host.engines.container.spec import container_spec
from pinfold.host.engines.contract import EmptyContainer, Instance
from pinfold.host.ids import IdRange
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import short_address
from pinfold.host.linux.process import STANDARD_PATH, find_program, spawn
from pinfold.model.errors import UnavailableError

log = logging.getLogger(__name__)

_BOOT_TIMEOUT_S = 60


class ContainerEngine:
    """Starts and adopts containers. The calling process needs its own mount namespace."""

    def __init__(self, directory: Path, ids: IdRange, cgroups: CgroupTree) -> None:
        self._sockets = directory
        self._ids = ids
        self._cgroups = cgroups
        self._runc = find_program("runc") or "runc"
        self._cpu_users = Counter(dict.fromkeys(os.sched_getaffinity(0), 0))
        # Boots are limited, since more at once only makes each slower.
        self._boot_slots = asyncio.Semaphore(2 * len(self._cpu_users))
        directory.mkdir(mode=0o700, exist_ok=True)
        staging.mount_staging()
        # Guests become our children when runc exits, so the host's init need not reap them.
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)

    async def boot_empty(self, name: str) -> EmptyContainer:
        """Boot a container on an empty root, so that no image or sandbox's file misleads runc."""
        return await self._boot(name, None, kvm=None)

    async def boot_read_only(self, name: str, root: Path, *, kvm_user: int | None) -> Instance:
        """Boot on a trusted `root` that already has all mount points. `kvm_user` gets /dev/kvm."""
        kvm = None if kvm_user is None else staging.stage_kvm(self._ids.base + kvm_user)
        return await self._boot(name, root, kvm=kvm)

    async def _boot(self, name: str, tools: Path | None, *, kvm: Path | None) -> Container:
        container = self._container(name, self._cgroups.session(name))
        try:
            async with self._boot_slots:
                with self._bundle(name) as bundle, contextlib.ExitStack() as stack:
                    root = bundle / "rootfs" if tools else staging.EMPTY_ROOT
                    if tools:
                        stack.enter_context(staging.read_only_root(root, source=tools))
                    pid = await self._run_runc(container, bundle, root, kvm)
            await container.connect(pid, fresh=True)
        except BaseException:
            await container.destroy()
            raise
        return container

    async def adopt(self, wanted: set[str]) -> dict[str, Instance]:
        """Return those of the named instances that still run, and destroy every other."""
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
        """Remove the home's root cgroups if they are empty. Instances keep running."""
        self._cgroups.close()

    def _container(self, name: str, cgroup: SessionCgroup) -> Container:
        return Container(self._sockets / name, cgroup, self._ids, self._cpu_users)

    @contextlib.contextmanager
    def _bundle(self, name: str) -> Iterator[Path]:
        bundle = staging.STAGING / name
        bundle.mkdir(mode=0o711)
        try:
            yield bundle
        finally:
            # rootfs is not removed recursively: had the unmount failed, that would delete tools.
            with contextlib.suppress(FileNotFoundError):
                (bundle / "rootfs").rmdir()
            shutil.rmtree(bundle)

    async def _run_runc(
        self, container: Container, bundle: Path, root: Path, kvm: Path | None
    ) -> int:
        """Have runc start the guest, and return the guest's pid."""
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            with short_address(container.socket_path) as address:
                listener.bind(address)
            listener.listen()
            cgroup_fds = stack.enter_context(container.cgroup.create(self._ids.base))
            spec = container_spec(
                rootfs=root,
                guest=staging.STAGED_GUEST,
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
                    async with asyncio.timeout(_BOOT_TIMEOUT_S):
                        code = await runc.wait()
                except TimeoutError:
                    raise UnavailableError(f"runc did not finish in {_BOOT_TIMEOUT_S} s.") from None
        if code:
            raise UnavailableError(
                f"runc could not start the sandbox: {_last_message(bundle / 'log') or code}. "
                "`pinfold doctor` checks what it needs."
            )
        return int((bundle / "pid").read_text())


def _last_message(runc_log: Path) -> str | None:
    try:
        return str(json.loads(runc_log.read_bytes().splitlines()[-1])["msg"])
    except (OSError, ValueError, LookupError):
        return None
