"""Each container is tied to as many processors as it has vCPUs, since programs count those.

The kernel cannot move a tied thread to an idle processor. So the server does, when busy containers
share one processor while another has less to do.
"""

import asyncio
import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Set
from pathlib import Path
from typing import TypeVar

from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.threads import in_thread

_Who = TypeVar("_Who", bound=Hashable)

_FULL = 0.9
"""A processor that was busy for this share of the time may have kept threads waiting."""
_MEASURING_S = 0.5
_LEAST_USE = 0.03
"""A container that uses less of a processor is not worth moving, nor worth moving away from."""
_LEAST_GAIN = 1.25
_MOST_PASSES = 4


class Affinities:
    """Chooses the processors of containers, and changes them when they are crowded."""

    def __init__(self) -> None:
        self._users = Counter(dict.fromkeys(os.sched_getaffinity(0), 0))
        self._tied: dict[SessionCgroup, frozenset[int]] = {}
        self._ticks: dict[int, tuple[int, int]] = {}

    def tie(self, cgroup: SessionCgroup, guest: int, count: int) -> None:
        """Tie a guest that has run nothing to the processors that have the fewest containers."""
        self._record(cgroup, set(sorted(self._users, key=self._users.__getitem__)[:count]))
        os.sched_setaffinity(guest, self._tied[cgroup])

    def adopt(self, cgroup: SessionCgroup, guest: int) -> None:
        self._record(cgroup, os.sched_getaffinity(guest) & self._users.keys())

    def release(self, cgroup: SessionCgroup) -> None:
        self._users.subtract(self._tied.pop(cgroup, ()))

    async def balance(self) -> None:
        """Spread the busy containers, if a processor that several share has been full."""
        # One that has every processor is left to the kernel.
        movable = [each for each, cpus in self._tied.items() if len(cpus) < len(self._users)]
        if len(movable) < 2:
            return
        before, self._ticks = self._ticks, await in_thread(_read_ticks)
        if not any(self._users[cpu] > 1 for cpu in _full(before, self._ticks)):
            return
        uses = await _measure(movable)
        tied = {each: self._tied[each] for each in uses if each in self._tied}
        for cgroup, old, new in plan_moves(tied, uses, self._users.keys() & self._ticks.keys()):
            if cgroup in self._tied:
                self._record(cgroup, self._tied[cgroup] - {old} | {new})
                await in_thread(_move_threads, cgroup, old, new)

    def _record(self, cgroup: SessionCgroup, cpus: Set[int]) -> None:
        self.release(cgroup)
        self._tied[cgroup] = frozenset(cpus)
        self._users.update(cpus)


def plan_moves(
    tied: Mapping[_Who, Set[int]], uses: Mapping[_Who, float], cpus: Set[int]
) -> Iterator[tuple[_Who, int, int]]:
    """Yield who should leave which processor for which. `uses` are in processors kept busy.

    A move must leave a container with clearly less competition, so that none goes to and fro.
    """
    shares = {who: uses[who] / len(own) for who, own in tied.items() if own}
    loads = dict.fromkeys(cpus, 0.0)
    for who, share in shares.items():
        for cpu in tied[who] & cpus:
            loads[cpu] += share
    for who, share in shares.items():
        if share < _LEAST_USE:
            continue
        others = set(cpus - tied[who])
        for old in sorted(tied[who] & cpus, key=loads.__getitem__, reverse=True):
            new = min(others, key=loads.__getitem__, default=None)
            if new is None or loads[old] - share <= loads[new] * _LEAST_GAIN + _LEAST_USE:
                break
            others.remove(new)
            loads[old] -= share
            loads[new] += share
            yield who, old, new


def _read_ticks() -> dict[int, tuple[int, int]]:
    """Return the idle time and the whole time of each processor that is online."""
    ticks = {}
    for number, line in re.findall(r"(?m)^cpu(\d+) (.*)", Path("/proc/stat").read_text()):
        user, nice, system, idle, waiting, *rest = map(int, line.split()[:8])
        ticks[int(number)] = idle + waiting, user + nice + system + idle + waiting + sum(rest)
    return ticks


def _full(before: Mapping[int, tuple[int, int]], now: Mapping[int, tuple[int, int]]) -> list[int]:
    return [
        cpu
        for cpu in before.keys() & now.keys()
        if now[cpu][0] - before[cpu][0] <= (1 - _FULL) * (now[cpu][1] - before[cpu][1])
    ]


async def _measure(cgroups: list[SessionCgroup]) -> dict[SessionCgroup, float]:
    """Return how many processors each cgroup keeps busy."""

    def read() -> dict[SessionCgroup, int]:
        return {each: each.cpu_ms() for each in cgroups}

    began, before = time.monotonic(), await in_thread(read)
    await asyncio.sleep(_MEASURING_S)
    elapsed_ms, after = (time.monotonic() - began) * 1000, await in_thread(read)
    return {each: max(after[each] - before[each], 0) / elapsed_ms for each in cgroups}


def _move_threads(cgroup: SessionCgroup, old: int, new: int) -> None:
    """Swap one processor for another in the affinity of each thread, whatever else it chose.

    A thread may be born of one that has not moved yet, so passes are made until one finds none.
    """
    for _ in range(_MOST_PASSES):
        moved = False
        for thread in cgroup.threads():
            with contextlib.suppress(OSError):  # It has ended.
                cpus = os.sched_getaffinity(thread)
                if old in cpus and new not in cpus:
                    os.sched_setaffinity(thread, cpus - {old} | {new})
                    moved = True
        if not moved:
            return
