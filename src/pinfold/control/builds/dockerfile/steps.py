"""Describes what a Dockerfile asks for as plain data, with every variable already expanded."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Literal

SCRIPTS_DIRECTORY = "/dev/pipes"
"""Docker shows a heredoc script here, so the script's `$0` starts with this."""

Sharing = Literal["shared", "private", "locked"]


@dataclass(frozen=True, slots=True)
class Line:
    """A line says where an instruction stands, for progress and errors."""

    number: int
    """The first line, from 1. A base image's `ONBUILD` trigger has that of the `FROM`."""
    text: str
    """The instruction as written, on one line and without the bodies of its heredocs."""


@dataclass(frozen=True, slots=True)
class Context:
    """Names the directory that the user gave to the build, less what `.dockerignore` hides."""


@dataclass(frozen=True, slots=True)
class Scratch:
    """Names an empty filesystem."""


@dataclass(frozen=True, slots=True)
class FromStage:
    """Names the files that another stage ends with."""

    index: int


@dataclass(frozen=True, slots=True)
class FromImage:
    """Names a Pinfold image, or one to pull."""

    reference: str


Origin = Context | Scratch | FromStage | FromImage


@dataclass(frozen=True, slots=True)
class InlineFile:
    """An inline file is the body of a heredoc, under the heredoc's name."""

    name: str
    """One path component."""
    text: str


@dataclass(frozen=True, slots=True)
class Checkout:
    """A checkout says what `ADD` takes of a git repository."""

    revision: str
    """A branch, tag or commit. Empty means the default branch."""
    directory: str
    """A clean absolute path within the repository."""
    keep_git: bool


@dataclass(frozen=True, slots=True)
class Download:
    """A download is an HTTP or HTTPS source of `ADD`."""

    url: str
    name: str
    """The file's name if the destination is a directory: one path component."""
    checksum: str | None = None
    """The digest that the content must have, such as `sha256:` and 64 hex digits. For a
    repository it is the start of the commit's id."""
    checkout: Checkout | None = None
    """Set if the address is that of a git repository."""


@dataclass(frozen=True, slots=True)
class BindMount:
    """A bind mount shows a file or directory of an origin to one command."""

    target: str
    origin: Origin
    source: str = "/"
    """A clean absolute path within the origin, without wildcards."""
    writable: bool = False
    """Whether the command may write there. What it writes is dropped."""


@dataclass(frozen=True, slots=True)
class CacheMount:
    """A cache mount is a directory that lasts from build to build, and is in no layer."""

    target: str
    id: str
    """Any text. Mounts with one id share one directory."""
    sharing: Sharing = "shared"
    writable: bool = True
    origin: Origin = Scratch()
    """What a new cache starts with: the directory `source` of this."""
    source: str = "/"
    mode: int = 0o755
    uid: int = 0
    gid: int = 0


@dataclass(frozen=True, slots=True)
class SecretMount:
    """A secret mount shows a secret to one command as a file, a variable or both."""

    id: str
    target: str | None
    variable: str | None = None
    required: bool = False
    """Whether a build without this secret fails. Otherwise the command runs without it."""
    mode: int = 0o400
    uid: int = 0
    gid: int = 0


@dataclass(frozen=True, slots=True)
class TmpfsMount:
    """A tmpfs mount is an empty directory in memory, for one command."""

    target: str
    size_bytes: int | None = None


Mount = BindMount | CacheMount | SecretMount | TmpfsMount
"""Every target is a clean absolute path other than `/`."""


@dataclass(frozen=True, slots=True)
class Run:
    """A run is one `RUN`."""

    line: Line = field(compare=False)
    argv: tuple[str, ...]
    """The whole command, with the shell in front if it has the shell form."""
    env: tuple[tuple[str, str], ...]
    """The image's variables and the stage's arguments, each name once. It always has `PATH`."""
    user: str
    """`name`, `uid`, `name:group` or `uid:gid`, to look up in the stage's own files."""
    cwd: str
    network: bool = True
    """False under `--network=none`."""
    mounts: tuple[Mount, ...] = ()
    script: InlineFile | None = None
    """A heredoc that starts with `#!`. `argv` expects it in `SCRIPTS_DIRECTORY`, with mode 755."""
    proxy_env: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    """Undeclared proxy arguments. The command gets them too, but they never spoil the cache."""


@dataclass(frozen=True, slots=True)
class Copy:
    """A copy is one `COPY` or `ADD`."""

    line: Line = field(compare=False)
    origin: Origin
    sources: tuple[str | InlineFile | Download, ...]
    """In order. A string is a clean absolute path within the origin, and may hold the wildcards of
    Go's `filepath.Match`. Under `parents` it may also hold `**`, and one `/./`."""
    destination: str
    """An absolute path. It ends with `/` if it must be a directory, and is otherwise clean."""
    owner: str | None = None
    """`--chown`, in the form of `Run.user`. None means root for the context, downloads and inline
    files, and the owners that they have for the files of a stage, an image or an archive."""
    mode: int | str | None = None
    """`--chmod`: the bits, or a valid symbolic mode such as `u+x,go=rX`."""
    unpack: bool = False
    """Whether a path that holds a tar archive, compressed or not, is unpacked."""
    unpack_downloads: bool = False
    parents: bool = False
    """Whether each source keeps its directories below the origin's root, or below its `/./`."""
    exclude: tuple[str, ...] = ()
    """Patterns in the form of `.dockerignore`, for paths below each source."""
    link: bool = False
    """Whether links in the destination's path are replaced by directories, and not followed."""


@dataclass(frozen=True, slots=True)
class MakeDirectory:
    """This is what `WORKDIR` does to files: it makes the missing directories, owned by `user`."""

    line: Line = field(compare=False)
    path: str
    user: str


Step = Run | Copy | MakeDirectory


def origins(step: Step) -> list[Origin]:
    """Return whatever a step reads besides its own stage's files."""
    if isinstance(step, Copy):
        return [step.origin] if any(isinstance(source, str) for source in step.sources) else []
    if isinstance(step, Run):
        return [mount.origin for mount in step.mounts if isinstance(mount, BindMount | CacheMount)]
    return []


def fingerprint(step: Step) -> str:
    """Return a digest that is equal for steps that do the same to the same inputs.

    It leaves out the line, and which stage a step reads, so that moving either keeps the cache.
    A cache key needs the earlier files and the content of each of `origins(step)` as well.
    """
    return hashlib.sha256(json.dumps(step, default=_compared_fields).encode()).hexdigest()


def _compared_fields(value: Any) -> list[Any]:
    fields = () if isinstance(value, FromStage) else dataclasses.fields(value)
    return [type(value).__name__, *(getattr(value, f.name) for f in fields if f.compare)]
