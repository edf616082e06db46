"""The guest by itself, as PID 1 of a throwaway namespace: as shipped, and under ASan and UBSan."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from pinfold.host.cgroups.placement import V2, enable_controllers
from pinfold.host.cgroups.tree import CgroupTree
from pinfold.host.guest import GUEST_PROGRAM, wire
from pinfold.host.guest.link import Guest
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.process import STANDARD_PATH, Process, spawn
from pinfold.host.linux.syscalls import open_tree
from pinfold.model.machine.execution import Resources
from tests.support.checkout import CHECKOUT

SOURCES = CHECKOUT / "guest"
_LAST_OF_VERSION_1 = "2458ce0"
# Commands get the environment that the host sends, so the options are compiled in.
_OPTIONS = """
const char *__asan_default_options(void) { return "detect_leaks=0:log_path=/tmp/reports/asan"; }
const char *__ubsan_default_options(void) { return "log_path=/tmp/reports/ubsan"; }
"""


@pytest.fixture(scope="session", params=["shipped", "sanitized"])
def program(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("guest")
    if request.param == "shipped":
        return Path(shutil.copy(GUEST_PROGRAM, directory))
    if request.param == "version 1":
        sources = subprocess.check_output(["git", "archive", _LAST_OF_VERSION_1], cwd=SOURCES)
        subprocess.run(["tar", "-x", "-C", directory], input=sources, check=True)
        command = ["gcc", f"@{directory / 'compile_flags.txt'}", "-o", directory / "guest"]
        subprocess.run([*command, *directory.rglob("*.c")], check=True)
        return directory / "guest"
    (directory / "options.c").write_text(_OPTIONS)
    command = ["gcc", f"@{SOURCES / 'compile_flags.txt'}", "-O1", "-g", "-o", directory / "guest"]
    command += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run([*command, directory / "options.c", *SOURCES.rglob("*.c")], check=True)
    return directory / "guest"


@dataclass
class Bench:
    address: str
    work: Path
    """The guest's /tmp."""
    cgroup: object
    pid: int

    def dial(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(30)
        connection.connect(self.address)
        return connection

    async def connect(self):
        connection = self.dial()
        connection.setblocking(False)
        return await Guest.connect(connection)


@pytest.fixture(scope="session")
def cgroups(tmp_path_factory):
    home = tmp_path_factory.mktemp("cgroups")
    tree = CgroupTree(home, home / "record", None)
    yield tree
    tree.close()


@contextlib.contextmanager
def _made(cgroup):
    """Make the cgroups that the launcher would, and yield the descriptors that it would pass."""
    for controller in cgroup.controllers:
        Path(cgroup.path(controller, "work")).mkdir(parents=True, exist_ok=True)
    for parent in ("", "work") if cgroup.is_v2 else ():
        enable_controllers(Path(cgroup.path(V2, parent)))
    with contextlib.ExitStack() as stack:
        given = (V2,) if cgroup.is_v2 else ("pids", "memory", "cpu")
        yield [stack.enter_context(closing_fd(open_tree(cgroup.path(c, "work")))) for c in given]


@pytest.fixture
async def bench(program, cgroups, tmp_path):
    """An unbound guest. It sees the machine's files read-only, and has no network."""
    work = tmp_path / "tmp"
    for directory in (work, work / "reports"):
        directory.mkdir()
        directory.chmod(0o1777)
    etc = tmp_path / "etc"
    etc.mkdir()
    (etc / "passwd").write_text("root:x:0:0::/root:/bin/sh\napp:x:4321:4321::/tmp:/bin/sh\n")
    (etc / "group").write_text("root:x:0:\napp:x:4321:\nextra:x:4322:app\n")
    cgroup, address = cgroups.session("bench"), str(tmp_path / "socket")
    with (
        socket.socket(socket.AF_UNIX) as listener,
        _made(cgroup) as fds,
        closing_fd(os.memfd_create("info")) as info,
    ):
        listener.bind(address)
        listener.listen()
        argv = ["bwrap", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
        argv += ["--bind", str(work), "/tmp", "--bind", str(etc), "/etc", "--tmpfs", "/run"]
        argv += ["--ro-bind", str(program), "/run/guest", "--unshare-pid", "--as-pid-1"]
        argv += ["--unshare-net", "--unshare-uts", "--unshare-ipc", "--die-with-parent"]
        argv += ["--info-fd", str(4 + len(fds)), "/run/guest", "serve", str(len(fds))]
        bwrap = spawn(argv, [None, None, 2, listener.fileno(), *fds, info], {"PATH": STANDARD_PATH})
        while b"}" not in (told := os.pread(info, 4096, 0)):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    init = Process(json.loads(told)["child-pid"])
    try:
        cgroup.limit(Resources(vcpus=1, memory_mib=256, processes=100, disk_bytes=0))
        yield Bench(address, work, cgroup, init.pid)
        assert [path.read_text() for path in (work / "reports").iterdir()] == []
        assert Path(f"/proc/{init.pid}/exe").exists(), "the guest died"
    finally:
        init.kill()
        await cgroup.destroy(init)
        await bwrap.end()


@pytest.fixture
async def guest(bench, request):
    if request.node.callspec.params["program"] == "version 1":
        # Its own release bound it, with three numbers before the name, and got an answer.
        with bench.dial() as earlier:
            earlier.sendall(wire.Frame(wire.Kind.BIND, payload=bytes(24) + b"bench\0").encode())
            earlier.makefile("rb").read(2 * wire.HEADER.size)
    link = await bench.connect()
    if link.version > 1:
        link.bind("bench")
    yield link
    link.close()
