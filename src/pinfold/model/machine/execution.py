"""Defines what control and a host say to each other about sessions, commands and files."""

import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from pinfold.model.machine.accounts import UserLimits

MAX_VARIABLES = 4096

SignalScope = Literal["process", "group", "all"]
SignalTarget = SignalScope | Literal["others"]
"""A scope, or "others" for all that a command started outside its process group."""
ExitCause = Literal["timeout", "out_of_memory", "process_limit"]


@dataclass(frozen=True, slots=True)
class Resources:
    """Resources are the limits on one session's CPUs, memory, processes and disk."""

    vcpus: int
    memory_mib: int
    processes: int
    disk_bytes: int


class TerminalSize(NamedTuple):
    """This is the size of a terminal, in characters."""

    cols: int
    rows: int


@dataclass(frozen=True, slots=True)
class UserQuota:
    """A quota holds the limits that a process shares with all others that have this `number`."""

    number: int
    limits: UserLimits
    uid: int
    """The user whose shared memory is freed when these processes run out of memory."""


@dataclass(frozen=True, slots=True)
class Identity:
    """Says whom a process runs as."""

    user: str
    """The user's name or uid, perhaps with `:group`."""
    quota: UserQuota | None = None
    """The user's limits, or None for the administrator, who has only the sandbox's."""
    confined: bool = False
    """Whether the process can gain no privilege, and sees no other user's processes."""


ROOT = Identity("0:0")
"""The identity of root, by number so that it works whatever has become of /etc/passwd."""


@dataclass(frozen=True, slots=True)
class Program:
    """A program describes a process to start, with every default already filled in."""

    argv: Sequence[str]
    identity: Identity
    cwd: str
    env: Mapping[str, str]
    stdin: bool = False
    terminal: TerminalSize | None = None
    timeout_ms: int | None = None
    is_service: bool = False
    """If set, its output is dropped when no server reads it, and ends with its last process."""


class Stream(IntEnum):
    """Says which of a command's two outputs some bytes came from."""

    STDOUT = 1
    STDERR = 2


class Output(NamedTuple):
    """This is a piece of a command's output, as the guest sends it."""

    stream: Stream
    data: bytes | bytearray | memoryview
    end: int
    """The offset after this piece, to acknowledge once it is stored and to resume from."""


class Exit(NamedTuple):
    """An exit is the guest's report that a command has ended."""

    code: int
    cause: ExitCause | None
    duration_ms: int
    lingers: bool = False
    """Whether something that the command started still holds its stdout or stderr.

    More output may then follow on the channel, which ends when the last holder closes them.
    """


@dataclass(frozen=True, slots=True)
class FileEntry:
    """An entry is a file, directory or link. A regular file with a `target` is a hard link."""

    name: str
    mode: int
    """The permissions and the type bits, as in `os.stat`."""
    size: int = 0
    mtime_ns: int = 0
    target: str = ""
    uid: int = 0
    gid: int = 0
    keep_mode: bool = False
    """Whether an upload leaves the permissions of an existing file as they are."""

    @property
    def has_content(self) -> bool:
        return stat.S_ISREG(self.mode) and not self.target


ChangeKind = Literal["created", "modified", "removed", "renamed", "overflow"]
"""The kinds of change, in the order of guest/wire.h."""


class FileChange(NamedTuple):
    """A change is one thing that happened in a watched directory. Its paths are relative."""

    kind: ChangeKind
    path: str
    is_directory: bool
    old_path: str | None


TreePiece = FileEntry | bytes
"""A piece of a streamed tree: an entry, or some of the `size` bytes that follow a regular file."""


@dataclass(frozen=True, slots=True)
class EtcFiles:
    """These are the files and certificates that the server writes into a sandbox at each start."""

    files: Mapping[str, str]
    """The text of each file, by its path. An empty text removes the file."""
    bundle: str
    cas: str
    """The certificates to add to the file at the path `bundle`."""
    other_bundles: Sequence[str] = ()
    """More places where a bundle may be. If `bundle` is missing, it becomes a link to one."""
    keystores: Sequence[str] = ()
    """The places where a Java trust store may be."""
    links: Mapping[str, str] = field(default_factory=dict)
    """The target of each symbolic link, by its path."""
    surplus: Mapping[str, int] = field(default_factory=dict)
    """For each path with a star in place of a number, the first number whose file is removed."""
    defaults: Mapping[str, str] = field(default_factory=dict)
    """Like `files`, for those that are written only if they are missing."""
    sudoers: Mapping[str, str] = field(default_factory=dict)
    programs: Mapping[str, str] = field(default_factory=dict)
    binaries: Mapping[str, bytes] = field(default_factory=dict)
    nss_module: str = ""
    """An entry to add to the `pkcs11.txt` of users' NSS databases."""
    watches_jvms: bool = False
    """Whether to add `cas` to the trust store of each JVM that starts."""
