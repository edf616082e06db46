"""Parks a pausable container's guest for a dump, and unparks it. guest/park.h is the other end.

Of the descriptors that the guest gives up, all can be made again but its seccomp listener. So the
process that supervises criu keeps a copy, in case the server dies before the guest has it back.
"""

import asyncio
import contextlib
import os
import socket
from pathlib import Path

from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.container import mounts, size
from pinfold.host.engines.container.instance import Container
from pinfold.host.engines.container.spec import guest_cgroups
from pinfold.host.guest import wire
from pinfold.host.guest.link import ANSWER_TIMEOUT_S
from pinfold.host.linux import netlink, nftables
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd, short_address
from pinfold.host.linux.process import Process
from pinfold.host.threads import in_thread
from pinfold.model.errors import UnavailableError

CRIU_SUFFIX = ".criu"
"""criu runs in a cgroup beside its container's, whose name has this added."""
CRIU_GRACE_S = 30
"""How long criu has to put a container back as it was, once the server has left it."""

_DOOR = 3
"""The guest's descriptor that listens for the host. A message there ends the parking."""
_HELD = 3
"""The supervisor's descriptor for its copy of the seccomp listener."""
_BACKLOG = 16
_TCP_REPAIR = 19
_POLL_S = 0.02


def referrals_descriptor(cgroup: SessionCgroup) -> int:
    """Return the number of the guest's seccomp listener, which follows its cgroups and reports."""
    return _DOOR + len(guest_cgroups(cgroup)) + 2


async def park(container: Container) -> None:
    """Have the guest park, and wait until it has. Its link must be closed."""
    loop = asyncio.get_running_loop()
    with container.dial() as link:
        await loop.sock_sendall(link, wire.Frame(wire.Kind.PARK).encode())
        with contextlib.suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                while await loop.sock_recv(link, 1 << 16):
                    pass
    if not is_parked(container):
        raise UnavailableError("its first process is not a pausable sandbox's, or does not answer")


def is_parked(container: Container) -> bool:
    with _door(container) as door:
        return door.type == socket.SOCK_SEQPACKET


async def unpark(container: Container, referrals: int, new_hostname: str = "") -> None:
    """Give a parked guest its descriptors, and link to it. `referrals` is its seccomp listener."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        container.socket_path.unlink(missing_ok=True)
        with short_address(container.socket_path) as address:
            listener.bind(address)
        listener.listen(_BACKLOG)
        fds = [listener.fileno()]
        for path in guest_cgroups(container.cgroup):
            fds.append(stack.enter_context(closing_fd(linux.open_tree(path))))
        namespace = stack.enter_context(container.namespace("mnt"))
        reports = f"/{size.PROCESSORS}/{size.REPORTS}"
        writable = await in_thread(mounts.open_writable_copy, namespace, reports)
        fds += [stack.enter_context(closing_fd(writable)), referrals]
        socket.send_fds(stack.enter_context(_door(container)), [new_hostname.encode() + b"\0"], fds)
    await container.connect()


async def carry_on(container: Container, referrals: int | None) -> None:
    """Link to the guest after a dump, which may have ended at any step."""
    container.cgroup.thaw()
    if not is_parked(container):
        # A request to park may still be on its way, in which case the guest drops this link.
        with contextlib.suppress(UnavailableError):
            await container.connect()
            return
    if referrals is None or not is_parked(container):
        raise UnavailableError("The sandbox's first process does not answer.")
    await unpark(container, referrals)


def unlock_network(container: Container) -> None:
    """Undo what a criu that was killed has done to hold the container's connections still."""
    with container.namespace("net") as namespace, linux.visiting(namespace, "net"):
        firewall = netlink.open_socket(netlink.NETLINK_NETFILTER)
    with firewall:
        netlink.exchange(firewall, *nftables.flush_ruleset())
    for pid in container.cgroup.pids():
        with contextlib.suppress(OSError), closing_fd(os.pidfd_open(pid)) as process:
            # Membership is checked again with the pidfd open, in case the pid was reused.
            if f"/{container.cgroup.name}" in Path(f"/proc/{pid}/cgroup").read_text():
                for name in os.listdir(f"/proc/{pid}/fd"):
                    _end_repair(process, pid, int(name))


def _end_repair(process: int, pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        if os.readlink(f"/proc/{pid}/fd/{number}").startswith("socket:"):
            with socket.socket(fileno=linux.pidfd_getfd(process, number)) as stream:
                if stream.getsockopt(socket.SOL_TCP, _TCP_REPAIR):
                    stream.setsockopt(socket.SOL_TCP, _TCP_REPAIR, 0)


async def recover(container: Container, criu: SessionCgroup) -> None:
    """Link to a container that the last server was dumping. `criu` is the cgroup that did that."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(CRIU_GRACE_S + 1):
            while len(criu.pids()) > 1:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
    with contextlib.ExitStack() as stack:
        referrals = None
        for pid in criu.pids():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{_HELD}") == "anon_inode:seccomp notify":
                    referrals = stack.enter_context(closing_fd(Process(pid).copy_descriptor(_HELD)))
        await in_thread(unlock_network, container)
        await carry_on(container, referrals)


def _door(container: Container) -> socket.socket:
    return socket.socket(fileno=container.init.copy_descriptor(_DOOR))
