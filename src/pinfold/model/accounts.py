"""A sandbox's users and groups."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class UserLimits:
    """Shared by all of a user's processes. Each is 0 for none but the sandbox's."""

    memory_mib: int = 0
    vcpus: float = 0
    processes: int = 0


@dataclass(frozen=True, slots=True)
class User:
    name: str
    uid: int
    gid: int
    home: str
    shell: str
    administrator: bool
    limits: UserLimits


@dataclass(frozen=True, slots=True)
class Group:
    name: str
    gid: int
    path: str
    members: tuple[str, ...]
    readers: tuple[str, ...]
