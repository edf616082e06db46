"""Declares each option of a sandbox once, with its wire form, and the record that shows them.

To add an option, add a line to `SandboxSettings`, and one of the same name to `SandboxInfo` if the
server reports it. `create`, `get_or_create`, `fork`, `update` and their sync twins then take it.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial, wraps
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, TypeVar, cast, get_args

from pinfold.model.units import MIB
from pinfold.sdk.network.policy import NetworkPolicy, policy_body
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.records import Reason, Record, Wire, split_annotation
from pinfold.sdk.sandbox.sources import GitSource, TarballSource, source_body
from pinfold.sdk.storage.mounts import Mount, Mounts, mounts_body, parse_mounts
from pinfold.sdk.storage.snapshots import AsyncSnapshot, Snapshot
from pinfold.sdk.values import (
    Duration,
    Size,
    expiration_ms,
    mebibytes,
    milliseconds,
    present,
    size_in_bytes,
)

F = TypeVar("F", bound=Callable[..., Awaitable[object]])

SnapshotCount: TypeAlias = int | Literal["all"]

_COMBINED = ("snapshot", "source", "network", "secrets")
"""These options go on the wire in pairs, so `options_body` converts them itself."""


def _retention(count: SnapshotCount) -> object:
    return None if count == "all" else {"count": count}  # The one null that the API takes.


class SandboxBase(TypedDict, total=False):
    """These options say what a new sandbox is made from. They cannot be changed later."""

    image: str | None
    """The name of the image to start from."""
    runtime: str | None
    """A Vercel runtime, such as "node24", in place of an image."""
    engine: str | None
    """What isolates it: "container" or "microvm". A server that cannot give that one refuses."""
    snapshot: Snapshot | AsyncSnapshot | str | None
    """A snapshot, or its id, to start from in place of an image."""
    source: GitSource | TarballSource | None
    """A repository or an archive to fetch into the working directory."""


class SandboxSettings(TypedDict, total=False):
    """These are the options that `update` and `fork` can change. None is the same as omitted."""

    vcpus: Annotated[int | None, Wire("resources.vcpus")]
    """The limit on its CPU time, as a number of processors."""
    memory: Annotated[Size | None, Wire("resources.memory", mebibytes)]
    """The limit on its memory."""
    processes: Annotated[int | None, Wire("resources.processes")]
    """The limit on its processes and threads."""
    disk: Annotated[Size | None, Wire("resources.diskBytes", size_in_bytes)]
    """The limit on its own files, which excludes its image and its drives."""
    timeout: Annotated[Duration | None, Wire(convert=partial(milliseconds, field="timeout"))]
    """How long each session lasts, unless it is extended."""
    idle: Annotated[Duration | None, Wire(convert=partial(milliseconds, field="idle"))]
    """How long it may go with no command, terminal or traffic, in place of a `timeout`."""
    env: Annotated[Mapping[str, str] | None, Wire(convert=dict)]
    """Environment variables for every command."""
    tags: Annotated[Mapping[str, str] | None, Wire(convert=dict)]
    """Labels of your own, by which `list` can find it."""
    persistent: bool | None
    """Whether a stop saves its files, so that it can resume."""
    pausable: bool | None
    """Whether its processes can be saved, by `pause`, at its deadline, or `with_memory`."""
    mounts: Annotated[Mounts | None, Wire(convert=mounts_body)]
    """Drives by absolute path. A bare drive, or its name, is mounted read-write."""
    snapshot_expiration: Annotated[
        Duration | None, Wire(convert=partial(expiration_ms, field="snapshot_expiration"))
    ]
    """How long its snapshots may go unused before they are deleted, or "never"."""
    keep_last_snapshots: Annotated[SnapshotCount | None, Wire(convert=_retention)]
    """How many of its latest snapshots are kept, or "all"."""
    network: NetworkPolicy | None
    """What it may reach. This replaces its current or inherited policy, secrets included."""
    secrets: Annotated[Sequence[Secret], Wire(default=())]
    """Credentials for its requests. They extend `network` if given, or else the current policy."""
    ports: Annotated[Sequence[int] | None, Wire(convert=list)]
    """The ports that get a preview URL."""
    private_previews: bool | None
    """Whether its preview URLs need a token."""


class SandboxOptions(SandboxBase, SandboxSettings):
    """These are all the options of a new sandbox, as `create` and `get_or_create` take them."""


@dataclass(frozen=True, kw_only=True)
class SandboxInfo(Record):
    """Holds a sandbox's state and settings. A field can be passed as the option of the same name.

    Its network policy is in `raw["networkPolicy"]`.
    """

    name: str
    status: str
    """The status of its latest session, such as `running` or `stopped`."""
    session_id: Annotated[str, Wire("currentSessionId")]
    """The id of the running session, or else of the last one."""
    image: str | None
    runtime: str | None
    engine: str
    vcpus: int
    memory: Annotated[int, Wire(convert=lambda count: count * MIB)]
    """The limit on its memory, in bytes."""
    disk: Annotated[int, Wire("diskBytes")]
    """The limit on its own files, in bytes."""
    timeout: timedelta
    """How long each new session may last."""
    idle: timedelta | None
    """How long it may go unused before it stops, if that takes the place of a fixed timeout."""
    persistent: bool
    pausable: Annotated[bool, Wire(default=False)] = False
    paused: Annotated[bool, Wire("pinfoldPaused", default=False)] = False
    """Whether it has stopped with its processes saved, so that a resume carries them on."""
    snapshot_id: Annotated[str | None, Wire("currentSnapshotId")]
    """The id of its current snapshot, which it resumes from."""
    mounts: Annotated[Mapping[str, Mount], Wire(convert=parse_mounts, default={})]
    ports: Annotated[
        tuple[int, ...],
        Wire("routes", lambda routes: tuple(each["port"] for each in routes), default=()),
    ]
    """The ports that have a preview URL."""
    private_previews: Annotated[bool, Wire(default=False)]
    tags: Annotated[Mapping[str, str], Wire(default={})]
    env_names: Annotated[tuple[str, ...], Wire("pinfoldEnvNames", default=())]
    """The names of its variables. The server never shows their values."""
    created_at: datetime
    expires_at: datetime | None
    """When its session will time out."""
    files_expire_at: Annotated[datetime | None, Wire("pinfoldFilesExpireAt")]
    """When a stopped sandbox's snapshot expires, if it was given an expiry."""
    stop_reason: Annotated[Reason | None, Wire("pinfoldStopReason")]
    """Why its latest session ended, unless that is running."""


def options_body(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the wire form of `options`, which are `SandboxOptions` or some of them."""
    body = present(
        source=source_body(options.get("source"), options.get("snapshot")),
        networkPolicy=policy_body(options.get("network"), options.get("secrets", ())),
    )
    for name, annotation in SandboxOptions.__annotations__.items():
        if (value := options.get(name)) is not None and name not in _COMBINED:
            _, wire = split_annotation(annotation)
            *parents, key = wire.path(name)
            within = body
            for parent in parents:
                within = within.setdefault(parent, {})
            within[key] = wire.convert(value) if wire.convert else value
    return body


def takes_options(function: F) -> F:
    """Make a coroutine's `**options: Unpack[...]` behave at run time like spelled-out keywords.

    `inspect.signature` and `help` then show each option, and an unknown one is a `TypeError`.
    """
    signature = inspect.signature(function)
    *parameters, unpacked = signature.parameters.values()
    (declared,) = get_args(unpacked.annotation)
    for name, annotation in declared.__annotations__.items():
        kind, wire = split_annotation(annotation)
        parameters.append(
            inspect.Parameter(name, unpacked.KEYWORD_ONLY, default=wire.default, annotation=kind)
        )
    parameters.sort(key=lambda each: each.name in ("wait", "client"))  # These are shown last.
    signature = signature.replace(parameters=parameters)

    @wraps(function)
    async def call(*args: Any, **keywords: Any) -> object:
        for name in keywords:
            if name not in signature.parameters:
                raise TypeError(
                    f"{function.__qualname__}() got an unexpected keyword argument {name!r}"
                )
        return await function(*args, **keywords)

    vars(call)["__signature__"] = signature
    return cast(F, call)
