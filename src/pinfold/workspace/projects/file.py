"""Reads pinfold.toml, the project file.

The file comes with the repository, so whoever wrote it may be hostile.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.text_files import read_toml
from pinfold.model.units import parse_duration, parse_size
from pinfold.sdk.devcontainers.definition import Definition, read_definition
from pinfold.workspace.environment import definition_of_dockerfile
from pinfold.workspace.projects.schema import (
    DOMAINS,
    TABLE,
    TEXTS,
    Shape,
    check,
    list_of,
    number,
    text,
)

FILE_NAME = "pinfold.toml"
FORMAT = 1

_VARIABLE = text("a variable's name", r"[A-Za-z_][A-Za-z0-9_]*")
_VALUE = text(pattern=r"[^\0]*")
_PROJECT = {
    "format": number(FORMAT, FORMAT)._replace(description=f"{FORMAT}, without quotes"),
    "agent": text(),
    "image": text(),
    "dockerfile": text("a path in quotes"),
    "devcontainer": Shape("true, or a path in quotes", lambda v: v is True or text().fits(v)),
    "devcontainer_ignore": TEXTS,
    "vcpus": number(1, 1024),
    "memory": text('a size in quotes, such as "8G"'),
    "idle": text('a duration in quotes, such as "1h"'),
    "ports": list_of(number(1, 65535)),
    "exclude": TEXTS,
    "include": TEXTS,
    "allow": DOMAINS,
    "pass_env": list_of(_VARIABLE),
    "secrets": TEXTS,
    "env": TABLE,
    "setup": TABLE,
    "agents": TABLE,
}
_SETUP = {"run": text(), "inputs": TEXTS}


@dataclass(frozen=True)
class Setup:
    """A set-up is the command that prepares a project, such as by installing its dependencies."""

    run: str
    inputs: Sequence[str] = ()
    """Patterns, as in .gitignore, for the files that it depends on. By default, all files."""


@dataclass(frozen=True, kw_only=True)
class Project:
    """A project is a repository, with the settings of its pinfold.toml."""

    root: Path
    agent: str | None = None
    image: str | None = None
    dockerfile: str | None = None
    devcontainer: str | bool = False
    """The path of its devcontainer.json, or True for the one in a usual place."""
    devcontainer_ignore: Sequence[str] = ()
    vcpus: int | None = None
    memory: str | None = None
    idle: str | None = None
    ports: Sequence[int] = ()
    exclude: Sequence[str] = ()
    include: Sequence[str] = ()
    allow: Sequence[str] = ()
    pass_env: Sequence[str] = ()
    secrets: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    setup: Setup | None = None
    agents: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The table of each terminal agent, which panes check and read."""

    @cached_property
    def definition(self) -> Definition | None:
        """What its image is built from, if it has a Dockerfile or a dev container."""
        if self.dockerfile:
            return definition_of_dockerfile(self.root / FILE_NAME, self.dockerfile)
        if not self.devcontainer:
            return None
        file = None if self.devcontainer is True else self.devcontainer
        advice = f"set devcontainer_ignore = {{listed}} in {FILE_NAME}"
        return read_definition(self.root, file, self.devcontainer_ignore, advice)


def load_project(root: Path) -> Project:
    """Read the project file in `root`. Without one, the project has the defaults."""
    path = root / FILE_NAME
    if not os.path.lexists(path):
        return Project(root=root)
    with naming_mistakes(root):
        # Another tool's file may have an [env] too, with the user's secrets in it.
        if path.is_symlink():
            raise InvalidRequestError("it is a symlink, which could lead anywhere. Copy the file.")
        if not path.is_file():
            raise InvalidRequestError("it must be a file.")
        return _project(root, read_toml(path))


@contextmanager
def naming_mistakes(root: Path, key: str = "") -> Iterator[None]:
    """Reword the block's errors, so that they name the project file and its `key`."""
    try:
        yield
    except InvalidRequestError as error:
        path = root / FILE_NAME
        where = "" if error.message.startswith(str(path)) else f"{path}: {key and f'{key}: '}"
        raise InvalidRequestError(where + error.message, code="project_file_invalid") from None


def _project(root: Path, table: dict[str, Any]) -> Project:
    if type(found := table.get("format")) is int and found > FORMAT:
        raise InvalidRequestError(f"it has format {found}, which needs a newer Pinfold. Upgrade.")
    check(table, _PROJECT)
    table.pop("format", None)
    if len(table.keys() & {"image", "dockerfile", "devcontainer"}) > 1:
        raise InvalidRequestError("give only one of image, dockerfile and devcontainer.")
    for key, parse in (("memory", parse_size), ("idle", parse_duration)):
        try:
            if key in table:
                parse(table[key])
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{key}: {error.message}") from None
    variables = table.get("env", {})
    if not all(map(_VARIABLE.fits, variables)):
        raise InvalidRequestError("each key of env must be a variable's name.")
    check(variables, dict.fromkeys(variables, _VALUE), "env.")
    if "setup" in table:
        check(table["setup"], _SETUP, "setup.", required="run")
        table["setup"] = Setup(**table["setup"])
    agents = table.get("agents", {})
    check(agents, dict.fromkeys(agents, TABLE), "agents.")
    return Project(root=root, **table)
