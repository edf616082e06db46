"""Spares a stream of large buffers the cost of fresh memory."""

from functools import cache

from pinfold.model.units import MIB


@cache
def keep_freed_buffers() -> None:
    """Have glibc keep up to 8 MiB of freed memory for the next buffer.

    It gives back to the kernel what passes twice the largest block freed so far, and then a stream
    spends more time on page faults than on copying. Freeing a block does no harm anywhere else.
    """
    bytes(4 * MIB)
