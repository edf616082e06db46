"""Defines the kinds of value that settings have, read and written as people spell them."""

import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from pinfold.model.errors import InvalidRequestError
from pinfold.model.tokens import PROJECT_ADVICE, PROJECT_PATTERN
from pinfold.model.units import (
    DAY_MS,
    GIB,
    KIB,
    MIB,
    TIB,
    format_duration,
    parse_duration,
    parse_size,
)

_LABEL = r"[a-z0-9_-]+"
_PORT = r"(?::([0-9]{1,5}))?"


def checked(check: Callable[[str], object]) -> AfterValidator:
    def validate(text: str) -> str:
        try:
            check(text)
        except InvalidRequestError as error:
            raise ValueError(error.message.removesuffix(".")) from None
        return text

    return AfterValidator(validate)


def such_that(holds: Callable[[int], bool], advice: str) -> AfterValidator:
    """Return a validator that fails with `advice`. pydantic's would quote raw bytes or ms."""

    def validate(value: int) -> int:
        if not holds(value):
            raise ValueError(advice)
        return value

    return AfterValidator(validate)


def whole(least: int, most: int, *, otherwise: str = "") -> BeforeValidator:
    """Return a validator of whole numbers in a range. It takes text too, as variables are text."""

    def convert(value: object) -> int:
        if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"write a whole number from {least} to {most}{otherwise}")
        return value

    return BeforeValidator(convert)


def _spelled(parse: Callable[[str], int], example: str) -> BeforeValidator:
    def convert(value: object) -> int:
        if not isinstance(value, str):
            raise ValueError(f'write it in quotes with its unit, like "{example}"')
        try:
            return parse(value)
        except InvalidRequestError as error:
            raise ValueError(error.message.removesuffix(".")) from None

    return BeforeValidator(convert)


def _written(spell: Callable[..., object]) -> PlainSerializer:
    return PlainSerializer(spell, when_used="json")


def spell_duration(milliseconds: int) -> str:
    """Spell a duration exactly. `format_duration` drops the smaller units."""
    text = format_duration(milliseconds) if milliseconds else "0s"
    rest = milliseconds - parse_duration(text)
    return text + spell_duration(rest) if rest else text


def spell_size(size: int) -> str:
    units = {"T": TIB, "G": GIB, "M": MIB, "K": KIB, "B": 1}
    return next(f"{size // scale}{unit}" for unit, scale in units.items() if not size % scale)


def _check_wildcard(url: str) -> None:
    if not re.fullmatch(r"https?://\*(\.[a-z0-9-]+)+(:[0-9]{1,5})?", url):
        raise ValueError('write it in lower case, like "https://*.previews.example.com"')


def _as_origin(url: str) -> str:
    url = url.lower().removesuffix("/")
    found = re.fullmatch(rf"https?://(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-f:.]+\]){_PORT}", url)
    if not found or not 0 < int(found[1] or 1) <= 65535:
        raise ValueError('write it like "https://pinfold.example.com", with no path or password')
    return url


def _as_range(text: str) -> str:
    try:
        ipaddress.ip_network(text)
    except ValueError:
        raise ValueError('write an address or a range, like "127.0.0.1" or "10.0.0.0/24"') from None
    return text


def _check_host(host: str) -> None:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        if not re.fullmatch(r"[\w.-]*", host, re.ASCII):
            raise ValueError('write an address alone, like "127.0.0.1" or "::1"') from None


def _check_project(name: str) -> None:
    if not re.fullmatch(PROJECT_PATTERN, name):
        raise ValueError(PROJECT_ADVICE)


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError("write the whole path, starting with /")
    return path


Interval = Annotated[int, _spelled(parse_duration, "10m"), _written(spell_duration)]
"""An interval is a duration in milliseconds that may be zero."""
Duration = Annotated[
    Interval, such_that(lambda n: 0 < n <= 3650 * DAY_MS, 'more than "0s", and at most "3650d"')
]
Expiration = Annotated[
    int,
    _spelled(lambda text: 0 if text == "never" else parse_duration(text), "30d"),
    _written(lambda value: spell_duration(value) if value else "never"),
]
_Bytes = Annotated[
    int,
    _spelled(parse_size, "2G"),
    such_that(lambda n: 0 < n <= 1024 * TIB, 'more than "0", and at most "1024T"'),
]
Size = Annotated[_Bytes, _written(spell_size)]
Count = Annotated[int, whole(1, 1_000_000)]
Port = Annotated[int, whole(1, 65535)]

_OR_UNLIMITED = BeforeValidator(lambda value: None if value == "unlimited" else value)
CountQuota = Annotated[
    Annotated[int, whole(0, 10**9, otherwise=', or "unlimited"')] | None,
    _OR_UNLIMITED,
    _written(lambda value: "unlimited" if value is None else value),
]
SizeQuota = Annotated[
    _Bytes | None,
    _OR_UNLIMITED,
    _written(lambda value: "unlimited" if value is None else spell_size(value)),
]

Host = Annotated[str, checked(_check_host)]
Origin = Annotated[str, AfterValidator(_as_origin)]
Wildcard = Annotated[str, checked(_check_wildcard)]
Ranges = Annotated[tuple[Annotated[str, AfterValidator(_as_range)], ...], Field(max_length=256)]
Project = Annotated[str, checked(_check_project)]
File = Annotated[Path, AfterValidator(_absolute)]
