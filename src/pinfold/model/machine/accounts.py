"""Describes the users and groups of a sandbox."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class UserLimits:
    """These limits are shared by all of a user's processes. With 0, only the sandbox's applies."""

    memory_mib: int = 0
    vcpus: float = 0
    processes: int = 0


@dataclass(frozen=True, slots=True)
class User:
    """A user is an account in a sandbox."""

    name: str
    uid: int
    gid: int
    home: str
    shell: str
    administrator: bool
    limits: UserLimits


@dataclass(frozen=True, slots=True)
class Group:
    """A group of users shares a directory, which members may write and readers only read."""

    name: str
    gid: int
    path: str
    members: tuple[str, ...]
    readers: tuple[str, ...]
