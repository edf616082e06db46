"""Looks at the threads of a container, for what criu would drop or trip over."""

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.pausing import DumpError
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.seccomp import call_number

_CONFINEMENT = (
    *("Uid", "Gid", "Groups", "NoNewPrivs", "Seccomp", "Seccomp_filters"),
    *("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"),
)
_HARDENING = ("Speculation_Store_Bypass", "SpeculationIndirectBranch", "x86_Thread_features")
"""criu does not restore these, so a thread must have them as the guest does."""
_KCMP_FILES, _KCMP_FS = 2, 3
_MARK = 1 << 62
"""See guest/mark.h."""
_LOCKS = re.compile(rb"(?m)^Max file locks +\S+ +(\d+)")


@dataclass(frozen=True, slots=True)
class Thread:
    """Holds a thread's id on the host, and the lines of its status."""

    id: int
    status: dict[str, str]

    @property
    def process(self) -> int:
        return int(self.status["Tgid"])

    @property
    def id_inside(self) -> str:
        return self.status["NSpid"].split()[-1]

    @property
    def confinement(self) -> str:
        return ";".join(self.status.get(key, "") for key in _CONFINEMENT)

    def __str__(self) -> str:
        return f"process {self.status['NStgid'].split()[-1]} ({self.status['Name']!r})"


def list_threads(cgroup: SessionCgroup) -> list[Thread]:
    threads = []
    for number in cgroup.threads():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            text = Path(f"/proc/{number}/status").read_bytes().decode(errors="replace")
            lines = (line.partition(":") for line in text.split("\n"))
            status = {key: value.strip() for key, _, value in lines}
            if "VmSize" in status:  # Otherwise it is exiting.
                threads.append(Thread(number, status))
    return threads


def refuse_traced(threads: Collection[Thread]) -> None:
    for thread in threads:
        if thread.status["TracerPid"] != "0":
            raise DumpError(f"{thread} is being traced, as by a debugger")


def refuse_what_would_be_lost(threads: Collection[Thread], guest: int) -> None:
    """Check the threads of a container that criu has stopped."""
    by_id = {each.id: each for each in threads}
    if guest not in by_id:
        raise DumpError("its first process is gone")
    for thread in threads:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if fault := _fault_of(thread, by_id[guest]):
                raise DumpError(f"{thread} {fault}")


def _fault_of(thread: Thread, guest: Thread) -> str | None:
    if thread.status["TracerPid"] != guest.status["TracerPid"]:
        return "could not be stopped"
    if any(thread.status.get(key) != guest.status.get(key) for key in _HARDENING):
        return "has turned on a protection of the processor, which cannot be restored"
    if thread.id != thread.process:
        kcmp, kinds = call_number("kcmp"), (_KCMP_FILES, _KCMP_FS)
        if any(linux.kcmp(thread.process, thread.id, kind, number=kcmp) for kind in kinds):
            return "has a thread with directories or descriptors of its own"
    locks = _LOCKS.search(Path(f"/proc/{thread.id}/limits").read_bytes())
    if locks and int(locks[1]) <= _MARK:
        return "is confined by Landlock, MDWE or a limit on file locks, which cannot be restored"
    return None
