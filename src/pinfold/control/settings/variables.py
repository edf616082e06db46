"""Reads settings from environment variables: PINFOLD_SERVER__PORT is server.port."""

import json
from collections.abc import Mapping
from typing import NamedTuple, get_origin

from pinfold.control.settings.mistakes import nearest
from pinfold.control.settings.schema import sections
from pinfold.model.errors import InvalidRequestError
from pinfold.model.home import setting_variables

_FIELDS = {
    f"{section}.{name}": field
    for section, model in sections().items()
    for name, field in model.model_fields.items()
    if get_origin(field.annotation) is not dict
}


class Override(NamedTuple):
    """An override is an environment variable that replaces a setting, with its value."""

    variable: str
    value: object


def variable_for(key: str) -> str:
    return "PINFOLD_" + key.replace(".", "__").upper()


def read_overrides(environment: Mapping[str, str]) -> dict[str, Override]:
    """Return the overrides by the keys of their settings. Their values are not checked yet."""
    keys, found = {variable_for(key): key for key in _FIELDS}, {}
    for variable, text in setting_variables(environment).items():
        if not (key := keys.get(variable)):
            raise InvalidRequestError(f"{variable} is not a setting. {_advice(variable)}")
        text = _unquoted(text)
        is_list = get_origin(_FIELDS[key].annotation) is tuple
        found[key] = Override(variable, _as_list(variable, text) if is_list else text)
    return found


def near_misses(environment: Mapping[str, str]) -> dict[str, str]:
    """Map each variable that has one underscore instead of two to the one that was probably meant.

    They are no error, because Kubernetes sets PINFOLD_SERVER_PORT itself.
    """
    meant = {name.replace("__", "_"): name for name in map(variable_for, _FIELDS)}
    return {name: meant[name] for name in sorted(environment) if name in meant}


def _advice(variable: str) -> str:
    key = variable.removeprefix("PINFOLD_").lower().replace("__", ".")
    if key.startswith(("oidc.", "quotas.projects", "engine.projects")):
        return "Tables can only be set in config.toml."
    meant = nearest(key, list(_FIELDS))
    return f"Did you mean {variable_for(meant)}?" if meant else "Unset it."


def _unquoted(text: str) -> str:
    """Strip the quotes that `docker run --env-file` leaves on, and a Windows line's end."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _as_list(variable: str, text: str) -> object:
    # JSON needs both brackets, since an IPv6 address with a port also starts with one.
    if not (text.startswith("[") and text.endswith("]")):
        return [item.strip() for item in text.split(",") if item.strip()]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidRequestError(f'{variable}: write a list as a,b or as ["a", "b"].') from None
