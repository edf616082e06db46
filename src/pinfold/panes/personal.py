"""Reads the developer's own settings for an agent, which a pane may take along."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pinfold.model.errors import TooLargeError
from pinfold.model.units import MIB, format_size
from pinfold.panes.agents import PROVIDER_OF, Agent
from pinfold.workspace.transfer import Note
from pinfold.workspace.transfer.safety.rules import HoldBackRules
from pinfold.workspace.transfer.safety.secrets import SecretFoundError, screened

MAX_SETTINGS_BYTES = 32 * MIB

# Matches a literal value given to a secret's name. `$X` and `{env:X}` are only references.
_NAMED_SECRET = re.compile(
    rb"""(?:key|token|secret|password|authorization)["']?\s*[:=]\s*["'][^"'${\n]{8}""", re.I
)


@dataclass
class UserSettings:
    """Holds the developer's own settings for an agent, less the files that may hold a secret."""

    files: dict[str, bytes] = field(default_factory=dict)
    """The content of each file, by its path below the home directory."""
    held_back: list[Note] = field(default_factory=list)


def agent_settings(agent: Agent) -> UserSettings:
    settings, rules, room = UserSettings(), HoldBackRules((), ()), MAX_SETTINGS_BYTES
    for path in _settings_files(agent):
        name = path.relative_to(Path.home()).as_posix()
        if note := rules.hold(name):
            settings.held_back += [note] * (note not in settings.held_back)
            continue
        if (room := room - path.stat().st_size) < 0:
            raise TooLargeError(
                f"The settings of {agent.name} pass {format_size(MAX_SETTINGS_BYTES)} at {path}. "
                "Move that away, or leave out --settings."
            )
        if reason := _secret_in(content := path.read_bytes()):
            settings.held_back.append(Note(name, reason))
        else:
            settings.files[name] = content
    return settings


def _settings_files(agent: Agent) -> Iterator[Path]:
    for directory, names in agent.settings.items():
        for top in (Path.home() / directory / name for name in names):
            inside = (path for path in top.rglob("*") if ".git" not in path.parts)
            yield from filter(Path.is_file, [top, *sorted(inside)])


def _secret_in(content: bytes) -> str | None:
    try:
        list(screened([content]))
    except SecretFoundError as found:
        return str(found)
    for variable in PROVIDER_OF:
        if (key := os.environ.get(variable, "").strip()) and os.fsencode(key) in content:
            return f"it holds the value of {variable}"
    return "it sets a key, token or password" if _NAMED_SECRET.search(content) else None
