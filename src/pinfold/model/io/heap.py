"""Tunes glibc's allocator, so that streaming large buffers causes fewer page faults."""

from functools import cache

from pinfold.model.units import MIB


@cache
def keep_freed_buffers() -> None:
    """Have glibc keep up to 8 MiB of freed memory for the next buffer.

    glibc returns free memory to the kernel once it exceeds twice the largest block freed so far.
    Freeing a 4 MiB block raises that threshold. Otherwise a stream spends more time on page faults
    than on copying. With other allocators it is harmless.
    """
    bytes(4 * MIB)
