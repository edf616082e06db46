"""The jail is the container that QEMU and its tools run in.

It is an ordinary session of the container engine, with the toolchain as its read-only root. So
it has that engine's namespaces, seccomp filter, limits and gateway, and is adopted the same way.
"""

import asyncio
import contextlib
import os
import socket
import stat
from collections.abc import AsyncIterator, Sequence

from pinfold.host.engines.container.engine import ContainerEngine
from pinfold.host.engines.container.instance import Container
from pinfold.host.engines.contract import Attachment
from pinfold.host.engines.microvm.qemu import HOLES_LIBRARY, SOCKETS, Hardware
from pinfold.host.engines.microvm.toolchain import QEMU_ID, Toolchain
from pinfold.host.guest.internal_commands import run_internal_command
from pinfold.host.linux.files import closing_fd, read_small
from pinfold.host.linux.process import STANDARD_PATH
from pinfold.model.errors import StorageFullError, UnavailableError
from pinfold.model.machine.execution import Identity, Program, Resources
from pinfold.model.units import MIB

AS_QEMU = Identity(f"{QEMU_ID}:{QEMU_ID}", confined=True)
_OVERHEAD_MIB = 512
_THREADS = 512
_FOR_TOOLS = Hardware("emulation", counter_khz=0, cpus=1, memory_mib=2048)
_SOCKET_POLL_S = 0.002


def program(argv: Sequence[str], identity: Identity) -> Program:
    return Program(argv, identity, "/", {"PATH": STANDARD_PATH})


def qemu_program(argv: Sequence[str], *, pausable: bool) -> Program:
    """Describe QEMU's process. A dump reads all memory, which must not fill a file's holes."""
    env = {"LD_PRELOAD": HOLES_LIBRARY} if pausable else {}
    return Program(argv, AS_QEMU, "/", env, stdin=True)


def machine_bytes(jail: Container) -> int:
    """Return the size of the memory of a jail's machine, which the jail's own limit tells."""
    file = "work/memory.max" if jail.cgroup.is_v2 else "work/memory.limit_in_bytes"
    return int(read_small(jail.cgroup.path("memory", file))) - _OVERHEAD_MIB * MIB


@contextlib.asynccontextmanager
async def new_jail(
    containers: ContainerEngine,
    name: str,
    toolchain: Toolchain,
    attachments: Sequence[Attachment],
    hardware: Hardware = _FOR_TOOLS,
) -> AsyncIterator[Container]:
    """Start a jail. It is destroyed if the block fails; otherwise the caller must destroy it."""
    cpus, memory_mib = hardware.cpus, hardware.memory_mib
    kvm_user = QEMU_ID if hardware.accelerator == "kvm" else None
    resources = Resources(cpus, memory_mib + _OVERHEAD_MIB, _THREADS + cpus, 0)
    jail = await containers.boot_empty(name, resources, kvm_user=kvm_user)
    try:
        await jail.take_read_only_root(toolchain.root)
        jail.bind("monitor", resources)
        await jail.attach(attachments)
        yield jail
    except BaseException:
        await jail.destroy()
        raise


async def run_tool(jail: Container, argv: Sequence[str], identity: Identity) -> str:
    outcome = await run_internal_command(jail.guest, program(argv, identity))
    if outcome.exit.code:
        said = " ".join(outcome.stderr.split())[-500:] or f"exit code {outcome.exit.code}"
        kind = StorageFullError if "No space" in said or "quota" in said else UnavailableError
        raise kind(f"{argv[0]} failed while the virtual machine was being prepared: {said}")
    return outcome.stdout


async def wait_for_socket(jail: Container, name: str) -> None:
    """Wait until virtiofsd, as root, has made a socket and given it to QEMU's group."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(_socket_path(jail, name))
            if status.st_gid - status.st_uid == QEMU_ID:
                return
        await asyncio.sleep(_SOCKET_POLL_S)


async def connect(jail: Container, name: str) -> socket.socket:
    """Connect to one of QEMU's sockets. A symlink is refused: it could lead to a host socket."""
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        try:
            with closing_fd(os.open(_socket_path(jail, name), os.O_PATH | os.O_NOFOLLOW)) as fd:
                if not stat.S_ISSOCK(os.fstat(fd).st_mode):
                    raise UnavailableError(f"The virtual machine's {name} port is not a socket.")
                connection.connect(f"/proc/self/fd/{fd}")
        except OSError as error:
            raise UnavailableError(f"QEMU's {name} port is closed: {error.strerror}.") from None
        stack.pop_all()
    return connection


def _socket_path(jail: Container, name: str) -> str:
    # Each directory on the way is a mount point, which nothing inside can replace.
    return f"/proc/{jail.pid}/root{SOCKETS}/{name}"
