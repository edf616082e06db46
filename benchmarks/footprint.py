"""What a number of sandboxes cost in memory, counted three ways.

Much of it is the kernel's, which names no owner, so the machine must be otherwise quiet.
"""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchmarks.installation import Installation
from benchmarks.rows import SizeRow
from pinfold.model.home import home_label

_SETTLE_S = 10
"""For the kernel to free what the launches left, and for the pool to refill."""


@dataclass(frozen=True)
class Footprint:
    """In bytes. Only the difference between two has a meaning."""

    unavailable: int
    """Misses caches, which the kernel could drop."""
    parts: dict[str, int]
    """Misses the pages that the kernel takes without a label."""
    charged: int
    """Misses what the server made for a sandbox: its cgroups, its volume, its way out."""

    @classmethod
    def take(cls, pinfold: Installation) -> Self:
        time.sleep(_SETTLE_S)
        machine, root = _kilobyte_fields(Path("/proc/meminfo")), _memory_cgroup(pinfold.home)
        guests = {pid for path in root.rglob("cgroup.procs") for pid in path.read_text().split()}
        parts = {
            # Kernel stacks are in VmallocUsed.
            "kernel": sum(machine[n] for n in ("Slab", "Percpu", "VmallocUsed", "PageTables")),
            "cached files": machine["Cached"] + machine["Buffers"],
            "guest": sum(map(_anonymous, guests)),
            "server": _anonymous(pinfold.pid),
            "gateway": _anonymous(_gateway(pinfold.home)),
        }
        usage = (root / name for name in ("memory.current", "memory.usage_in_bytes"))
        charged = sum(int(path.read_text()) for path in usage if path.exists())
        available = machine["MemAvailable"] + _free_on_processors()
        return cls(machine["MemTotal"] - available, parts, charged)

    def since(self, before: Self, work: str, *, sandboxes: int, target: float) -> list[SizeRow]:
        def row(what: str, size: int, target: float | None = None) -> SizeRow:
            return SizeRow(work, what, size / sandboxes / 1e6, target=target)

        parts = {name: size - before.parts[name] for name, size in self.parts.items()}
        return [
            row("fall in available memory", self.unavailable - before.unavailable, target),
            row("sum of the parts", sum(parts.values()), target),
            *(row(f"part: {name}", size) for name, size in parts.items()),
            row("charged to its cgroup", self.charged - before.charged),
        ]


def _kilobyte_fields(path: Path) -> dict[str, int]:
    found = re.findall(r"(?m)^(\w+): +(\d+) kB", path.read_text())
    return {name: int(size) * 1024 for name, size in found}


def _anonymous(pid: int | str) -> int:
    return _kilobyte_fields(Path(f"/proc/{pid}/smaps_rollup"))["Anonymous"]


def _free_on_processors() -> int:
    """Each keeps a list of free pages, up to hundreds of megabytes, that meminfo counts as used."""
    counts = re.findall(r"(?m)^ +count: +(\d+)", Path("/proc/zoneinfo").read_text())
    return sum(map(int, counts)) * os.sysconf("SC_PAGE_SIZE")


def _memory_cgroup(home: Path) -> Path:
    top = Path("/sys/fs/cgroup")
    return next((top / "memory" if (top / "memory").is_dir() else top).rglob(home_label(home)))


def _gateway(home: Path) -> str:
    log = str(home / "run/network/gateway.log")
    return next(
        pid for pid in filter(str.isdigit, os.listdir("/proc")) if _standard_error(pid) == log
    )


def _standard_error(pid: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/fd/2")
    except OSError:
        return None
