"""Runs criu in a cgroup and a mount namespace of its own, and stops it between its stages.

The launcher makes those, and stays as criu's supervisor. At each stage that the server has asked
for, criu's hook prints a line and waits for one. If none comes, criu undoes its work and fails.
"""

import asyncio
import contextlib
import logging
import os
import re
import socket
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.cancellation import uninterrupted
from pinfold.host.cgroups.limits import memory_settings
from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.container import spec, staging
from pinfold.host.engines.container.launcher import command_line
from pinfold.host.engines.container.parking import CRIU_GRACE_S
from pinfold.host.engines.container.pausing.toolchain import CRIU, HOOK
from pinfold.host.engines.container.spec import Step
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.process import Process, spawn
from pinfold.host.linux.syscalls import MS_NODEV, MS_NOSUID
from pinfold.model.units import MIB

log = logging.getLogger(__name__)

_FINDINGS = staging.STAGING / "criu"
"""criu's /run, where it notes what the kernel can do. Finding that out takes a while."""
_OPTIONS = (
    *("--no-default-config", "--images-dir", "/dump", "--work-dir", "/tmp", "-v1"),
    *("--action-script", HOOK, "--file-locks", "--tcp-established"),
    *("--empty-ns", "net", "--network-lock", "nftables"),
)
_SLEEPS = "/dev/sleeps.so"
_ENVIRONMENT = {
    "PATH": "/usr/bin",
    # Otherwise the files of /dev/shm would lose their ACLs, and the fractions of their times.
    "TAR_OPTIONS": "--format=posix --acls --xattrs --xattrs-include=user.*",
}
_OWN_MEMORY = 512 * MIB
_MOST_PROCESSES = 256
_LEAST_PATIENCE_S = 60
_SLOWEST_BYTES_PER_S = 32 * MIB
_KEPT_LOG_BYTES = 16 << 10
_ERROR = re.compile(r"Error \([^)]*\): (?!tun: Unable to create|rlimit: Can't setup)(.+)")
"""The two that it passes over are about criu's own surroundings, and do no harm."""


class CriuError(Exception):
    """criu has failed. The text is its first error, and `errors` has them all."""

    def __init__(self, *errors: str) -> None:
        super().__init__(errors[0])
        self.errors = errors


@dataclass(frozen=True, slots=True)
class Job:
    """A job is one run of criu, on the images in `dump`."""

    toolchain: Path
    cgroup: SessionCgroup
    """criu's own, which must not exist yet."""
    dump: Path
    most_bytes: int
    """The most that the dump may hold."""
    steps: Sequence[Step]
    """More steps for the launcher, which takes them in the directory that becomes criu's root."""
    arguments: Sequence[str]
    stages: Sequence[str]


class Criu:
    """Follows a running criu from stage to stage."""

    def __init__(
        self, supervisor: Process, lines: asyncio.StreamReader, answers: int, log: int, job: Job
    ) -> None:
        self.supervisor = supervisor
        self.exit_code: int | None = None
        self.worked_s = 0.0
        """How long the server has waited for criu."""
        self._lines, self._answers, self._log = lines, os.fdopen(answers, "wb", 0), log
        self._patience_s = _LEAST_PATIENCE_S + job.most_bytes // _SLOWEST_BYTES_PER_S
        self._waits = False
        self._to_reap: list[int] = []

    @property
    def was_killed(self) -> bool:
        return (self.exit_code or 0) > 128

    async def reach(self, stage: str) -> str:
        """Let criu go on to a stage, and return the pid of the first process, if it has one."""
        word, detail = await self._advance()
        if word != stage:
            raise self._failure(f"{word} {detail}")
        self._waits = True
        return detail

    async def finish(self) -> None:
        word, detail = await self._advance()
        if self.exit_code != 0:
            raise self._failure(f"{word} {detail}")

    async def abandon(self) -> None:
        """Have criu undo its work, and wait for its end. The supervisor sets the deadline."""
        self.hang_up()
        while self.exit_code is None:
            await self._read()

    def hang_up(self) -> None:
        self._answers.close()

    def reap_later(self, pid: int) -> None:
        """Note a process that may end as criu's child or tracee, when the server cannot reap it."""
        with contextlib.suppress(ProcessLookupError):
            self._to_reap.append(os.pidfd_open(pid))

    def reap(self) -> None:
        """Reap those that have ended. The server has inherited them, now that criu is gone."""
        while self._to_reap:
            with closing_fd(self._to_reap.pop()) as process, contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PIDFD, process, os.WEXITED | os.WNOHANG)

    async def _advance(self) -> tuple[str, str]:
        if self._waits:
            self._waits = False
            with contextlib.suppress(BrokenPipeError):
                self._answers.write(b"\n")
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._patience_s):
                return await self._read()
        except TimeoutError:
            raise CriuError(f"CRIU did not finish in {self._patience_s} s") from None
        finally:
            self.worked_s += time.monotonic() - began

    async def _read(self) -> tuple[str, str]:
        line = await self._lines.readline() or b"exit 137"
        word, _, detail = line.decode(errors="replace").strip().partition(" ")
        if word == "exit":
            self.exit_code = int(detail)
        return word, detail

    def _failure(self, last_said: str) -> CriuError:
        log = os.pread(self._log, _KEPT_LOG_BYTES, 0).decode(errors="replace")
        return CriuError(*_ERROR.findall(log) or [f"CRIU ended with: {last_said}"])


@contextlib.asynccontextmanager
async def running(job: Job) -> AsyncIterator[Criu]:
    """Start criu. It is killed after the block, so `abandon` it if its processes live on."""
    _FINDINGS.mkdir(mode=0o700, exist_ok=True)
    environment = _ENVIRONMENT | {"STAGES": " ".join(job.stages)}
    if job.arguments[0] == "dump":
        environment["LD_PRELOAD"] = _SLEEPS
    async with contextlib.AsyncExitStack() as stack:
        errors = stack.enter_context(closing_fd(os.memfd_create("criu")))
        (their_input, answers), (said, their_output) = os.pipe(), os.pipe()
        output = stack.enter_context(os.fdopen(said, "rb", 0))
        with closing_fd(their_input), closing_fd(their_output), closing_fd(answers):
            fds = their_input, their_output, errors
            supervisor = spawn(command_line(_steps(job)), fds, environment)
            criu = Criu(supervisor, lines := asyncio.StreamReader(), os.dup(answers), errors, job)
        stack.push_async_callback(lambda: uninterrupted(_end(criu, job.cgroup)))
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), output
        )
        stack.callback(transport.close)
        yield criu
        log.info(
            "criu %s took %d ms in %s", job.arguments[0], criu.worked_s * 1000, job.cgroup.name
        )


async def _end(criu: Criu, cgroup: SessionCgroup) -> None:
    try:
        others = []
        for pid in cgroup.pids() - {criu.supervisor.pid}:
            with contextlib.suppress(OSError):
                others.append(Process(pid))
                criu.reap_later(pid)
        # Membership is checked again with the pidfds open, in case a pid was reused.
        members = cgroup.pids()
        criu.supervisor.kill()
        await cgroup.destroy(criu.supervisor)
        # A process leaves its cgroup a moment before it lets go of its children.
        await asyncio.gather(*(each.wait() for each in others if each.pid in members))
    finally:
        criu.supervisor.kill()
        criu.reap()
        criu.hang_up()


def _steps(job: Job) -> Iterator[Step]:
    yield spec.die_with_this_process()
    yield from _own_cgroup(job.cgroup, job.most_bytes + _OWN_MEMORY)
    root = str(job.toolchain)
    yield from [("unshare_mounts",), ("bind", root, root), ("make_read_only", root)]
    yield "chdir", root
    yield spec.mount("proc", "proc", MS_NOSUID | MS_NODEV)
    yield spec.mount("sysfs", "sys", MS_NOSUID | MS_NODEV)
    for name, mode in (("dev", "755"), ("mnt", "755"), ("tmp", "1777")):
        yield spec.mount("tmpfs", name, MS_NOSUID, f"mode={mode},size=16m")
    yield from (("bind_file", f"/dev/{name}", f"dev/{name}") for name in spec.DEVICES)
    yield from [("mkdir", "dev/pts"), spec.mount("devpts", "dev/pts", MS_NOSUID, "newinstance")]
    yield "bind_file", str(staging.STAGED_SLEEPS), f".{_SLEEPS}"
    yield "bind", str(_FINDINGS), "run"
    yield "bind", str(job.dump), "dump"
    yield from job.steps
    yield ("pivot_root",)
    yield "supervise", str(CRIU_GRACE_S)
    yield spec.FIRST_TO_BE_KILLED
    yield "run_the_rest", CRIU, *job.arguments, *_OPTIONS


def _own_cgroup(cgroup: SessionCgroup, most_bytes: int) -> Iterator[Step]:
    directories = dict.fromkeys(cgroup.path(each) for each in ("memory", "pids"))
    yield from (("mkdir", each) for each in directories)
    yield "write", cgroup.path("pids", "pids.max"), str(_MOST_PROCESSES)
    if not cgroup.is_v2:
        yield "write", cgroup.path("memory", "memory.oom_control"), "0"
    for each in memory_settings("", most_bytes, most_bytes, v2=cgroup.is_v2):
        step = "write", cgroup.path(each.controller, each.file), each.value
        yield spec.tolerating(each.tolerated_error, step)
    members = "cgroup.procs" if cgroup.is_v2 else "tasks"
    yield from (("write", f"{each}/{members}", "0") for each in directories)


async def take_steps(steps: Iterable[Step]) -> list[int]:
    """Have the launcher take steps, and return the descriptors that it sends back."""
    argv = command_line([spec.die_with_this_process(), *steps, ("finish",)])
    ours, theirs = socket.socketpair()
    with ours, closing_fd(os.memfd_create("steps")) as report:
        with theirs:
            launcher = spawn(argv, [theirs.fileno(), report, report], {})
        if code := await uninterrupted(launcher.wait()):
            said = os.pread(report, 4096, 0).decode(errors="replace").strip()
            raise CriuError(said or f"the launcher's exit code was {code}")
        return socket.recv_fds(ours, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]
