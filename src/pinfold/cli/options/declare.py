"""Provides the short forms in which commands declare their arguments, flags and subcommands.

A parameter's type says what it takes. A `bool` is a switch, a list may be repeated, a `Literal` is
a choice, and one without a default is required.

Flags that go together are the fields of a `NamedTuple`, called a flag set. A command that has a
parameter of that type gets all of its flags, and is called with their values in one object.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pinfold.model.units import parse_duration, parse_size


class Group:
    """A group is a command like `pinfold drive`, with subcommands named after their functions."""

    def __init__(self, description: str, *commands: Callable[..., object]) -> None:
        self.description, self.commands = description, commands


class Declaration(NamedTuple):
    """A declaration says all about a flag or an argument that its type and default do not."""

    description: str
    value_name: str
    spellings: tuple[str, ...] = ()
    """The words that give a flag. A positional argument has none."""
    opposite: str | None = None
    """The word that turns a switch off."""
    check: Callable[[str], object] | None = None
    """Refuses a bad value with an `InvalidRequestError`. The command still gets the text."""
    complete: Callable[[str], Iterable[str]] | None = None
    """Lists the values for Tab completion, given what has been typed."""
    complete_within: Callable[[str], Iterable[str]] | None = None
    """Lists them given the command's first argument, such as the sandbox that they belong to."""
    min: int | None = None
    max: int | None = None
    hidden: bool = False


_CHECKS: dict[str, Callable[[str], object]] = {
    "SIZE": parse_size,
    "DURATION": parse_duration,
    "DURATION|never": lambda text: text == "never" or parse_duration(text),
}


def option(usage: str, description: str, **more: Any) -> Declaration:
    """Declare a flag by its spellings and the name of its value, as in "--user -u USER".

    A value called SIZE or DURATION is checked as one. "..." after the name marks a list.
    """
    spellings = usage.split()
    value = "" if spellings[-1].startswith("-") else spellings.pop()
    if value.endswith("..."):
        description += " You can repeat it."
    more.setdefault("check", _CHECKS.get(value))
    return Declaration(description, value.rstrip("."), tuple(spellings), **more)


def argument(
    name: str, description: str, complete: Callable[[str], Iterable[str]] | None = None, **more: Any
) -> Declaration:
    """Declare a positional argument."""
    return Declaration(description, name, complete=complete, **more)


def only(*fields: str) -> Callable[[str], bool]:
    """Give a command just these fields of a flag set: `Annotated[Flags, only("a")]`."""
    return lambda field: field in fields


def without(*fields: str) -> Callable[[str], bool]:
    """Give a command all but these fields of a flag set: `Annotated[Flags, without("a")]`."""
    return lambda field: field not in fields
