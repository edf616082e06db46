"""The limits on all of a home's sessions together, which leave the host room of its own."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.cgroups import gauges
from pinfold.host.cgroups.placement import V2
from pinfold.host.cgroups.tree import Directories
from pinfold.model.capacity import Load
from pinfold.model.errors import UnavailableError
from pinfold.model.units import MIB, format_size

_LEAST_RESERVE = 512 * MIB
_LEAST_MEMORY = 64 * MIB
_SAFELY_BELOW = 0.9
_LEEWAY = 64 * MIB
"""How far sessions that hold more than their share may still grow."""


@dataclass(frozen=True, slots=True)
class CapacityOptions:
    """None is as much as suits the machine."""

    memory: int | None
    reserve: int | None
    processes: int | None


class Envelope:
    def __init__(self, roots: Sequence[Directories], options: CapacityOptions) -> None:
        """The last of `roots` is this server's. Adopted sessions may be in the others."""
        self._v2 = V2 in roots[-1] and "memory" not in roots[-1]
        self._limit_file = "memory.max" if self._v2 else "memory.limit_in_bytes"
        self._memory, self._pids = (self._places(roots, each) for each in ("memory", "pids"))

        most, self._confiner = gauges.tightest(self._memory[0].parent, self._limit_file)
        self._confinement = most
        most = min(most, gauges.machine_memory().total)
        self._reserve = options.reserve or min(max(most // 10, _LEAST_RESERVE), most // 2)
        if most - self._reserve < _LEAST_MEMORY:
            raise UnavailableError(
                f"The server may use {format_size(most)} of memory, and its reserve of "
                f"{format_size(self._reserve)} leaves sandboxes none. Lower capacity.reserve in "
                "config.toml."
            )
        self._memory_limit = min(most - self._reserve, options.memory or most) // MIB * MIB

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
        if self._confiner:
            held = gauges.held_memory(self._confiner, machine, v2=self._v2)
            available = min(available, self._confinement - held)
        return Load(
            memory=sum(self._held(machine).values()),
            memory_limit=self._memory_limit,
            processes=sum(self._processes().values()),
            process_limit=self._process_limit,
            host_available=max(0, available),
            reserve=self._reserve,
        )

    def enforce(self) -> None:
        """Bring the kernel's limits in line. Repeat it; it blocks while caches are dropped.

        Sessions that were adopted under a higher limit are not killed to meet a lower one: it
        follows their use down.
        """
        for own in (self._memory[0], self._pids[0]):
            own.mkdir(exist_ok=True)  # In v1 it can go with an earlier server's, if they share it.
        counts = self._processes()
        for root, count in counts.items():
            share = self._process_limit - (sum(counts.values()) - count)
            _set(root / "pids.max", max(share, 0))
        held = self._held(gauges.machine_memory())
        for root, own_bytes in held.items():
            share = (self._memory_limit - (sum(held.values()) - own_bytes)) // MIB * MIB
            with gauges.unless_gone():
                if own_bytes >= share * _SAFELY_BELOW:
                    current = gauges.number(root / self._limit_file)
                    share = max(share, min(current, own_bytes + _LEEWAY))
                _set(root / self._limit_file, share)

    def hoarder(self) -> str | None:
        """The session with the most memory that no kill frees, if that is a tenth of the limit."""
        hoards = {}
        for root in self._memory:
            with gauges.unless_gone():
                if gauges.ownerless_memory(root, v2=self._v2):
                    for session in filter(Path.is_dir, root.iterdir()):
                        with gauges.unless_gone():
                            hoards[session.name] = gauges.ownerless_memory(session, v2=self._v2)
        if sum(hoards.values()) < self._memory_limit // 10:
            return None
        return max(hoards, key=hoards.__getitem__)

    def _held(self, machine: gauges.MachineMemory) -> dict[Path, int]:
        found = {}
        for root in self._memory:
            with gauges.unless_gone():
                found[root] = gauges.held_memory(root, machine, v2=self._v2)
        return found

    def _processes(self) -> dict[Path, int]:
        found = {}
        for root in self._pids:
            with gauges.unless_gone():
                found[root] = gauges.number(root / "pids.current")
        return found

    def _places(self, roots: Sequence[Directories], controller: str) -> list[Path]:
        """This server's first. In v1, two servers' roots may differ in one hierarchy alone."""
        key = V2 if self._v2 else controller
        return list(dict.fromkeys(each[key] for each in reversed(roots) if key in each))


def _set(file: Path, limit: int) -> None:
    with gauges.unless_gone():
        try:
            if gauges.number(file) != limit:
                file.write_text(str(limit))
        except OSError as error:
            # v1 refuses a limit that it cannot reclaim down to just now.
            if error.errno not in (errno.EBUSY, errno.EINTR):
                raise
