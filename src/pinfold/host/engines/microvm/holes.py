"""This module limits the holes in a dump's memory to as many as preload/holes.c can cover."""

import errno
import os
from collections.abc import Iterator

from pinfold.model.units import MIB

MOST_HOLES = 16384
"""Each takes two of the 65,530 mappings that Linux allows a process."""


def limit_holes(file: int) -> None:
    """Fill the smallest holes with zeroes, until at most MOST_HOLES are left. It blocks."""
    holes = sorted(_holes(file), key=len, reverse=True)
    for hole in holes[MOST_HOLES:]:
        at = hole.start
        while at < hole.stop:
            at += os.pwrite(file, bytes(min(hole.stop - at, MIB)), at)


def _holes(file: int) -> Iterator[range]:
    size, end = os.fstat(file).st_size, 0
    while end < size and (start := os.lseek(file, end, os.SEEK_HOLE)) < size:
        try:
            end = os.lseek(file, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            end = size
        yield range(start, end)
