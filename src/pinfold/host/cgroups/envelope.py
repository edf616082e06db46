"""The envelope limits all of a home's sessions together, to leave the host room of its own."""

import errno
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.cgroups import gauges
from pinfold.host.cgroups.placement import V2
from pinfold.host.cgroups.sockets import Uncharged
from pinfold.host.cgroups.tree import Directories
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.capacity import Load
from pinfold.model.units import GIB, MIB, format_size

_LEAST_RESERVE = 512 * MIB
_LEAST_MEMORY = 64 * MIB
_SAFELY_BELOW = 0.9
_MARGIN = 0.05
"""The share of each limit that is still free when killing starts in the largest session."""
_LEAST_FOR_GATEWAY, _MOST_FOR_GATEWAY = 384 * MIB, 4 * GIB
_LEEWAY = 64 * MIB
"""How far sessions that hold more than their share may still grow."""


@dataclass(frozen=True, slots=True)
class CapacityOptions:
    """These are the `capacity` settings. None picks a default from the machine's size."""

    memory: int | None
    reserve: int | None
    processes: int | None


class Envelope:
    """Sets and measures the limits on memory and processes that all sessions share."""

    def __init__(
        self, roots: Sequence[Directories], options: CapacityOptions, uncharged: Uncharged
    ) -> None:
        """Set the limits. The last of `roots` is this server's; the rest are earlier servers'."""
        self._uncharged = uncharged
        self._stalling = False
        self._inherited_memory = self._inherited_processes = True
        """Whether adopted sessions may still use what an earlier, higher limit allowed."""
        self._v2 = V2 in roots[-1] and "memory" not in roots[-1]
        self._limit_file = "memory.max" if self._v2 else "memory.limit_in_bytes"
        self._memory, self._pids = (self._places(roots, each) for each in ("memory", "pids"))

        most, self._limiting_ancestor = gauges.tightest(self._memory[0].parent, self._limit_file)
        self._ancestor_limit = most
        most = min(most, gauges.machine_memory().total)
        self._reserve = options.reserve or min(max(most // 10, _LEAST_RESERVE), most // 2)
        if most - self._reserve < _LEAST_MEMORY:
            raise UnavailableError(
                f"The server may use {format_size(most)} of memory, and its reserve of "
                f"{format_size(self._reserve)} leaves sandboxes none. Lower capacity.reserve in "
                "config.toml."
            )
        self._memory_limit = min(most - self._reserve, options.memory or most) // MIB * MIB
        half = self._reserve // 2 // MIB * MIB
        self.gateway_memory = min(max(half, _LEAST_FOR_GATEWAY), _MOST_FOR_GATEWAY)

        # However many sandboxes fork to their limits, the host keeps pids of its own.
        pids = min(
            gauges.tightest(self._pids[0].parent, "pids.max")[0],
            *(gauges.number(Path("/proc/sys/kernel", each)) for each in ("pid_max", "threads-max")),
        )
        self._process_limit = min(pids * 3 // 4, options.processes or pids)
        self.enforce()

    def measure(self) -> Load:
        machine = gauges.machine_memory()
        available = machine.available
        if self._limiting_ancestor:
            held = gauges.held_memory(self._limiting_ancestor, machine, v2=self._v2)
            available = min(available, self._ancestor_limit - held)
        return Load(
            memory=sum(self._held(machine).values()) + self._uncharged.total(),
            memory_limit=self._memory_limit,
            processes=sum(self._processes().values()),
            process_limit=self._process_limit,
            host_available=max(0, available),
            reserve=self._reserve,
        )

    def enforce(self) -> None:
        """Update the kernel's limits. Call it regularly; it blocks while caches are dropped.

        Sessions that were adopted under a higher limit are not killed to meet a lower one.
        Instead, the kernel's limit is lowered gradually, as their use falls.
        """
        counts = self._processes()
        self._inherited_processes &= sum(counts.values()) >= self._process_limit * _SAFELY_BELOW
        for root, count in counts.items():
            share = self._process_limit - (sum(counts.values()) - count)
            _set(root / "pids.max", max(share, 0))
        held = self._held(machine := gauges.machine_memory())
        if self._inherited_memory:
            # That figure lags, and would miss what was taken just before the server started.
            uncached = self._uncached(machine)
            held = {root: max(size, uncached.get(root, 0)) for root, size in held.items()}
        self._inherited_memory &= sum(held.values()) >= self._memory_limit * _SAFELY_BELOW
        for root, own_bytes in held.items():
            share = (self._memory_limit - (sum(held.values()) - own_bytes)) // MIB * MIB
            with gauges.unless_gone():
                if own_bytes >= share * _SAFELY_BELOW:
                    current = gauges.number(root / self._limit_file)
                    share = max(share, min(current, own_bytes + _LEEWAY))
                _set(root / self._limit_file, share)
                if self._v2 and self._stalling:
                    self._throttle(root)

    def stall_at_limit(self, stall: bool) -> None:
        """Choose whether processes wait at the memory limit, or the kernel kills one."""
        self._stalling = stall
        for root in self._memory:
            with gauges.unless_gone():
                if not self._v2:
                    (root / "memory.oom_control").write_text(str(int(stall)))
                elif stall:
                    self._throttle(root)
                else:
                    (root / "memory.high").write_text("max")

    def reapply(self) -> None:
        """Set all the limits again, on roots that have been made anew."""
        self.enforce()
        self.stall_at_limit(self._stalling)

    def is_stalled(self) -> bool:
        """Say whether processes are blocked at the shared memory limit. It is always False on v2.

        This is the surest sign of a shortage, since the kernel has already dropped all caches.
        """
        for root in () if self._v2 else self._memory:
            with gauges.unless_gone():
                if gauges.is_under_oom(root):
                    used = gauges.number(root / "memory.usage_in_bytes")
                    if used > gauges.number(root / self._limit_file) - self._margin():
                        return True
        return False

    def memory_ceiling(self) -> int:
        """Return the sessions' total memory past which the largest one has processes killed."""
        if not self._inherited_memory:
            return self._memory_limit - self._margin()
        limits = _each(self._memory, lambda root: gauges.number(root / self._limit_file))
        return sum(limits.values()) + self._uncharged.total() - self._margin()

    def memory_room(self) -> int:
        """Estimate quickly what is left below the ceiling. Do not kill on this alone."""
        ceiling = self.memory_ceiling() - self._uncharged.total()
        used = sum(_each(self._memory, lambda root: gauges.used_memory(root, v2=self._v2)).values())
        if used < ceiling:
            return ceiling - used
        machine = gauges.machine_memory()
        uncached = self._uncached(machine)
        return ceiling - max(sum(uncached.values()), sum(self._held(machine).values()))

    def process_room(self) -> int:
        """Return how many more processes and threads may start before some are killed."""
        if self._inherited_processes:
            return self._process_limit
        return int(self._process_limit * (1 - _MARGIN)) - sum(self._processes().values())

    def _margin(self) -> int:
        margin = int(self._memory_limit * _MARGIN) // MIB * MIB
        return min(margin, _LEEWAY // 2) if self._inherited_memory else margin

    def _throttle(self, root: Path) -> None:
        """Set `memory.high` to slow the cgroup near its limit: v2 cannot pause the OOM killer."""
        limit = gauges.number(root / self._limit_file)
        _set(root / "memory.high", max(limit - self._margin(), limit // 2))

    def _held(self, machine: gauges.MachineMemory) -> dict[Path, int]:
        return _each(self._memory, lambda root: gauges.held_memory(root, machine, v2=self._v2))

    def _uncached(self, machine: gauges.MachineMemory) -> dict[Path, int]:
        return _each(self._memory, lambda root: gauges.uncached_memory(root, machine, v2=self._v2))

    def _processes(self) -> dict[Path, int]:
        return _each(self._pids, lambda root: gauges.number(root / "pids.current"))

    def _places(self, roots: Sequence[Directories], controller: str) -> list[Path]:
        """List a controller's distinct roots, ours first. Two servers may share one in v1."""
        key = V2 if self._v2 else controller
        return list(dict.fromkeys(each[key] for each in reversed(roots) if key in each))


def _each(roots: Sequence[Path], read: Callable[[Path], int]) -> dict[Path, int]:
    found = {}
    for root in roots:
        with gauges.unless_gone():
            found[root] = read(root)
    return found


def _set(file: Path, limit: int) -> None:
    with gauges.unless_gone():
        try:
            if gauges.number(file) != limit:
                file.write_text(str(limit))
        except OSError as error:
            # v1 refuses a limit that it cannot reclaim down to just now.
            if error.errno not in (errno.EBUSY, errno.EINTR):
                raise
