"""Describes the users and groups of a sandbox."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class UserLimits:
    """The limits that all of a user's processes share. With 0, only the sandbox's limit applies."""

    memory_mib: int = 0
    vcpus: float = 0
    processes: int = 0


@dataclass(frozen=True, slots=True)
class User:
    """An account in a sandbox."""

    name: str
    uid: int
    gid: int
    home: str
    shell: str
    administrator: bool
    limits: UserLimits


@dataclass(frozen=True, slots=True)
class Group:
    """A group of users with a shared directory, which members may write and readers only read."""

    name: str
    gid: int
    path: str
    members: tuple[str, ...]
    readers: tuple[str, ...]
