"""Kills processes in the session that uses the most, when memory or pids run short.

The kernel would kill the largest process instead, which may be a modest neighbour's. So a thread
polls, more often as room shrinks, and kills a little before the limit. If a session grows faster
than the thread reacts, the envelope blocks every process that asks for more memory.
"""

import asyncio
import contextlib
import heapq
import logging
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from pinfold.host.cgroups import gauges, sockets
from pinfold.host.cgroups.envelope import Envelope
from pinfold.host.cgroups.tree import CgroupTree, SessionCgroup
from pinfold.model.units import GIB, MIB

log = logging.getLogger(__name__)

Shortage = Literal["memory", "processes", "sockets"]

_GROWTH_PER_CPU, _FORKS_PER_CPU = 2 * GIB, 4000
"""About how much memory one processor can fill in a second, and how many processes it can start."""
_LEAST_FORKING_S = 0.2
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 1
_HIGHEST_PRIORITY = -20
_DEATH_PATIENCE_S = 1
_RELEASE_PATIENCE_S = 5
_RELAPSE_S = 5
_FIRST_PENALTY = 4 * MIB
_SOCKETS_WORTH_COUNTING = 32 * MIB
_SESSIONS_WORTH_COUNTING = 8
_SOCKETS_SHARE_OF_MEMORY = 1 / 32
"""The share of memory that one session's sockets may hold when `tcp_mem` cannot be read.

It is half of the usual value of `tcp_mem`.
"""
_COUNTING_SHARE_OF_TIME = 0.05


@dataclass(frozen=True, slots=True)
class Kill:
    """Announces that processes of a session are about to be killed, and for what shortage."""

    session: str
    shortage: Shortage
    commands: frozenset[int]
    """The channels of the commands that lose a process. If empty, the whole session dies."""


class HogKiller:
    """Kills processes of the largest session, from a thread, just before a shared limit is hit."""

    def __init__(
        self, tree: CgroupTree, envelope: Envelope, on_kill: Callable[[Kill], None]
    ) -> None:
        """Start watching. `on_kill` runs on the event loop, before the loop sees the deaths."""
        self._on_kill = on_kill
        self._tree = tree
        self._envelope = envelope
        self._loop = asyncio.get_running_loop()
        self._cpus = len(os.sched_getaffinity(0))
        self._penalties: dict[str, tuple[int, float]] = {}
        self._emptied: dict[str, float] = {}
        self._next_count = 0.0
        self._closing = threading.Event()
        envelope.stall_at_limit(True)
        self._thread = threading.Thread(target=self._watch, name="hog killer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop watching, and leave the choice of victim to the kernel again."""
        self._closing.set()
        self._thread.join()
        self._envelope.stall_at_limit(False)

    def _watch(self) -> None:
        with contextlib.suppress(PermissionError):
            # This thread races the hog, and is needed most when the machine is busy.
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _HIGHEST_PRIORITY)
        pause: float = 0
        while not self._closing.wait(pause):
            try:
                self._check_sockets()
                forking_s = max(self._check_processes() / _FORKS_PER_CPU, _LEAST_FORKING_S)
                growing_s = self._check_memory() / _GROWTH_PER_CPU
                pause = min(min(forking_s, growing_s) / self._cpus, _LONGEST_PAUSE_S)
                pause = max(pause, _SHORTEST_PAUSE_S)
            except Exception:
                log.exception("the sandboxes' cgroup could not be checked")
                pause = _LONGEST_PAUSE_S

    def _check_memory(self) -> int:
        """Kill if memory is short, and return how many more bytes the sessions may take."""
        room, stalled = self._envelope.memory_room(), self._envelope.is_stalled()
        if room > 0 and not stalled:
            return room
        machine = gauges.machine_memory()
        if stalled:
            # The kernel has dropped every cache that it could, so what is left is in use.
            machine = machine._replace(reclaimable_slab=0)
        sessions, now = self._tree.sessions(), time.monotonic()
        self._emptied = {name: at for name, at in self._emptied.items() if name in sessions}
        uses = {name: cgroup.memory_bytes(machine) for name, cgroup in sessions.items()}
        room = self._envelope.memory_ceiling() - sum(uses.values())
        if room > 0 and not (stalled and self._envelope.is_stalled()):
            return 0
        # A killed session's memory comes back a little later. Until then, kill no other session.
        candidates = [n for n in uses if now < self._emptied.get(n, now) + _RELEASE_PATIENCE_S]
        if not candidates:
            return 0
        name = max(candidates, key=uses.__getitem__)
        cgroup = sessions[name]
        if name not in self._emptied and not self._free(name, cgroup, "memory", max(-room, 0)):
            # What it holds belongs to no process, such as files in /dev/shm.
            self._emptied[name] = now
            self._announce(Kill(name, "memory", frozenset()))
            _kill(cgroup, cgroup.guest_pids())
        return 0

    def _check_processes(self) -> int:
        """Kill a command if pids are short, and return how many more processes may start."""
        if (room := self._envelope.process_room()) > 0 or not (sessions := self._tree.sessions()):
            return room
        name = max(sessions, key=lambda each: sessions[each].process_count())
        if commands := sessions[name].commands():
            number = max(commands, key=lambda each: gauges.process_count(commands[each]))
            self._announce(Kill(name, "processes", frozenset([number])))
            with gauges.unless_gone():
                # Refuse the command's forks, so that it cannot replace the killed processes.
                (commands[number] / "pids.max").write_text("0")
            _kill(sessions[name], gauges.members(commands[number]))
            # Killed processes count until the guest reaps them. Kill no other command meanwhile.
            deadline = time.monotonic() + _DEATH_PATIENCE_S
            while gauges.process_count(commands[number]) and time.monotonic() < deadline:
                self._check_memory()
                time.sleep(_SHORTEST_PAUSE_S)
        return 0

    def _check_sockets(self) -> None:
        """Kill processes of sessions whose sockets hold too much. Cgroups only throttle sockets."""
        if (started := time.monotonic()) < self._next_count:
            return
        busy = sockets.machine_bytes() > _SOCKETS_WORTH_COUNTING
        sessions = self._tree.sessions() if busy else {}
        self._tree.uncharged.in_sockets = _uncharged_in_sockets(sessions)
        spent = time.monotonic() - started
        self._next_count = started + max(spent / _COUNTING_SHARE_OF_TIME, _LONGEST_PAUSE_S)
        if not sessions:
            return
        machine, allowance = gauges.machine_memory(), sockets.machine_allowance()
        most = allowance // 2 if allowance else int(machine.total * _SOCKETS_SHARE_OF_MEMORY)
        for name, cgroup in sessions.items():
            held = cgroup.socket_bytes() + self._tree.uncharged.in_sockets.get(name, 0)
            if held > _SOCKETS_WORTH_COUNTING:
                own = cgroup.memory_bytes(machine) - self._tree.uncharged.in_dumps.get(name, 0)
                excess = max(held - most, own - cgroup.memory_limit())
                if excess > 0:
                    self._free(name, cgroup, "sockets", excess)

    def _free(self, name: str, cgroup: SessionCgroup, shortage: Shortage, need: int) -> bool:
        """Kill a session's largest processes to free `need` bytes. Return False if it has none."""
        # The penalty doubles each time, so that new processes cannot keep other sessions waiting.
        penalty, at = self._penalties.get(name, (0, 0.0))
        penalty = 2 * penalty if time.monotonic() < at + _RELAPSE_S else 0
        penalty = max(penalty, _FIRST_PENALTY)
        processes = [
            (gauges.resident_bytes(pid), pid, number)
            for number, directory in cgroup.commands().items()
            for pid in gauges.members(directory)
        ]
        victims, freed = {}, 0
        for size, pid, number in sorted(processes, reverse=True):
            if freed >= need + penalty:
                break
            victims[pid], freed = number, freed + size
        if not victims:
            return False
        self._announce(Kill(name, shortage, frozenset(victims.values())))
        if _kill(cgroup, victims):
            self._penalties = {name: (penalty, time.monotonic())}
        if name in self._tree.uncharged.in_sockets:
            self._tree.uncharged.in_sockets = _uncharged_in_sockets(self._tree.sessions())
        return True

    def _announce(self, kill: Kill) -> None:
        def tell() -> None:
            log.warning("session %s pays for a shortage of %s", kill.session, kill.shortage)
            self._on_kill(kill)

        self._loop.call_soon_threadsafe(tell)


def _kill(cgroup: SessionCgroup, pids: Iterable[int]) -> bool:
    """Kill processes, wait up to a second, and say whether all died. A frozen one does not."""
    with contextlib.ExitStack() as stack:
        held = {}
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                held[pid] = os.pidfd_open(pid)
                stack.callback(os.close, held[pid])
        # Membership is checked again with the pidfds open, in case a pid was reused.
        pidfds = [held[pid] for pid in held.keys() & cgroup.pids()]
        for pidfd in pidfds:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
        deadline = time.monotonic() + _DEATH_PATIENCE_S
        return all(_exits_by(pidfd, deadline) for pidfd in pidfds)


def _uncharged_in_sockets(sessions: dict[str, SessionCgroup]) -> dict[str, int]:
    guests = {name: pids[0] for name, each in sessions.items() if (pids := each.guest_pids())}
    busiest = heapq.nlargest(_SESSIONS_WORTH_COUNTING, guests, lambda n: sockets.count(guests[n]))
    found = {n: sockets.queued_bytes(guests[n]) - sessions[n].socket_bytes() for n in busiest}
    return {name: size for name, size in found.items() if size > 0}


def _exits_by(pidfd: int, deadline: float) -> bool:
    exits = select.poll()
    exits.register(pidfd, select.POLLIN)
    return bool(exits.poll(max(deadline - time.monotonic(), 0) * 1000))
