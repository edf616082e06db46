"""Looks at the threads of a container, for what criu would drop or trip over."""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.pausing import DumpError
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.seccomp import call_number
from pinfold.model.units import KIB, format_size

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


def check_open_files(
    threads: Collection[Thread], drives: Collection[str], most_bytes: int
) -> dict[str, list[int]]:
    """Return the size and time of each open file of a drive. Refuse a dump over `most_bytes`.

    A dump holds deleted files that are open, and each process's own copy of memory that it shares
    with its parent.
    """
    stamps, deleted, sizes = {}, set(), []
    inside = tuple(f"{drive}/" for drive in drives)
    for process in (each for each in threads if each.id == each.process):
        size = int(process.status["RssAnon"].split()[0]) * KIB
        for link, found in _open_files(process.id):
            if found.st_nlink and inside and (path := os.readlink(link)).startswith(inside):
                stamps[path] = [found.st_size, found.st_mtime_ns]
            elif not found.st_nlink and (found.st_dev, found.st_ino) not in deleted:
                deleted.add((found.st_dev, found.st_ino))
                size += found.st_blocks * 512
        sizes.append((size, str(process)))
    if sum(size for size, _ in sizes) > most_bytes:
        raise DumpError(
            f"its memory and its deleted files come to more than {format_size(most_bytes)}, and "
            f"{max(sizes)[1]} has the most"
        )
    return {path: stamp for path, stamp in stamps.items() if not path.endswith(" (deleted)")}


def _open_files(pid: int) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((found := os.stat(link := f"/proc/{pid}/fd/{name}")).st_mode):
                    yield link, found
