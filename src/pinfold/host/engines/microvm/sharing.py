"""This module counts a dump's memory against the machines that map it.

The kernel charges those pages to the server, which wrote them, and keeps them for as long as any
of the machines runs.
"""

import collections
import re
from dataclasses import dataclass

from pinfold.host.cgroups.sockets import Uncharged


@dataclass(frozen=True, slots=True)
class MappedDump:
    """Identifies the file that a machine maps. QEMU's name ends in it, for the next server."""

    device: int
    inode: int
    size_bytes: int

    @property
    def suffix(self) -> str:
        return f".{self.device}.{self.inode}.{self.size_bytes}"

    @staticmethod
    def named_in(name: str, most_bytes: int) -> "MappedDump | None":
        if not (found := re.search(r"\.(\d{1,20})\.(\d{1,20})\.(\d{1,20})$", name)):
            return None
        return MappedDump(int(found[1]), int(found[2]), min(int(found[3]), most_bytes))


class Shares:
    """Splits each dump's size evenly among the sessions that map it."""

    def __init__(self, uncharged: Uncharged) -> None:
        self._uncharged = uncharged
        self._mapped: dict[str, MappedDump] = {}

    def add(self, session: str, dump: MappedDump) -> None:
        self._mapped[session] = dump
        self._publish()

    def remove(self, session: str) -> None:
        if self._mapped.pop(session, None):
            self._publish()

    def _publish(self) -> None:
        sharers = collections.Counter(self._mapped.values())
        self._uncharged.in_dumps = {
            session: dump.size_bytes // sharers[dump] for session, dump in self._mapped.items()
        }
