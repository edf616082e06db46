"""Reads the terminal agents that a project file describes, and lists what they ask for."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pinfold.model.errors import InvalidRequestError
from pinfold.panes.agents import BUILT_IN, PROVIDER_OF, Agent
from pinfold.workspace.projects.file import FILE_NAME, Project, naming_mistakes
from pinfold.workspace.projects.schema import DOMAINS, TEXTS, check, list_of, nearest, text

_ARGV = list_of(text(), least=1)
_IN_HOME = text("a path below the home directory", r"(?![/~]|.*\.\.)[^\0\n]+")
_CUSTOM_AGENT = {
    "launch": _ARGV,
    "resume": _ARGV,
    "args": TEXTS,
    "prompt": TEXTS,
    "install": text(),
    "version": text(),
    "keys": list_of(text(f"one of {', '.join(PROVIDER_OF)}", "|".join(PROVIDER_OF))),
    "allow": DOMAINS,
    "login": _ARGV,
    "login_files": list_of(_IN_HOME),
    "instructions": _IN_HOME,
}


def agents_of(project: Project) -> dict[str, Agent]:
    """Return the built-in agents and the project's own, by name."""
    with naming_mistakes(project.root):
        return BUILT_IN | {name: _agent(name, table) for name, table in project.agents.items()}


def find_agent(project: Project, name: str) -> Agent:
    if name not in (agents := agents_of(project)):
        raise InvalidRequestError(
            f"There is no agent {name!r}. The nearest is {nearest(name, agents)!r}; use "
            f"one of {', '.join(agents)}, or describe yours in {FILE_NAME}."
        )
    return agents[name]


def requests_of(agents: Iterable[Agent]) -> Iterator[str]:
    """Yield what the project's own agents ask for, in the words that consent is stored in."""
    for agent in agents:
        if agent.is_custom:
            yield from (f"let the agent {agent.name} reach {each}" for each in agent.allow)
            yield from (f"lend {each} to the agent {agent.name}" for each in agent.keys)


def _agent(name: str, table: Mapping[str, Any]) -> Agent:
    where = f"agents.{name}."
    if name in BUILT_IN:  # Its name grants its keys and login, so only `args` may be changed.
        check(table, {"args": TEXTS}, where)
        return replace(BUILT_IN[name], **table)
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,31}", name):
        raise InvalidRequestError(f"name the agent {name!r} with up to 32 of a-z, 0-9, - and _.")
    check(table, _CUSTOM_AGENT, where, required="launch")
    return Agent(name=name, is_custom=True, **table)
