"""What the gateway's process cannot do, even if code of a sandbox's choosing runs in it."""

import ctypes
import dataclasses
import errno
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold.host.cgroups import placement
from pinfold.host.linux import seccomp
from pinfold.host.network import gateway_process
from pinfold.host.network.gateway.jail import ALLOWED
from pinfold.model.errors import UnavailableError
from pinfold.model.units import MIB
from tests.support.network import ECHO_PORT, PUBLIC
from tests.support.standin import ALLOW_ALL, IDS, Rig, echoes, eventually

pytestmark = pytest.mark.anyio

ATTEMPTS = """
import asyncio, json, os, resource, socket, sys, uvloop
from pinfold.host.linux import syscalls as linux
from pinfold.host.network.gateway import jail

async def look_up():
    await asyncio.get_running_loop().getaddrinfo("fe80::1%lo", 53)

jail.enter(int(sys.argv[1]))
outcomes = {}
for name, attempt in {
    "tcp": lambda: socket.socket(),
    "thread": lambda: uvloop.run(look_up()),
    "fork": lambda: os.fork() or os._exit(0),
    "execute": lambda: os.execv("/usr/bin/false", ["false"]),
    "signal": lambda: os.kill(os.getpid(), 0),
    "namespace": lambda: linux.unshare(linux.CLONE_NEWUSER),
    "unix": lambda: socket.socket(socket.AF_UNIX),
    "netfilter": lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12),
    "limits": lambda: resource.prlimit(0, resource.RLIMIT_NOFILE, (64, 64)),
}.items():
    try:
        attempt()
    except OSError as error:
        outcomes[name] = error.errno
print(json.dumps(outcomes))
"""
GROWS = """
import signal

signal.signal(signal.SIGUSR1, lambda *_: b"x" * (300 << 20))
import pinfold.host.network.gateway.__main__
"""


def starting_with(patch, code):
    """The next gateway is the real one, started by this code."""
    start = gateway_process.spawn
    patch.setattr(
        gateway_process, "spawn", lambda argv, *a: start([argv[0], "-c", code, argv[-1]], *a)
    )


def memory_cgroup(pid):
    return placement.own_cgroups(pid)[placement.V2 if placement.is_v2() else "memory"]


async def test_the_gateway_runs_under_a_filter_of_its_own(rig):
    def filters(pid):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return next(int(each.split()[1]) for each in lines if each.startswith("Seccomp_filters"))

    assert filters(rig.gateway_pid) == filters(os.getpid()) + 1


def test_the_filter_refuses_what_the_gateway_has_no_use_for(internet):
    said = subprocess.check_output([sys.executable, "-c", ATTEMPTS, str(IDS.gateway)])
    refused = ("fork", "execute", "signal", "namespace", "unix", "netfilter", "limits")
    assert json.loads(said) == dict.fromkeys(refused, errno.ENOSYS)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_each_architecture_has_the_calls_that_python_makes_there(machine):
    library = seccomp.library()
    architecture = ctypes.c_uint32(library.seccomp_arch_resolve_name(machine.encode()))
    resolve = library.seccomp_syscall_resolve_name_arch
    present = {call.name for call in ALLOWED if resolve(architecture, call.name.encode()) >= 0}
    # The calls that arm64 has in place of older ones.
    assert present >= {"openat", "newfstatat", "dup3", "ppoll", "epoll_pwait", "readlinkat"}


async def test_a_gateway_that_cannot_load_its_filter_serves_nobody(own_rig, monkeypatch):
    code = """
from pinfold.host.linux.seccomp import Call
from pinfold.host.network.gateway import jail
jail.ALLOWED += (Call("no_such_call"),)
import pinfold.host.network.gateway.__main__
"""
    starting_with(monkeypatch, code)
    await own_rig.open()
    with pytest.raises(UnavailableError, match="gateway stopped"):
        await own_rig.box(ALLOW_ALL)
    monkeypatch.undo()
    await own_rig.open()
    await own_rig.box(ALLOW_ALL)


async def test_a_gateway_that_outgrows_its_limit_is_killed_and_replaced(own_rig, monkeypatch):
    own_rig.cgroup = dataclasses.replace(own_rig.cgroup, memory_limit=192 * MIB)
    starting_with(monkeypatch, GROWS)
    await own_rig.open()
    box, first = await own_rig.box(ALLOW_ALL), own_rig.gateway_pid
    os.kill(first, signal.SIGUSR1)
    await eventually(lambda: own_rig.gateway_pid != first)
    assert memory_cgroup(own_rig.gateway_pid) == own_rig.cgroup.directory
    await box.configure(ALLOW_ALL)
    assert echoes(box.connect(PUBLIC, ECHO_PORT))


async def test_an_adopted_gateway_comes_under_the_new_servers_limit(own_rig):
    stream = (await own_rig.box(ALLOW_ALL)).connect(PUBLIC, ECHO_PORT)
    pid, former = own_rig.gateway_pid, own_rig.cgroup.directory
    own_rig.cgroup = dataclasses.replace(own_rig.cgroup, directory=Path(f"{former}-next"))
    await own_rig.open()
    former.rmdir()
    assert memory_cgroup(pid) == own_rig.cgroup.directory
    assert echoes(stream)


async def test_a_gateway_that_cannot_be_limited_is_not_left_running(internet, tmp_path):
    rig = Rig(internet, tmp_path)
    rig.cgroup = dataclasses.replace(rig.cgroup, directory=rig.cgroup.directory / "missing")
    with pytest.raises(UnavailableError, match="gateway's memory cannot be limited"):
        await rig.open()
    assert await gateway_process.GatewayProcess.adopt(tmp_path, IDS.gateway) is None
    with socket.socket(socket.AF_UNIX) as caller, pytest.raises(ConnectionRefusedError):
        caller.connect(str(tmp_path / "gateway.sock"))
