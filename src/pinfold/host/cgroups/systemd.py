"""Asking systemd for a delegated cgroup that lasts as long as the sandboxes in it."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pinfold.model.errors import UnavailableError

_SCOPE_STOP_TIMEOUT_S = 10
_INFINITY = 2**64 - 1


def runs() -> bool:
    return Path("/run/systemd/system").is_dir()


def is_delegated(directory: Path) -> bool:
    """systemd marks a delegated unit's cgroup. With DelegateSubgroup, processes are one below."""
    marks = {"trusted.delegate", "user.delegate"}
    return any(marks.intersection(os.listxattr(each)) for each in (directory, directory.parent))


def is_to_be_outlived(directory: Path) -> bool:
    """Whether this process is a service whose stop is meant to leave its children running."""
    if directory.suffix != ".service":
        return False
    ask = ["systemctl", "show", "--property=MainPID,KillMode", directory.name]
    said = subprocess.run(ask, capture_output=True, text=True, check=False).stdout
    return set(said.split()) == {f"MainPID={os.getpid()}", "KillMode=process"}


def start_placeholder() -> int:
    """A process that lasts as long as this one. A scope with no process in it would end."""
    reader, _held_until_exit = os.pipe()
    try:
        actions = [(os.POSIX_SPAWN_DUP2, reader, 0)]
        return os.posix_spawnp("cat", ["cat"], {}, file_actions=actions)
    finally:
        os.close(reader)


def start_scope(unit: str, pid: int, *, beside: Path | None = None) -> None:
    """Moves `pid` there, soon. `beside` is the cgroup of a service whose ceilings it takes."""
    properties: list[Sequence[object]] = [
        ("PIDs", "au", 1, pid),
        ("Delegate", "b", "true"),
        # Guests ignore SIGTERM, so each shutdown of the machine waits this long for them.
        ("TimeoutStopUSec", "t", _SCOPE_STOP_TIMEOUT_S * 1_000_000),
        ("CollectMode", "s", "inactive-or-failed"),
        *(_like(beside) if beside else [("TasksMax", "t", _INFINITY)]),
    ]
    call = ["busctl", "call", "--", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"]
    call += ["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"]
    call += [
        unit,
        "fail",
        str(len(properties)),
        *(str(w) for each in properties for w in each),
        "0",
    ]
    result = subprocess.run(call, capture_output=True, text=True, check=False)
    if result.returncode:
        raise no_scope(result.stderr.strip())


def no_scope(cause: str) -> UnavailableError:
    return UnavailableError(
        f"systemd did not give the server a cgroup ({cause}). "
        "Run it as `systemd-run --scope -p Delegate=yes pinfold serve`."
    )


def _like(service: Path) -> list[Sequence[object]]:
    def ceiling(file: str) -> list[int]:
        words = (service / file).read_text().split()
        return [_INFINITY if word == "max" else int(word) for word in words]

    quota, period = ceiling("cpu.max")
    per_second = _INFINITY if quota == _INFINITY else quota * 1_000_000 // period
    return [
        ("Description", "s", f"Sandboxes of {service.name}"),
        ("Slice", "s", service.parent.name if service.parent.suffix == ".slice" else "-.slice"),
        # Units stop in reverse, so at a shutdown the server still has its sandboxes to save.
        ("Before", "as", 1, service.name),
        ("MemoryMax", "t", *ceiling("memory.max")),
        ("TasksMax", "t", *ceiling("pids.max")),
        ("CPUQuotaPerSecUSec", "t", per_second),
    ]
