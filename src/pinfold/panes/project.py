"""Reads pinfold.toml, and remembers what the user has let it ask for.

The file comes with the repository, so whoever wrote it may be hostile.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.text_files import read_toml
from pinfold.model.units import parse_duration, parse_size
from pinfold.panes.agents import BUILT_IN, PROVIDER_OF, Agent
from pinfold.panes.schema import TABLE, Shape, check, list_of, nearest, number, text
from pinfold.panes.state import PaneStore, digest
from pinfold.sdk.devcontainers.definition import Definition, read_definition
from pinfold.workspace.environment import definition_of_dockerfile

FILE_NAME = "pinfold.toml"
FORMAT = 1

_TEXTS = list_of(text())
_ARGV = list_of(text(), least=1)
_VARIABLE = text("a variable's name", r"[A-Za-z_][A-Za-z0-9_]*")
_VALUE = text(pattern=r"[^\0]*")
_DOMAINS = list_of(text("a domain, with no scheme, port or path", r"[A-Za-z0-9_*.-]+"))
_PROJECT = {
    "format": number(FORMAT, FORMAT)._replace(description=f"{FORMAT}, without quotes"),
    "agent": text(),
    "image": text(),
    "dockerfile": text("a path in quotes"),
    "devcontainer": Shape("true, or a path in quotes", lambda v: v is True or text().fits(v)),
    "devcontainer_ignore": _TEXTS,
    "vcpus": number(1, 1024),
    "memory": text('a size in quotes, such as "8G"'),
    "idle": text('a duration in quotes, such as "1h"'),
    "ports": list_of(number(1, 65535)),
    "exclude": _TEXTS,
    "include": _TEXTS,
    "allow": _DOMAINS,
    "pass_env": list_of(_VARIABLE),
    "secrets": _TEXTS,
    "env": TABLE,
    "setup": TABLE,
    "agents": TABLE,
}
_SETUP = {"run": text(), "inputs": _TEXTS}
_IN_HOME = text("a path below the home directory", r"(?![/~]|.*\.\.)[^\0\n]+")
_CUSTOM_AGENT = {
    "launch": _ARGV,
    "resume": _ARGV,
    "args": _TEXTS,
    "prompt": _TEXTS,
    "install": text(),
    "version": text(),
    "keys": list_of(text(f"one of {', '.join(PROVIDER_OF)}", "|".join(PROVIDER_OF))),
    "allow": _DOMAINS,
    "login": _ARGV,
    "login_files": list_of(_IN_HOME),
    "instructions": _IN_HOME,
}


@dataclass(frozen=True)
class Setup:
    """A set-up is the command that prepares a project, such as by installing its dependencies."""

    run: str
    inputs: Sequence[str] = ()
    """Patterns, as in .gitignore, for the files that it depends on. By default, all files."""


@dataclass(frozen=True, kw_only=True)
class Project:
    """A project is a repository, with the settings that its pinfold.toml has for panes."""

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
    agents: Mapping[str, Agent] = field(default_factory=lambda: BUILT_IN)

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

    def find_agent(self, name: str) -> Agent:
        if name not in self.agents:
            raise InvalidRequestError(
                f"There is no agent {name!r}. The nearest is {nearest(name, self.agents)!r}; use "
                f"one of {', '.join(self.agents)}, or describe yours in {FILE_NAME}."
            )
        return self.agents[name]


def load_project(root: Path) -> Project:
    """Read the project file in `root`. Without one, the project has the defaults."""
    path = root / FILE_NAME
    if not os.path.lexists(path):
        return Project(root=root)
    try:
        # Another tool's file may have an [env] too, with the user's secrets in it.
        if path.is_symlink():
            raise InvalidRequestError("it is a symlink, which could lead anywhere. Copy the file.")
        if not path.is_file():
            raise InvalidRequestError("it must be a file.")
        return _project(root, read_toml(path))
    except InvalidRequestError as error:
        where = "" if error.message.startswith(str(path)) else f"{path}: "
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
    agents = table.pop("agents", {})
    check(agents, dict.fromkeys(agents, TABLE), "agents.")
    described = {name: _agent(name, each) for name, each in agents.items()}
    return Project(root=root, agents=BUILT_IN | described, **table)


def _agent(name: str, table: dict[str, Any]) -> Agent:
    where = f"agents.{name}."
    if name in BUILT_IN:  # Its name grants its keys and login, so only `args` may be changed.
        check(table, {"args": _TEXTS}, where)
        return replace(BUILT_IN[name], **table)
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,31}", name):
        raise InvalidRequestError(f"name the agent {name!r} with up to 32 of a-z, 0-9, - and _.")
    check(table, _CUSTOM_AGENT, where, required="launch")
    return Agent(name=name, is_custom=True, **table)


class Consent:
    """Lists the requests of a project file that need the user's consent, and records that consent.

    Consent covers one directory, and these `requests` or any subset of them.
    """

    def __init__(self, state: PaneStore, project: Project, agents: Iterable[Agent]) -> None:
        requests = [f"reach {each}" for each in project.allow]
        definition = project.definition
        variables = [*project.pass_env, *(definition.local_variables if definition else ())]
        requests += [f"copy your variable {each} into the sandbox" for each in variables]
        requests += [f"lend the secret {each}" for each in project.secrets]
        requests += [f"upload {each}, even if it holds a secret" for each in project.include]
        if project.image:
            requests.append(f"use the image {project.image}")
        if definition:
            requests.append("build its own image, which may start from any of your images")
        for agent in agents:
            if agent.is_custom:
                requests += [f"let the agent {agent.name} reach {each}" for each in agent.allow]
                requests += [f"lend {each} to the agent {agent.name}" for each in agent.keys]
        self.requests = sorted(set(requests))
        self._state, self._root = state, str(project.root)

    @property
    def is_needed(self) -> bool:
        return bool(self.requests) and not any(
            given["root"] == self._root and set(self.requests) <= set(given["requests"])
            for given in self._state.read_all("consents")
        )

    def remember(self) -> None:
        document = {"root": self._root, "requests": self.requests}
        self._state.write("consents", digest(self._root, self.requests), document)
