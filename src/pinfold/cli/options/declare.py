"""Provides the short forms in which commands declare their arguments, flags and subcommands.

Flags that go together are the fields of a `NamedTuple`, called a flag set. A command that has a
parameter of that type gets all of its flags, and is called with their values in one object.
"""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

import typer

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import parse_duration, parse_size


class Group:
    """A group is a command like `pinfold drive`, with subcommands named after their functions."""

    def __init__(self, description: str, *commands: Callable[..., object]) -> None:
        self.description, self.commands = description, commands


def checked_by(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Make a Typer `parser` that refuses what `parse` refuses, and keeps the value as text."""

    def check(text: str) -> str:
        try:
            parse(text)
        except InvalidRequestError as error:
            raise typer.BadParameter(error.message) from None
        return text

    return check


_PARSERS = {
    "SIZE": checked_by(parse_size),
    "DURATION": checked_by(parse_duration),
    "DURATION|never": checked_by(lambda text: text == "never" or parse_duration(text)),
}


def option(usage: str, description: str, **more: Any) -> Any:
    """Declare a flag by its spellings and the name of its value, as in "--user -u USER".

    A value called SIZE or DURATION is checked as one. "..." after the name marks a list.
    """
    spellings = usage.split()
    value = "" if spellings[-1].startswith("-") else spellings.pop()
    if value.endswith("..."):
        description += " You can repeat it."
    more.setdefault("parser", _PARSERS.get(value))
    return typer.Option(*spellings, metavar=value.rstrip(".") or None, help=description, **more)


def argument(name: str, description: str, complete: Any = None, **more: Any) -> Any:
    """Declare a positional argument. `complete` lists its values, for Tab completion."""
    return typer.Argument(metavar=name, help=description, autocompletion=complete, **more)


def only(*fields: str) -> Callable[[str], bool]:
    """Give a command just these fields of a flag set: `Annotated[Flags, only("a")]`."""
    return lambda field: field in fields


def without(*fields: str) -> Callable[[str], bool]:
    """Give a command all but these fields of a flag set: `Annotated[Flags, without("a")]`."""
    return lambda field: field not in fields


def expand_flag_sets(command: Callable[..., object]) -> Callable[..., object]:
    """Wrap a command for Typer, in a signature that has the fields of each of its flag sets.

    If two sets have a field of the same name, the later set declares the flag and gets its value.
    """
    flag_sets: dict[str, Any] = {}
    declared: dict[str, tuple[str | None, inspect.Parameter]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        hint = parameter.annotation
        kind, *filters = get_args(hint) if get_origin(hint) is Annotated else [hint]
        if not hasattr(kind, "_fields"):
            declared[name] = None, parameter
            continue
        flag_sets[name] = kind
        for field, flag in inspect.signature(kind).parameters.items():
            if all(is_wanted(field) for is_wanted in filters):
                declared[field] = name, flag

    def call(**values: Any) -> object:
        def values_of(owner: str | None) -> dict[str, Any]:
            return {name: value for name, value in values.items() if declared[name][0] == owner}

        filled = {name: kind(**values_of(name)) for name, kind in flag_sets.items()}
        return command(**values_of(None), **filled)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for _, each in declared.values()]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__doc__ = command.__doc__
    return call
