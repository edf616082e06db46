"""This module asks systemd for a delegated cgroup that lasts as long as its sandboxes."""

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
    """Look for systemd's mark of delegation, which DelegateSubgroup puts on the parent."""
    marks = {"trusted.delegate", "user.delegate"}
    return any(marks.intersection(os.listxattr(each)) for each in (directory, directory.parent))


def is_to_be_outlived(directory: Path) -> bool:
    """Say whether this process is a service whose stop should leave its children running."""
    if directory.suffix != ".service":
        return False
    ask = ["systemctl", "show", "--property=MainPID,KillMode", directory.name]
    said = subprocess.run(ask, capture_output=True, text=True, check=False).stdout
    return set(said.split()) == {f"MainPID={os.getpid()}", "KillMode=process"}


def start_placeholder() -> int:
    """Start an idle process that exits with the server, since systemd ends an empty scope."""
    reader, _held_until_exit = os.pipe()
    try:
        actions = [(os.POSIX_SPAWN_DUP2, reader, 0)]
        return os.posix_spawnp("cat", ["cat"], {}, file_actions=actions)
    finally:
        os.close(reader)


def start_scope(unit: str, pid: int, *, beside: Path | None = None) -> None:
    """Ask systemd to move `pid` to a new scope, with the limits of the service `beside`.

    The move may happen after this returns.
    """
    properties: list[Sequence[object]] = [
        ("PIDs", "au", 1, pid),
        ("Delegate", "b", "true"),
        # Guests ignore SIGTERM, so each shutdown of the machine waits this long for them.
        ("TimeoutStopUSec", "t", _SCOPE_STOP_TIMEOUT_S * 1_000_000),
        ("CollectMode", "s", "inactive-or-failed"),
        *(_properties_like(beside) if beside else [("TasksMax", "t", _INFINITY)]),
    ]
    call = ["busctl", "call", "--", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"]
    call += ["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"]
    call += [unit, "fail", str(len(properties))]
    call += [*(str(word) for each in properties for word in each), "0"]
    result = subprocess.run(call, capture_output=True, text=True, check=False)
    if result.returncode:
        raise no_scope(result.stderr.strip())


def no_scope(cause: str) -> UnavailableError:
    return UnavailableError(
        f"systemd did not give the server a cgroup ({cause}). "
        "Run it as `systemd-run --scope -p Delegate=yes pinfold serve`."
    )


def _properties_like(service: Path) -> list[Sequence[object]]:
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
