"""This module says which cgroup files limit a session or the gateway, and to what."""

import errno
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pinfold.host.linux.files import write_small
from pinfold.model.machine.execution import Resources
from pinfold.model.units import MIB

_GUEST_RESERVE_MIB = 128
_GUEST_RESERVE_PROCESSES = 256
_MOST_FOR_V1_SOCKETS_MIB = 256
_CPU_PERIOD_US = 100_000


class Setting(NamedTuple):
    """A setting is a value for one file, whose path is relative to the session's cgroup."""

    controller: str
    file: str
    value: str
    tolerated_error: int = 0


@functools.lru_cache(64)
def limit_settings(resources: Resources, *, v2: bool) -> list[Setting]:
    """List the writes that limit a session, in an order that suits any earlier limits.

    The commands, in `work`, get what was asked for. The whole session gets a reserve on top, so
    that the guest keeps answering when a command is killed at its limit.
    """
    memory, processes = resources.memory_mib, resources.processes
    quota = resources.vcpus * _CPU_PERIOD_US
    settings = [
        Setting("pids", "work/pids.max", str(processes)),
        Setting("pids", "pids.max", str(processes + _GUEST_RESERVE_PROCESSES)),
    ]
    for place, mib in (("work/", memory), ("", memory + _GUEST_RESERVE_MIB)):
        sockets = min(memory // 2, _MOST_FOR_V1_SOCKETS_MIB)
        settings += memory_settings(place, mib * MIB, sockets * MIB, v2=v2)
    if v2:
        return [*settings, Setting("cpu", "cpu.max", f"{quota} {_CPU_PERIOD_US}")]
    # v1 refuses a quota above an ancestor's, which is then the tighter limit. So the earlier quota
    # is lifted first, or it would stay.
    quotas = (("-1", 0), (str(quota), errno.EINVAL))
    return [*settings, *(Setting("cpu", "cpu.cfs_quota_us", *each) for each in quotas)]


def memory_settings(place: str, most: int, most_in_sockets: int, *, v2: bool) -> list[Setting]:
    """List the writes that limit a cgroup to `most` bytes, and keep it from swapping past that."""
    # A kernel that does not count swap has no file for it.
    if v2:
        return [
            Setting("memory", f"{place}memory.max", str(most)),
            Setting("memory", f"{place}memory.swap.max", "0", errno.ENOENT),
        ]
    with_swap = f"{place}memory.memsw.limit_in_bytes"
    return [
        # The limit with swap may never be the lower of the two.
        Setting("memory", with_swap, "-1", errno.ENOENT),
        Setting("memory", f"{place}memory.limit_in_bytes", str(most)),
        Setting("memory", with_swap, str(most), errno.ENOENT),
        # v1 counts a socket only if the very cgroup that makes it has a limit for sockets.
        Setting("memory", f"{place}memory.kmem.tcp.limit_in_bytes", str(most_in_sockets)),
    ]


def write_settings(settings: Iterable[Setting], path: Callable[[str, str], str]) -> None:
    """Write each setting to the `path` of its controller and file."""
    for controller, file, value, tolerated_error in settings:
        try:
            write_small(path(controller, file), value)
        except OSError as error:
            if error.errno != tolerated_error:
                raise
