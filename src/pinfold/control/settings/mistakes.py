"""Says what is wrong with a setting, and how to put it right."""

import difflib
from typing import Any

from pinfold.control.settings.schema import EngineChoice, OidcRule, Quota, Settings, sections

_ADVICE = {
    "bool_parsing": "write true or false",
    "bool_type": "write true or false",
    "dict_type": "it is a table, with settings of its own",
    "missing": "it is missing. Add it",
    "model_type": "it is a table, so write its name in [brackets] with its settings below",
    "path_type": "write a path, in quotes",
    "string_too_short": "it is empty. Give it a value",
    "string_type": "write it in quotes",
    "too_short": "it is empty. List at least one",
    "tuple_type": 'write a list, like ["a", "b"]',
}


def in_value(error: Any) -> tuple[str, str]:
    """Return the key that one of pydantic's errors is about, and a sentence that explains it."""
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        meant = nearest(key, _known_beside(error))
        advice = f"Did you mean {meant}?" if meant else "`pinfold config show` lists them."
        return key, f"{key} is not a setting. {advice}"
    if key == "oidc":
        advice = "start each rule with [[oidc]], in two pairs of brackets"
    elif error["type"] == "literal_error":
        advice = "write " + error["ctx"]["expected"].replace("'", '"')
    else:
        advice = _ADVICE.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    return key, f"{key}: {advice}." if key else f"{advice}."


def nearest(key: str, known: list[str]) -> str | None:
    """Guess which of the known keys was meant."""
    misplaced = [each for each in known if each.endswith("." + key.rpartition(".")[2])]
    close = difflib.get_close_matches(key.lower(), misplaced or known, n=1, cutoff=0.5)
    # With no table to go by, the first of several is the likeliest.
    return next(iter([*close, *misplaced] if "." in key else [*misplaced, *close]), None)


def _known_beside(error: Any) -> list[str]:
    place = error["loc"]
    if place[0] == "oidc":
        return [f"oidc.{place[1]}.{name}" for name in OidcRule.model_fields]
    if place[0] in ("quotas", "engine"):
        if len(place) > 3:
            names = (Quota if place[0] == "quotas" else EngineChoice).model_fields
            return [f"{place[0]}.projects.{place[2]}.{name}" for name in names]
        if isinstance(error["input"], dict):
            return [f"{place[0]}.projects.{place[1]}"]
    nested = (f"{part}.{name}" for part, model in sections().items() for name in model.model_fields)
    return [*Settings.model_fields, *nested]
