"""Describes how much of the machine the sandboxes take together."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Load:
    """The load is all sandboxes' usage and limits. Memory is in bytes, less reclaimable cache."""

    memory: int
    memory_limit: int
    processes: int
    process_limit: int
    host_available: int
    """The memory that is still free on the host, or in the cgroup that limits the server."""
    reserve: int
