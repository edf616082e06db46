"""Measures the space that a tree takes, even while it is being written."""

import os
import stat

from pinfold.host.trees.jobs.cursor import Cursor
from pinfold.host.trees.jobs.inodes import ENTRY_BYTES
from pinfold.model.errors import ConflictError


class Tally:
    """Adds up allocated bytes, counting a file with several names once."""

    def __init__(self) -> None:
        self.total = 0
        self._linked: set[int] = set()

    def add(self, status: os.stat_result) -> None:
        if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
            if status.st_ino in self._linked:
                return
            self._linked.add(status.st_ino)
        self.total += max(status.st_blocks * 512, ENTRY_BYTES)


def measure(root: str) -> int:
    tally = Tally()
    with Cursor(root) as cursor:
        pending = [os.listdir(cursor.fd)]
        while pending[-1] or cursor.names:
            if not pending[-1]:
                try:
                    cursor.leave()
                except (ConflictError, FileNotFoundError):
                    # Giving up would let a writer escape its limit by moving directories about.
                    cursor.jump(cursor.names)
                del pending[len(cursor.names) + 1 :]
            elif status := cursor.find(name := pending[-1].pop()):
                tally.add(status)
                if stat.S_ISDIR(status.st_mode) and cursor.try_enter(name):
                    pending.append(os.listdir(cursor.fd))
    return tally.total
