"""Replaces the `${...}` references in a dev container's values."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_REFERENCE = re.compile(r"\$\{(?P<kind>\w+)(?::(?P<name>[^:}]+)(?::(?P<default>[^}]*))?)?\}")
_LOCAL = ("localEnv", "env")


@dataclass(frozen=True)
class Scope:
    """A scope holds what references stand for. Any other is left as it is, for a shell."""

    names: Mapping[str, str]
    """The plain ones, such as `containerWorkspaceFolder`."""
    local_env: Mapping[str, str] = field(repr=False)
    container_env: Mapping[str, str] = field(default_factory=dict, repr=False)

    def expand(self, value: Any) -> Any:
        """Return a JSON value with the references replaced in all of its text."""
        if isinstance(value, dict):
            return {key: self.expand(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.expand(each) for each in value]
        return _REFERENCE.sub(self._replacement, value) if isinstance(value, str) else value

    def text(self, value: object) -> str:
        """Expand a variable's value, which many files give as a number or as true."""
        return self.expand(value) if isinstance(value, str) else json.dumps(value)

    def _replacement(self, reference: re.Match[str]) -> str:
        kind, name, default = reference.groups("")
        if name and kind in (*_LOCAL, "containerEnv"):
            return (self.local_env if kind in _LOCAL else self.container_env).get(name, default)
        return reference[0] if name else self.names.get(kind, reference[0])


def local_variables(value: object) -> set[str]:
    """Return the names of the user's variables that a JSON value refers to."""
    if isinstance(value, dict | list):
        values = value.values() if isinstance(value, dict) else value
        return {name for each in values for name in local_variables(each)}
    found = _REFERENCE.finditer(value if isinstance(value, str) else "")
    return {each["name"] for each in found if each["kind"] in _LOCAL and each["name"]}
