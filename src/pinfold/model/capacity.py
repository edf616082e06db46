"""How much of the machine the sandboxes take together."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Load:
    """Memory is in bytes, and leaves out caches that the kernel can drop."""

    memory: int
    memory_limit: int
    processes: int
    process_limit: int
    host_available: int
    """What anything on the host could still take, or anything in the cgroup that limits it."""
    reserve: int
