"""Writes a new home's config.toml, and loads it with the variables that override it."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from pinfold.control.settings import mistakes
from pinfold.control.settings.schema import DEFAULT_PORT, FORMAT, Server, Settings
from pinfold.control.settings.variables import Override, read_overrides
from pinfold.model.errors import InvalidRequestError
from pinfold.model.home import DEFAULT_HOME
from pinfold.model.io.durable import write_durably
from pinfold.model.io.text_files import read_toml

_OTHER_PORTS = range(7467, 32768)
"""Other homes' ports. None is ephemeral, or a connection could take it while the server is down."""


def settings_path(home: Path) -> Path:
    return home / "config.toml"


def load_settings(home: Path, environment: Mapping[str, str] = os.environ) -> Settings:
    path, overrides = settings_path(home), read_overrides(environment)
    try:
        document = read_toml(path)
    except FileNotFoundError:
        document = {}
    if isinstance(found := document.get("format"), int) and found > FORMAT:
        raise InvalidRequestError(f"{path} has format {found}, from a newer Pinfold. Upgrade.")
    for key, override in overrides.items():
        section, name = key.split(".")
        if isinstance(table := document.setdefault(section, {}), dict):
            table[name] = override.value
    try:
        return Settings.model_validate(document)
    except ValidationError as error:
        key, explanation = mistakes.in_value(error.errors()[0])
        raise InvalidRequestError(f"{_blame(path, key, overrides)}: {explanation}") from None


def _blame(path: Path, key: str, overrides: Mapping[str, Override]) -> str:
    """Name the file or variable with the mistake, or both if it is about several settings."""
    if own := overrides.get(".".join(key.split(".")[:2])):
        return own.variable
    within = [
        each.variable for name, each in overrides.items() if name.startswith(f"{key}.") or not key
    ]
    return f"{path}, with {' and '.join(within)}" if within else str(path)


def write_first_settings(home: Path) -> None:
    """Write a config.toml if there is none, with a free port that then lasts across restarts."""
    if not settings_path(home).exists():
        text = (
            "# `pinfold config show` lists every setting. After a change: pinfold server restart\n"
            f"format = {FORMAT}\n\n[server]\nport = {_pick_port(home)}\n"
        )
        write_durably(settings_path(home), text.encode(), mode=0o644)


def _pick_port(home: Path) -> int:
    # The path picks the first port to try, so that homes with stopped servers seldom collide.
    first = int.from_bytes(bytes(home), "big") % len(_OTHER_PORTS)
    for port in [DEFAULT_PORT] * (home == DEFAULT_HOME) + [*_OTHER_PORTS[first:], *_OTHER_PORTS]:
        with socket.socket() as probe:
            try:
                probe.bind((Server().host, port))
            except OSError:
                continue
            return port
    return DEFAULT_PORT
