"""Requests are validated with these types, each of which holds a value to its limits."""

import functools
import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from pinfold.model.machine.execution import MAX_VARIABLES
from pinfold.model.units import DAY_MS

_MAX_VARIABLE_BYTES = 128 << 10
_RESERVED_NAMES = ("sessions", "snapshots", "drives")
_VERCELS_ALONE = {
    "credentials": "Pinfold has no credentials of Vercel's to inject. Give your own in a "
    "`transform` rule of the network policy",
    "expiryNotificationLeadTime": "Pinfold sends no webhooks. Leave it out, and read `expiresAt`",
    "networkId": "Pinfold has no Secure Compute. Leave it out, and allow the private addresses in "
    "the network policy",
}
"""Why each of these fields of Vercel's API is refused, and what to do instead."""


class Body(BaseModel):
    """A request body refuses an unknown field, since the caller would not get what it asked for."""

    model_config = ConfigDict(alias_generator=to_camel, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _nothing_dropped(cls, given: Any) -> Any:
        # A body that forbids extras has pydantic's own, stricter check.
        if isinstance(given, dict) and cls.model_config.get("extra") != "forbid":
            for name in sorted(given.keys() - _wire_names(cls)):
                if not _asks_for_nothing(name, given[name]):
                    raise ValueError(refusal_of(name))
        return given


@functools.cache
def _wire_names(body: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in body.model_fields.items())


def _asks_for_nothing(name: str, value: object) -> bool:
    if name == "credentials" and isinstance(value, dict):
        return not any(value.values())
    return value is None or is_private(name)


def is_private(name: str) -> bool:
    """Return whether a name is one of the hints that Vercel's clients send outside its API."""
    return name.startswith("__")


def refusal_of(name: str) -> str:
    """Say why a field or a query parameter is not taken, without a final full stop."""
    unknown = "this server does not know it. Leave it out, or upgrade Pinfold"
    return f"{name[:60]!r} is refused: {_VERCELS_ALONE.get(name, unknown)}"


def matching(pattern: str, advice: str) -> AfterValidator:
    compiled = re.compile(pattern)

    def check(text: str) -> str:
        if not compiled.fullmatch(text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _not_reserved(name: str) -> str:
    if name in _RESERVED_NAMES:
        raise ValueError(f"{name!r} is part of the API's own paths. Pick another")
    return name


def _passable(text: str) -> str:
    """Refuse text that Linux cannot take. U+DC80 to U+DCFF spell bytes that are not UTF-8."""
    try:
        if b"\0" in os.fsencode(text):
            raise ValueError("must not hold a NUL character")
    except UnicodeEncodeError:
        raise ValueError("is not valid Unicode") from None
    return text


def _not_empty(text: str) -> str:
    if not text:
        raise ValueError("must not be empty")
    return text


def _few_enough(env: object) -> object:
    """Count the variables first, which pydantic does only after it has checked a million."""
    if isinstance(env, dict) and len(env) > MAX_VARIABLES:
        raise ValueError(f"should have at most {MAX_VARIABLES} variables. Use a file")
    return env


def _fits_linux(env: dict[str, str]) -> dict[str, str]:
    """Refuse a variable so long that the sandbox could start no program at all."""
    for name, value in env.items():
        if len(os.fsencode(f"{name}={value}")) >= _MAX_VARIABLE_BYTES:
            raise ValueError(f"{name[:60]} is over the 128 KiB that Linux allows. Use a file")
    return env


def between(least: int, most: int) -> Any:
    """Bound an integer, and refuse one that is given as a string, a float or a boolean."""
    return Field(ge=least, le=most, strict=True)


Name = Annotated[
    str,
    matching(r"[A-Za-z0-9_-]{1,128}", "use 1 to 128 letters, digits, - and _"),
    AfterValidator(_not_reserved),
]
Identifier = Annotated[str, matching(r"[!-~]{1,128}", "is not an id or a name")]
ImageName = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,383}", "use up to 384 letters, digits and _ . : / @ + -"
    ),
]
Region = Annotated[str, matching(r"[a-z0-9-]{1,32}", "use up to 32 of a-z, 0-9 and -")]
Text = Annotated[str, AfterValidator(_passable)]
"""Any text that Linux takes as an argument, a variable or a path."""
COMMAND_BODY_BYTES = 13 << 20
"""The limit on a body with a command line. JSON may take six bytes for each of Linux's 2 MiB."""
Arguments = Annotated[list[Text], Field(max_length=1 << 18, fail_fast=True)]
Path = Annotated[Text, AfterValidator(_not_empty)]
VariableName = Annotated[Text, matching(r"[^=]+", "a variable's name must be non-empty, without =")]
Environment = Annotated[
    dict[VariableName, Text],
    Field(max_length=MAX_VARIABLES),
    BeforeValidator(_few_enough),
    AfterValidator(_fits_linux),
]
TagKey = Annotated[
    str, matching(r"[^:\x00-\x1f\ud800-\udfff]{1,128}", "use 1 to 128 characters, and no colon")
]
TagValue = Annotated[
    str, matching(r"[^\x00-\x1f\ud800-\udfff]{0,256}", "use up to 256 printable characters")
]
Tags = Annotated[dict[TagKey, TagValue], Field(max_length=5)]
Port = Annotated[int, between(1, 65535)]
Count = Annotated[int, between(1, 2**31)]
Bytes = Annotated[int, between(16 << 20, 2**53)]
Offset = Annotated[int, between(0, 2**53)]
Timeout = Annotated[int, between(1000, 2**53)]
CommandTimeout = Annotated[int, between(1, 3650 * DAY_MS)]
Expiration = Annotated[int, between(0, 3660 * DAY_MS)]
"""The time until something expires, in milliseconds. 0 means never."""
