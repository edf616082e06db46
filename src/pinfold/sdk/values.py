"""Converts the durations, sizes and paths that callers may pass to their wire form."""

import math
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, TypeAlias
from urllib.parse import quote

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MIB, SECOND_MS, parse_duration, parse_size

Duration: TypeAlias = float | timedelta | str
"""A duration is seconds, a timedelta, or text such as "10m"."""

Size: TypeAlias = int | str
"""A size is bytes, or text such as "2G"."""

StrPath: TypeAlias = str | os.PathLike[str]

Json: TypeAlias = Mapping[str, Any]


def seconds(duration: Duration, field: str) -> float:
    """Convert a duration to seconds. `field` names the argument in the error for a bad one."""
    if isinstance(duration, str):
        return parse_duration(duration) / SECOND_MS
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not 0 <= value < math.inf:
        raise InvalidRequestError(f"{field} must be finite and not negative, but is {duration}.")
    return value


def milliseconds(duration: Duration | None, field: str) -> int | None:
    return None if duration is None else round(seconds(duration, field) * SECOND_MS)


def expiration_ms(duration: Duration | None, field: str) -> int | None:
    """Convert an expiry. The API spells "never" as 0, so a caller's own 0 is refused."""
    if duration == "never":
        return 0
    if (value := milliseconds(duration, field)) == 0:
        raise InvalidRequestError(f'{field} must be more than 0, or "never".')
    return value


def mebibytes(memory: Size) -> int:
    """Convert memory to MiB, rounding up. Less than 1 MiB is refused, as a forgotten unit."""
    if (size := size_in_bytes(memory)) < MIB:
        raise InvalidRequestError(f"memory is only {size} bytes. Give it a unit, as in 512M or 2G.")
    return -(-size // MIB)


def size_in_bytes(size: Size) -> int:
    return parse_size(size) if isinstance(size, str) else size


def remote_path(path: StrPath) -> str:
    """Return a path in a sandbox as text, with slashes even for a `Path` made on Windows."""
    return path if isinstance(path, str) else os.fspath(path).replace(os.sep, "/")


def segment(name: str) -> str:
    """Quote `name` as one part of a URL's path, so that it cannot lead to another route."""
    if name in ("", ".", "..") or "/" in name:
        raise InvalidRequestError(f"{name!r} is not a valid name or id.")
    return quote(name, safe="", errors="replace")


def present(**fields: Any) -> dict[str, Any]:
    """Return the fields that are not None, since the API takes no nulls."""
    return {name: value for name, value in fields.items() if value is not None}


def strings(given: object, field: str) -> list[str]:
    """Return `given` as a list of strings. A lone string is refused, not split into letters."""
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        items = [*given]
        if all(isinstance(each, str) for each in items):
            return items
    raise InvalidRequestError(f"{field} must be a list of strings.")
