"""Reads what a command accepts from the signature of its function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pinfold.cli.options.declare import Declaration, option

REQUIRED = inspect.Parameter.empty
"""The default of a parameter that has none."""


class Parameter:
    """A parameter is one flag or positional argument of a command."""

    def __init__(self, name: str, annotation: Any, default: object) -> None:
        kind, declared = get_args(annotation)
        if get_origin(kind) in (Union, UnionType):
            kind, _none = get_args(kind)
        self.name, self.default = name, default
        self.declared: Declaration = declared
        self.is_list = get_origin(kind) is list
        self.choices: tuple[str, ...] = get_args(kind) if get_origin(kind) is Literal else ()
        self.kind: type = get_args(kind)[0] if self.is_list else str if self.choices else kind
        """The type of each value: `str`, `int`, `float`, or `bool` for a switch."""

    @property
    def spellings(self) -> tuple[str, ...]:
        """The words that name this flag, with the one that turns it off."""
        return (*self.declared.spellings, *filter(None, [self.declared.opposite]))

    @property
    def label(self) -> str:
        """What an error calls it."""
        return self.spellings[0] if self.spellings else self.declared.value_name


HELP = Parameter("help", Annotated[bool, option("--help -h", "Show this message and exit.")], False)


class Command:
    """A command is a function with its flags and arguments, or else a group of subcommands.

    With `ends_in_program`, every word from its last argument on belongs to that argument, even
    without a `--`. If two flag sets have a field of the same name, the later set declares the flag
    and gets its value.
    """

    def __init__(
        self,
        path: Sequence[str],
        function: Callable[..., object],
        *,
        description: str | None = None,
        subcommands: Sequence["Command"] = (),
        ends_in_program: bool = False,
    ) -> None:
        self.path = tuple(path)
        """The words that run it, such as ("pinfold", "drive", "ls")."""
        self.description = inspect.cleandoc(description or function.__doc__ or "")
        self.subcommands = {each.path[-1]: each for each in subcommands}
        self.ends_in_program = ends_in_program
        self._function = function
        self._flag_sets: dict[str, Any] = {}
        self._owners: dict[str, str] = {}
        """The flag set of each parameter that is in one."""
        self.parameters = self._read_signature()
        self.arguments = [each for each in self.parameters if not each.spellings]
        self.flags = {word: each for each in (*self.parameters, HELP) for word in each.spellings}

    def call(self, values: Mapping[str, object]) -> object:
        """Call the function with a value for each parameter, gathering those of each flag set."""

        def values_of(owner: str | None) -> dict[str, object]:
            return {name: each for name, each in values.items() if self._owners.get(name) == owner}

        filled = {name: kind(**values_of(name)) for name, kind in self._flag_sets.items()}
        return self._function(**values_of(None), **filled)

    def _read_signature(self) -> list[Parameter]:
        found = {}
        for name, parameter in inspect.signature(self._function).parameters.items():
            hint = parameter.annotation
            kind, *filters = get_args(hint) if get_origin(hint) is Annotated else [hint]
            if not hasattr(kind, "_fields"):
                found[name] = Parameter(name, hint, parameter.default)
                self._owners.pop(name, None)
                continue
            self._flag_sets[name] = kind
            for field, annotation in kind.__annotations__.items():
                if all(is_wanted(field) for is_wanted in filters):
                    default = kind._field_defaults.get(field, REQUIRED)
                    found[field], self._owners[field] = Parameter(field, annotation, default), name
        return [*found.values()]
