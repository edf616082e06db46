"""The settings' reference is made from their schema."""

import json
from collections.abc import Iterator

from pydantic import BaseModel

from pinfold.control.settings.schema import OidcRule, sections
from tools.reference.markdown import prose, table
from tools.reference.source import fields

_INTRODUCTION = """\
These are the tables and keys of `config.toml`. [Running a server](../guides/server.md#settings)
says how to change them."""


def settings() -> Iterator[str]:
    yield "# Settings"
    yield _INTRODUCTION
    for name, section in sections().items():
        yield from _section(name, section, section())
    yield from _section("oidc", OidcRule, OidcRule.model_construct())


def _section(name: str, section: type[BaseModel], defaults: BaseModel) -> Iterator[str]:
    values, rows = defaults.model_dump(mode="json"), []
    for key, field in fields(section).items():
        if key not in values:
            default = "required"
        else:
            default = "unset" if values[key] is None else f"`{json.dumps(values[key])}`"
        rows.append((f"`{name}.{key}`", default, prose(field.docstring)))
    yield f"## {name}"
    yield prose(section.__doc__)
    yield table(("Setting", "Default", "Meaning"), rows)
