"""Records are the server's answers as immutable data. `parse` makes any of them from its JSON.

This module has the records that several parts of the SDK share. The rest are beside their calls.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_origin

from pinfold.sdk.values import Json

T = TypeVar("T")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Wire(NamedTuple):
    """This annotation says how a field appears in the API's JSON.

    `key` defaults to the field's name in camel case. It may be a dotted path, or "" for the whole
    object. `convert` is applied to a value that is not None. `default` stands in for a missing one.
    """

    key: str | None = None
    convert: Callable[[Any], object] | None = None
    default: object = None

    def path(self, name: str) -> list[str]:
        """Return the keys that lead to the field `name`, outermost first."""
        if self.key is None:
            first, *rest = name.split("_")
            return [first + "".join(map(str.capitalize, rest))]
        return self.key.split(".") if self.key else []


def split_annotation(annotation: Any) -> tuple[Any, Wire]:
    """Return a field's type and its `Wire`, which is the default one unless it was annotated."""
    return get_args(annotation) if get_origin(annotation) is Annotated else (annotation, Wire())


def parse(kind: type[T], raw: Json) -> T:
    """Make the dataclass `kind` from the API's JSON.

    Unless a field's `Wire` says otherwise, its type decides how it is converted: times and
    durations are in milliseconds, and a dataclass is parsed in turn. An optional field may be
    missing.
    """
    return kind(**{name: read(raw) for name, read in _readers(cast(Any, kind)).items()})


@cache
def _readers(kind: Any) -> dict[str, Callable[[Json], object]]:
    return {each.name: _reader(each.name, each.type) for each in fields(kind)}


def _reader(name: str, annotation: Any) -> Callable[[Json], object]:
    kind, wire = split_annotation(annotation)
    if is_optional := isinstance(kind, UnionType) and NoneType in get_args(kind):
        kind = get_args(kind)[0]
    path, convert = wire.path(name), wire.convert or _converter(kind)
    may_be_missing = is_optional or wire.default is not None

    def read(value: Any) -> object:
        for key in path:
            value = value.get(key, wire.default) if may_be_missing else value[key]
        return None if value is None else convert(value)

    return read


def _converter(kind: Any) -> Callable[[Any], object]:
    if kind is datetime:
        return _datetime
    if kind is timedelta:
        return lambda milliseconds: timedelta(milliseconds=milliseconds)
    if isinstance(kind, type) and is_dataclass(kind):
        return partial(parse, kind)
    if get_origin(kind) in (tuple, Sequence):
        convert = _converter(get_args(kind)[0])
        return lambda items: tuple(map(convert, items))
    return dict if get_origin(kind) is Mapping else lambda value: value


def _datetime(epoch_ms: int) -> datetime:
    """Convert a time, clamped to the calendar: a sandbox can give a file any time at all."""
    try:
        return _EPOCH + timedelta(milliseconds=epoch_ms)
    except OverflowError:
        return (datetime.max if epoch_ms > 0 else datetime.min).replace(tzinfo=UTC)


@dataclass(frozen=True, kw_only=True)
class Record:
    """This is the base class of the records that keep the JSON they were made from."""

    raw: Annotated[Json, Wire("")] = field(repr=False, compare=False)
    """The API's own JSON, which may hold fields that this client does not know."""


@dataclass(frozen=True, kw_only=True)
class Reason:
    """Says why a command or a session ended. `code` is stable, and `message` is for people."""

    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class SessionInfo(Record):
    """A session is one boot of a sandbox."""

    id: str
    status: str
    """Its state: `pending`, `running`, `stopping`, `snapshotting`, `stopped` or `failed`."""
    cwd: str
    """The working directory, where commands and relative paths start."""
    timeout: timedelta
    """How long it may last, with every extension so far."""
    created_at: datetime
    expires_at: datetime | None
    """When it will time out."""
    stopped_at: datetime | None
    stop_reason: Annotated[Reason | None, Wire("pinfoldStopReason")]
    restore: Annotated[Reason | None, Wire("pinfoldRestore")] = None
    """If it was to carry on saved processes, the code is `restored` or `processes_lost`."""
    accelerator: str | None
    """How a microVM runs: `kvm` or `emulation`. A container has none."""


@dataclass(frozen=True, kw_only=True)
class CommandInfo(Record):
    """Describes a command, as the server knows it."""

    id: str
    session_id: str
    argv: Annotated[tuple[str, ...], Wire("", lambda raw: (raw["name"], *raw["args"]))]
    cwd: str
    started_at: datetime
    duration: Annotated[timedelta | None, Wire("durationMs")]
    """How long it ran, once it has ended."""
    exit_code: int | None
    """Its exit code: None while it runs, and 128 + n if signal n killed it."""
    exit_reason: Reason | None
    """Why it ended, if Pinfold or the kernel ended it."""
    user: str | None
    """The user that it ran as, unless that was the administrator."""
    service: str | None = None
    """The service that it is a run of, if any."""
