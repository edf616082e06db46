"""This module finds, limits, freezes and removes the cgroups of one home.

    pinfold-HOME/        all sessions: the envelope
      SESSION/           the guest and its commands: their limits, plus a reserve
        work/            the commands: the limits that were asked for
          USER/          made by the guest: a user's limits
            COMMAND/
    pinfold-HOME-gateway/

The launcher makes a session's, by the steps in `engines/container/spec.py`.
"""

import asyncio
import contextlib
import errno
import json
import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from pathlib import Path

from pinfold.host.cgroups import gauges, placement
from pinfold.host.cgroups.gateway import gateway_directory
from pinfold.host.cgroups.limits import limit_settings, write_settings
from pinfold.host.cgroups.placement import V2
from pinfold.host.cgroups.sockets import Uncharged
from pinfold.host.linux.files import read_small, write_small
from pinfold.host.linux.process import Process
from pinfold.host.linux.seccomp import call_number
from pinfold.host.threads import in_thread
from pinfold.model.errors import UnavailableError
from pinfold.model.home import home_label
from pinfold.model.io.durable import write_durably
from pinfold.model.machine.execution import Resources

_FREEZE_TIMEOUT_S = 30
_FREEZE_PATIENCE_S = 0.1
_THAW_S = 0.05
_DEATH_TIMEOUT_S = 120
_V1_STATES = ("THAWED", "FROZEN")
_USUAL_CHILDREN = (("pids", "work/user-0"), ("pids", "work"), ("memory", "work"), ("cpu", "work"))

Directories = Mapping[str, Path]
"""One cgroup's directory in each hierarchy, by controller."""


class CgroupTree:
    """Manages one home's root cgroups, including any that an earlier server left sessions in."""

    def __init__(self, home: Path, record: Path, chosen_parent: Path | None) -> None:
        name = home_label(home)
        own = placement.own_cgroups()
        if placement.is_v2():
            own = {V2: placement.claim_v2_parent(name, chosen_parent)}
        self._roots = {controller: path / name for controller, path in own.items()}
        # Sessions stay where an earlier server put them, which may have had another cgroup.
        earlier = [
            roots
            for roots in recorded_roots(home, record)
            if any(path.exists() for path in self._disused(roots))
        ]
        self.roots = (*earlier, self._roots)
        """Every root below which sessions may be, ours last. `Envelope` limits them."""
        self.gateway = gateway_directory(self._roots)
        self.uncharged = Uncharged()
        every = [{c: str(path) for c, path in roots.items()} for roots in self.roots]
        write_durably(record, json.dumps(every).encode())

        self._joined = placement.for_sessions(self._roots)
        self.make_roots()

    def make_roots(self) -> None:
        """Make the cgroups that hold all sessions. On v1, systemd removes empty ones."""
        for root in self._joined.values():
            root.mkdir(parents=True, exist_ok=True)
        if placement.is_v2():
            placement.enable_controllers(self._roots[V2])
        elif "cpuset" in self._joined:
            placement.hand_down_cpuset(self._joined["cpuset"])

    def session(self, name: str) -> "SessionCgroup":
        return SessionCgroup(self._joined, name, self.uncharged)

    def sessions(self) -> dict[str, "SessionCgroup"]:
        """Return the sessions that can hold memory. Unlike `existing`, this changes nothing."""
        return {
            child.name: SessionCgroup(roots, child.name, self.uncharged)
            for roots in self.roots
            for child in _children(_directory(roots, "memory"))
        }

    def existing(self) -> dict[str, "SessionCgroup"]:
        """Return every session's cgroup, and remove the roots of earlier servers that are empty."""
        names = [
            {root: {child.name for child in _children(root)} for root in roots.values()}
            for roots in self.roots
        ]
        found = {}
        for name in {name for each in names for children in each.values() for name in children}:
            # On v1, servers may share a root in some hierarchies. A session's own show it most.
            counts = [sum(name in children for children in each.values()) for each in names]
            roots = self.roots[counts.index(max(counts))]
            found[name] = SessionCgroup(roots, name, self.uncharged, self._disused(roots))
        for roots in self.roots:
            _remove_if_empty(self._disused(roots))
        return found

    def close(self) -> None:
        _remove_if_empty(all_directories(self._roots))

    def _disused(self, roots: Directories) -> set[Path]:
        return set(all_directories(roots)) - set(all_directories(self._roots))


class SessionCgroup:
    """Limits, measures, freezes and removes one session's cgroup, in every hierarchy."""

    def __init__(
        self,
        roots: Directories,
        name: str,
        uncharged: Uncharged | None = None,
        disused: Iterable[Path] = (),
    ) -> None:
        """`disused` has the roots of an earlier server, which go with their last session."""
        self.controllers = tuple(roots)
        self.is_v2 = self.controllers == (V2,)
        self._roots = roots
        self.name = name
        self._uncharged = uncharged or Uncharged()
        self._disused = disused

    def bare(self) -> "SessionCgroup":
        """Return a copy to send to the worker, without the figures of every other session."""
        return SessionCgroup(self._roots, self.name)

    def joined(self) -> "SessionCgroup":
        """Return a copy without the hierarchies that sessions skip, which an adopted one lists."""
        return SessionCgroup(placement.for_sessions(self._roots), self.name, self._uncharged)

    def path(self, controller: str, below: str = "") -> str:
        """Return a path in the cgroup as text, which costs a tenth of what a `Path` does."""
        directory = f"{_directory(self._roots, controller)}/{self.name}"
        return f"{directory}/{below}" if below else directory

    def limit(self, resources: Resources) -> None:
        """Change the limits that the launcher set."""
        write_settings(limit_settings(resources, v2=self.is_v2), self.path)

    def cpu_ms(self) -> int:
        with gauges.unless_gone():
            if self.is_v2:
                return int(read_small(self.path(V2, "cpu.stat")).split()[1]) // 1000
            return int(read_small(self.path("cpuacct", "cpuacct.usage"))) // 1_000_000
        return 0

    def memory_bytes(self, machine: gauges.MachineMemory | None = None) -> int:
        """Return the session's memory, with all that its connections and the gateway hold."""
        with gauges.unless_gone():
            machine = machine or gauges.machine_memory()
            if self.is_v2:
                parts = [self._at(V2, "guest"), *_children(self._at(V2, "work"))]
            else:
                parts = list(_post_order(self._at("memory")))
            charged = gauges.held_memory_now(self._at("memory"), parts, machine, v2=self.is_v2)
            return charged + self._uncharged.of(self.name)
        return 0

    def memory_limit(self) -> int:
        """Return the session's memory limit, including the guest's reserve."""
        with gauges.unless_gone():
            file = "memory.max" if self.is_v2 else "memory.limit_in_bytes"
            return gauges.number(self._at("memory", file))
        return gauges.UNLIMITED

    def socket_bytes(self) -> int:
        with gauges.unless_gone():
            return gauges.socket_memory(self._at("memory"), v2=self.is_v2)
        return 0

    def process_count(self) -> int:
        return gauges.process_count(self._at("pids"))

    def commands(self) -> dict[int, Path]:
        """Return the cgroups of the session's commands, by channel number."""
        users = _children(self._at("pids", "work"))
        return {int(each.name, 16): each for user in users for each in _children(user)}

    def guest_pids(self) -> list[int]:
        return gauges.members(self._at("pids", "guest" if self.is_v2 else "."))

    def pids(self) -> set[int]:
        return {pid for each in _post_order(self._at("pids")) for pid in gauges.members(each)}

    def threads(self) -> Iterator[int]:
        for pid in sorted(self.pids()):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                yield from map(int, os.listdir(f"/proc/{pid}/task"))

    def init_pid(self) -> int | None:
        """Find the host's pid for the process that is 1 inside the session."""
        for pid in self.guest_pids():
            with contextlib.suppress(OSError):
                for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
                    if line.startswith(b"NSpid:") and line.split()[-1] == b"1":
                        return pid
        return None

    @contextlib.asynccontextmanager
    async def frozen(self, *, may_run_kvm: bool = False) -> AsyncIterator[None]:
        """Keep the session frozen during the block. A cgroup that is gone counts as frozen.

        Before Linux 6.13, KVM adds a kernel thread, with which v2 freezes the others but never
        says so. Those cannot return to their programs, so it is enough that all have gone to sleep.
        """
        try:
            await self._freeze(may_run_kvm)
            yield
        finally:
            self.thaw()

    def thaw(self) -> None:
        self._set_freezer("", frozen=False)

    def freeze_commands(self, guest: int) -> None:
        """Keep all but the guest from running, until `thaw_commands`. All must be stopped now."""
        if not self.is_v2:
            self._at("freezer", "work").mkdir(exist_ok=True)
            for pid in set(gauges.members(self._at("freezer"))) - {guest}:
                with contextlib.suppress(ProcessLookupError):
                    write_small(self.path("freezer", "work/cgroup.procs"), str(pid))
        self._set_freezer("work/", frozen=True)

    def thaw_commands(self) -> None:
        self._set_freezer("work/", frozen=False)

    def _set_freezer(self, place: str, *, frozen: bool) -> None:
        file, values = ("cgroup.freeze", "01") if self.is_v2 else ("freezer.state", _V1_STATES)
        with contextlib.nullcontext() if frozen else gauges.unless_gone():
            write_small(self.path("freezer", place + file), values[frozen])

    def kill_all(self) -> None:
        """Send SIGKILL to every process, so that none that is frozen will run again."""
        held = []
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                held.append(Process(pid))
        # Membership is checked again with the pidfds open, in case a pid was reused.
        members = self.pids()
        for process in held:
            if process.pid in members:
                process.kill()

    async def destroy(self, dying: Process | None) -> None:
        """Wait for `dying`, the killed guest, then kill every process and remove the cgroup."""
        self.thaw()  # In v1 a frozen process cannot even die.
        self.thaw_commands()
        try:
            async with asyncio.timeout(_DEATH_TIMEOUT_S):
                if dying:
                    await dying.wait()
                while not await in_thread(self._try_removing):
                    await self._kill_members()
        except TimeoutError:
            raise UnavailableError(
                f"The processes in {self._at('pids')} did not die in {_DEATH_TIMEOUT_S} s. "
                "They are probably waiting for a failing disk."
            ) from None
        _remove_if_empty(self._disused)

    async def _freeze(self, may_run_kvm: bool) -> None:
        began = looked = time.monotonic()
        patience = _FREEZE_PATIENCE_S
        while not self._try_freezing(may_run_kvm):
            if time.monotonic() > began + _FREEZE_TIMEOUT_S:
                raise UnavailableError("The sandbox could not be paused. Try again.")
            if time.monotonic() > looked + patience:
                # A thread cannot freeze while the guest is answering its call. If the guest froze
                # at just that moment, it must be let to finish. It then rests (guest/size/size.c).
                if await in_thread(self._has_thread_in_sysinfo):
                    self.thaw()
                    await asyncio.sleep(_THAW_S)
                    # The cause may instead be a slow call, which each thaw lets start again.
                    patience *= 1.5
                looked = time.monotonic()
            await asyncio.sleep(0.001)

    def _has_thread_in_sysinfo(self) -> bool:
        call = b"%d " % call_number("sysinfo")
        for thread in self.threads():
            with contextlib.suppress(OSError):
                if read_small(f"/proc/{thread}/syscall").startswith(call):
                    return True
        return False

    def _try_freezing(self, may_run_kvm: bool) -> bool:
        with gauges.unless_gone():
            if self.is_v2:
                self._at(V2, "cgroup.freeze").write_text("1")
                if "frozen 1" in self._at(V2, "cgroup.events").read_text():
                    return True
                return may_run_kvm and all(map(gauges.is_asleep, self._tree()))
            self._at("freezer", "freezer.state").write_text("FROZEN")
            return self._at("freezer", "freezer.state").read_text().strip() == "FROZEN"
        return True

    def _tree(self) -> Iterator[Path]:
        """Yield every directory of the cgroup, children first."""
        for directory in self._directories():
            yield from _post_order(directory)

    def _directories(self) -> set[Path]:
        return {self._at(controller) for controller in self.controllers}

    def _try_removing(self) -> bool:
        # Most sessions have only these below them, and listing a cgroup is slow.
        for controller, child in _USUAL_CHILDREN:
            with contextlib.suppress(OSError):
                os.rmdir(self.path(controller, child))
        return all(map(_remove_with_children, self._directories()))

    async def _kill_members(self) -> None:
        dying = []
        for directory in self._tree():
            held = []
            for pid in gauges.members(directory):
                with contextlib.suppress(ProcessLookupError):
                    held.append(Process(pid))
                    break  # One from each is enough: the guest's death takes the others.
            # Membership is checked again with the pidfd open, in case the pid was reused.
            dying += [process for process in held if process.pid in gauges.members(directory)]
        for process in dying:
            process.kill()
        await asyncio.gather(asyncio.sleep(0.005), *(process.wait() for process in dying))

    def _at(self, controller: str, *names: str) -> Path:
        return Path(self.path(controller, "/".join(names)))


def _directory(directories: Directories, controller: str) -> Path:
    return directories.get(controller) or directories[V2]


def _children(directory: Path) -> list[Path]:
    try:
        # Two links mean no subdirectory, which spares listing dozens of control files.
        if directory.stat().st_nlink == 2:
            return []
        with os.scandir(directory) as entries:
            return [Path(entry.path) for entry in entries if entry.is_dir()]
    except FileNotFoundError:
        return []


def _post_order(directory: Path) -> Iterator[Path]:
    for child in _children(directory):
        yield from _post_order(child)
    yield directory


def _remove_with_children(directory: Path) -> bool:
    """Remove a cgroup with its children, unless one of them still has a process."""
    if _remove_unless_busy(directory):
        return True
    return all(map(_remove_with_children, _children(directory))) and _remove_unless_busy(directory)


def _remove_unless_busy(directory: Path) -> bool:
    try:
        with gauges.unless_gone():
            directory.rmdir()
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True


def all_directories(roots: Directories) -> list[Path]:
    """List the cgroups that a server makes directly below its own."""
    return [*roots.values(), gateway_directory(roots)]


def _remove_if_empty(directories: Iterable[Path]) -> None:
    for directory in directories:
        with contextlib.suppress(OSError):
            directory.rmdir()


def recorded_roots(home: Path, record: Path) -> list[Directories]:
    """Read the roots that servers of this home recorded, ignoring those of a copied home."""
    try:
        every = json.loads(record.read_bytes())
    except FileNotFoundError:
        return []
    return [
        {controller: Path(path) for controller, path in roots.items()}
        for roots in every
        if all(Path(path).name == home_label(home) for path in roots.values())
    ]
