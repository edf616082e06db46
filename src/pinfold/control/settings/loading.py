"""Reads config.toml and the variables that override it, and checks the result."""

import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from pinfold.control.settings import mistakes
from pinfold.control.settings.schema import FORMAT, Settings
from pinfold.control.settings.variables import Override, read_overrides
from pinfold.model.errors import InvalidRequestError
from pinfold.model.text_files import read_toml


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
    """Name the file or variable that has the mistake.

    One about several settings may be in either.
    """
    if own := overrides.get(".".join(key.split(".")[:2])):
        return own.variable
    within = [
        each.variable for name, each in overrides.items() if name.startswith(f"{key}.") or not key
    ]
    return f"{path}, with {' and '.join(within)}" if within else str(path)
