"""This module makes, limits, freezes and removes the cgroups of one home.

    pinfold-HOME/        all sessions: the envelope
      SESSION/           the guest and its commands: their limits, plus a reserve
        work/            the commands: the limits that were asked for
          USER/          made by the guest: a user's limits
            COMMAND/
    pinfold-HOME-gateway/

The reserve lets the guest keep answering when a command in `work` is killed at its limit.
"""

import asyncio
import contextlib
import errno
import json
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from pinfold.host.cgroups import gauges, placement
from pinfold.host.cgroups.gateway import gateway_directory
from pinfold.host.cgroups.placement import V2
from pinfold.host.cgroups.sockets import Uncharged
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.process import Process
from pinfold.model.errors import UnavailableError
from pinfold.model.home import home_label
from pinfold.model.io.durable import write_durably
from pinfold.model.machine.execution import Resources
from pinfold.model.units import MIB

_GUEST_RESERVE_MIB = 128
_GUEST_RESERVE_PROCESSES = 256
_MOST_FOR_V1_SOCKETS_MIB = 256
_CPU_PERIOD_US = 100_000
_FREEZE_TIMEOUT_S = 30
_DEATH_TIMEOUT_S = 120
_GUEST_CONTROLLERS = ("pids", "memory", "cpu")
_V1_MEMORY_FILES = ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes")
_V2_MEMORY_FILES = ("memory.max", "memory.swap.max")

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
        self._earlier = [
            roots
            for roots in recorded_roots(home, record)
            if roots != self._roots and any(path.exists() for path in all_directories(roots))
        ]
        self.roots = (*self._earlier, self._roots)
        """Every root below which sessions may be, ours last. `Envelope` limits them."""
        self.gateway = gateway_directory(self._roots)
        self.uncharged = Uncharged()
        every = [{c: str(path) for c, path in roots.items()} for roots in self.roots]
        write_durably(record, json.dumps(every).encode())

        pids = _directory(self._roots, "pids")
        pids.mkdir(exist_ok=True)
        if placement.is_v2():
            placement.enable_controllers(pids)

    def session(self, name: str) -> "SessionCgroup":
        return SessionCgroup(self._roots, name, prune=False, uncharged=self.uncharged)

    def sessions(self) -> dict[str, "SessionCgroup"]:
        """Return the sessions that can hold memory. Unlike `existing`, this changes nothing."""
        return {
            child.name: SessionCgroup(roots, child.name, prune=False, uncharged=self.uncharged)
            for roots in self.roots
            for child in _children(_directory(roots, "memory"))
        }

    def existing(self) -> dict[str, "SessionCgroup"]:
        found = {}
        for roots in self.roots:
            for root in roots.values():
                for child in _children(root):
                    prune = roots is not self._roots
                    found[child.name] = SessionCgroup(roots, child.name, prune, self.uncharged)
        for roots in self._earlier:
            _remove_if_empty(roots)
        return found

    def close(self) -> None:
        _remove_if_empty(self._roots)


class SessionCgroup:
    """Limits, measures, freezes and removes one session's cgroup, in every hierarchy."""

    def __init__(
        self, roots: Directories, name: str, prune: bool, uncharged: Uncharged | None = None
    ) -> None:
        self._roots = roots
        self._name = name
        self._uncharged = uncharged or Uncharged()
        self._prune = prune
        self._directories = {controller: root / name for controller, root in roots.items()}
        self._v2 = set(roots) == {V2}
        self._memory_files = _V2_MEMORY_FILES if self._v2 else _V1_MEMORY_FILES

    @property
    def runc_path(self) -> str:
        """Return the cgroup's path for runc: relative to runc's own in v1, and absolute in v2."""
        path = self._at("pids")
        return f"/{path.relative_to(placement.MOUNT)}" if self._v2 else "/".join(path.parts[-2:])

    @contextlib.contextmanager
    def create(self, owner: int) -> Iterator[list[int]]:
        """Make the cgroup, and yield the descriptors that guest/cgroupfs.h asks for."""
        if not self._v2:
            # Enable the OOM killer, or the session would block for ever at its own limit.
            self._at("memory").mkdir(parents=True, exist_ok=True)
            self._at("memory", "memory.oom_control").write_text("0")
        for controller in placement.CONTROLLERS:
            self._at(controller, "work").mkdir(parents=True, exist_ok=True)
        if self._v2:
            os.chown(self._at(V2, "cgroup.procs"), owner, owner)
        else:
            for controller in ("memory", "cpu"):
                os.chown(self._at(controller, "work", "tasks"), owner, owner)
        with contextlib.ExitStack() as stack:
            fds = []
            for controller in (V2,) if self._v2 else _GUEST_CONTROLLERS:
                # The guest may add cgroups here. The files that hold the limits stay the host's.
                os.chown(work := self._at(controller, "work"), owner, owner)
                fds.append(stack.enter_context(closing_fd(linux.open_tree(work))))
            yield fds

    async def move_guest_to_leaf(self, guest_pid: int) -> None:
        """On v2, move the running guest to a child cgroup, and enable the controllers.

        In v2 a cgroup with a process cannot limit its children. Yet the guest had to start in the
        session's cgroup, to make it the root of the cgroup namespace that all commands must lie in.
        """
        if self._v2:
            self._at(V2, "guest").mkdir()
            await asyncio.to_thread(
                self._at(V2, "guest", "cgroup.procs").write_text, str(guest_pid)
            )
            placement.enable_controllers(self._at(V2))
            placement.enable_controllers(self._at(V2, "work"))

    def limit(self, resources: Resources) -> None:
        self._limit("work", resources.memory_mib, resources.processes)
        self._limit(
            ".",
            resources.memory_mib + _GUEST_RESERVE_MIB,
            resources.processes + _GUEST_RESERVE_PROCESSES,
        )
        quota = resources.vcpus * _CPU_PERIOD_US
        if self._v2:
            self._at(V2, "cpu.max").write_text(f"{quota} {_CPU_PERIOD_US}")
        else:
            # v1 counts a socket only if the very cgroup that makes it has a limit for sockets.
            sockets = str(min(resources.memory_mib // 2, _MOST_FOR_V1_SOCKETS_MIB) * MIB)
            for child in ("work", "."):
                self._at("memory", child, "memory.kmem.tcp.limit_in_bytes").write_text(sockets)
            try:
                self._at("cpu", "cpu.cfs_quota_us").write_text(str(quota))
            except OSError as error:
                # v1 refuses a quota above an ancestor's, which is then the tighter limit.
                if error.errno != errno.EINVAL:
                    raise

    def cpu_ms(self) -> int:
        with gauges.unless_gone():
            if self._v2:
                return int(self._at(V2, "cpu.stat").read_text().split()[1]) // 1000
            return int(self._at("cpuacct", "cpuacct.usage").read_text()) // 1_000_000
        return 0

    def memory_bytes(self, machine: gauges.MachineMemory | None = None) -> int:
        """Return the session's memory, with all that its connections and the gateway hold."""
        with gauges.unless_gone():
            machine = machine or gauges.machine_memory()
            if self._v2:
                parts = [self._at(V2, "guest"), *_children(self._at(V2, "work"))]
            else:
                parts = list(_post_order(self._at("memory")))
            charged = gauges.held_memory_now(self._at("memory"), parts, machine, v2=self._v2)
            return charged + self._uncharged.of(self._name)
        return 0

    def memory_limit(self) -> int:
        """Return the session's memory limit, including the guest's reserve."""
        with gauges.unless_gone():
            return gauges.number(self._at("memory", self._memory_files[0]))
        return gauges.UNLIMITED

    def socket_bytes(self) -> int:
        with gauges.unless_gone():
            return gauges.socket_memory(self._at("memory"), v2=self._v2)
        return 0

    def process_count(self) -> int:
        return gauges.process_count(self._at("pids"))

    def commands(self) -> dict[int, Path]:
        """Return the cgroups of the session's commands, by channel number."""
        users = _children(self._at("pids", "work"))
        return {int(each.name, 16): each for user in users for each in _children(user)}

    def guest_pids(self) -> list[int]:
        return gauges.members(self._at("pids", "guest" if self._v2 else "."))

    def pids(self) -> set[int]:
        return {pid for each in _post_order(self._at("pids")) for pid in gauges.members(each)}

    def init_pid(self) -> int | None:
        """Find the host's pid for the process that is 1 inside the session."""
        for pid in self.guest_pids():
            with contextlib.suppress(OSError):
                for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
                    if line.startswith(b"NSpid:") and line.split()[-1] == b"1":
                        return pid
        return None

    @contextlib.asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        """Keep the session frozen during the block. A cgroup that is gone counts as frozen."""
        try:
            deadline = time.monotonic() + _FREEZE_TIMEOUT_S
            while not self._try_freezing():
                if time.monotonic() > deadline:
                    raise UnavailableError("The sandbox could not be paused. Try again.")
                await asyncio.sleep(0.001)
            yield
        finally:
            self.thaw()

    def thaw(self) -> None:
        file, value = ("cgroup.freeze", "0") if self._v2 else ("freezer.state", "THAWED")
        with gauges.unless_gone():
            self._at("freezer", file).write_text(value)

    async def destroy(self, dying: Process | None) -> None:
        """Wait for `dying`, the killed guest, then kill every process and remove the cgroup."""
        self.thaw()  # In v1 a frozen process cannot even die.
        try:
            async with asyncio.timeout(_DEATH_TIMEOUT_S):
                if dying:
                    await dying.wait()
                while not await asyncio.to_thread(self._try_removing):
                    await self._kill_members()
        except TimeoutError:
            raise UnavailableError(
                f"The processes in {self._at('pids')} did not die in {_DEATH_TIMEOUT_S} s. "
                "They are probably waiting for a failing disk."
            ) from None
        if self._prune:
            _remove_if_empty(self._roots)

    def _limit(self, child: str, memory_mib: int, processes: int) -> None:
        memory = str(memory_mib * MIB)
        self._at("pids", child, "pids.max").write_text(str(processes))
        limit, swap = (self._at("memory", child, name) for name in self._memory_files)
        limit.write_text(memory)
        if swap.exists():
            swap.write_text("0" if self._v2 else memory)

    def _try_freezing(self) -> bool:
        with gauges.unless_gone():
            if self._v2:
                self._at(V2, "cgroup.freeze").write_text("1")
                return "frozen 1" in self._at(V2, "cgroup.events").read_text()
            self._at("freezer", "freezer.state").write_text("FROZEN")
            return self._at("freezer", "freezer.state").read_text().strip() == "FROZEN"
        return True

    def _tree(self) -> Iterator[Path]:
        """Yield every directory of the cgroup, children first."""
        for directory in set(self._directories.values()):
            yield from _post_order(directory)

    def _try_removing(self) -> bool:
        for directory in self._tree():
            try:
                with gauges.unless_gone():
                    directory.rmdir()
            except OSError as error:
                if error.errno == errno.EBUSY:
                    return False
                raise
        return True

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
        return _directory(self._directories, controller).joinpath(*names)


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


def all_directories(roots: Directories) -> list[Path]:
    """List the cgroups that a server makes directly below its own."""
    return [*roots.values(), gateway_directory(roots)]


def _remove_if_empty(roots: Directories) -> None:
    for directory in all_directories(roots):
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
