"""This module measures the memory of connections that the kernel charges to no session."""

import contextlib
import resource
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

_PAGE = resource.getpagesize()
_LISTENING = b"0A"


@dataclass(slots=True)
class Uncharged:
    """Records the bytes of memory that each session holds outside its cgroup.

    Each mapping is replaced whole, since two threads read it.
    """

    in_gateway: Mapping[str, int] = field(default_factory=dict)
    in_sockets: Mapping[str, int] = field(default_factory=dict)
    """The bytes in sockets, chiefly unaccepted connections, which belong to no cgroup yet."""
    in_dumps: Mapping[str, int] = field(default_factory=dict)
    """A restored microVM's share of the dump that it maps."""

    def of(self, session: str) -> int:
        return sum(each.get(session, 0) for each in self._kinds())

    def total(self) -> int:
        return sum(sum(each.values()) for each in self._kinds())

    def _kinds(self) -> tuple[Mapping[str, int], ...]:
        return self.in_gateway, self.in_sockets, self.in_dumps


def machine_bytes() -> int:
    """Return what all of the machine's TCP and UDP sockets hold, in every namespace."""
    lines = map(bytes.split, Path("/proc/net/sockstat").read_bytes().splitlines())
    return sum(int(words[-1]) for words in lines if words[0] in (b"TCP:", b"UDP:")) * _PAGE


def machine_allowance() -> int | None:
    """Return TCP's memory-pressure threshold in bytes, or None if `tcp_mem` is hidden here."""
    try:
        return int(Path("/proc/sys/net/ipv4/tcp_mem").read_text().split()[1]) * _PAGE
    except FileNotFoundError:
        return None


def count(pid: int) -> int:
    """Count the TCP sockets in the network namespace of a process."""
    total = 0
    for name in ("sockstat", "sockstat6"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = map(bytes.split, Path(f"/proc/{pid}/net/{name}").read_bytes().splitlines())
            total += sum(int(words[2]) for words in lines if words[0] in (b"TCP:", b"TCP6:"))
    return total


def queued_bytes(pid: int) -> int:
    """Add up the TCP queues in a process's namespace. It is slow: the kernel walks them all."""
    total = 0
    for name in ("tcp", "tcp6"):
        with (
            contextlib.suppress(FileNotFoundError, ProcessLookupError),
            open(f"/proc/{pid}/net/{name}", "rb") as table,
        ):
            next(table)
            for line in table:
                state, queues = line.split(None, 5)[3:5]
                if state != _LISTENING:
                    total += sum(int(each, 16) for each in queues.split(b":"))
    return total
