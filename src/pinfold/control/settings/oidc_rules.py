"""Checks the `[[oidc]]` tables of config.toml, and matches a token's claims against them."""

import ipaddress
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from pinfold.model.tokens import PROJECT_ADVICE, PROJECT_PATTERN

Conditions = Mapping[str, tuple[str, ...]]
"""Conditions map each claim to the values that it may have. One that ends in `*` is a prefix."""

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_IN_EVERY_TOKEN = ("iss", "aud", "exp", "iat", "nbf", "jti")
_GITHUB = "token.actions.githubusercontent.com"
_GITHUB_OWNERS = {
    "repository_id": r"\d+",
    "repository_owner_id": r"\d+",
    "repository_owner": r"[^*]+",
    "repository": r"[^/*]+/.+",
    "sub": r"repo:[^/*]+/.+",
}
"""The GitHub claims that can name a job's owner, each with a pattern for the values that do."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def on_loopback(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def check_issuer(url: str) -> None:
    parts = urlsplit(url)
    secure = parts.scheme == "https" or (parts.scheme == "http" and on_loopback(url))
    if not (secure and parts.hostname and parts.port != 0) or re.search(r"[^!-~]|[?#@]", url):
        raise ValueError("use the issuer's https URL, exactly as its tokens have it in `iss`")


def check_project(template: str) -> None:
    if not re.fullmatch(PROJECT_PATTERN, _PLACEHOLDER.sub("x", template)):
        raise ValueError(f"{PROJECT_ADVICE}. {{CLAIM}} stands for that claim's value")


def as_values(given: object) -> list[str]:
    values = given if isinstance(given, list) else [given]
    if not all(isinstance(each, str | int) for each in values):
        raise ValueError("give a value, or a list of them")
    return _texts(values)


def check_conditions(issuer: str, conditions: Conditions) -> None:
    """Refuse claims that a stranger could meet: public issuers sign any audience for anyone."""
    if all(name in _IN_EVERY_TOKEN for name in conditions):
        raise ValueError("claims must say whose tokens to accept, or anyone's would do")
    for name, values in conditions.items():
        # A `*` must follow a separator, so that `acme*` cannot take in `acme-impostor`.
        if not values or not all(re.fullmatch(r"[^*]+|[^*]+[/:]\*", each) for each in values):
            raise ValueError(f"claims.{name} needs a value. A * may come only last, after / or :")
    if urlsplit(issuer).hostname == _GITHUB and not any(
        name in conditions and all(re.fullmatch(owned, each) for each in conditions[name])
        for name, owned in _GITHUB_OWNERS.items()
    ):
        raise ValueError(
            "anyone's repository on GitHub could meet these claims. Name yours with one of "
            + ", ".join(_GITHUB_OWNERS)
        )


def meets(claims: Mapping[str, Any], conditions: Conditions) -> bool:
    return all(
        any(_matches(text, wanted) for text in _texts(claims.get(name)) for wanted in values)
        for name, values in conditions.items()
    )


def project_for(claims: Mapping[str, Any], template: str) -> str | None:
    """Fill a project's template from the claims, or return None if that gives no valid name.

    Values are never tidied to fit, since two owners could then share a project.
    """
    values = {name: _texts(claims.get(name)) for name in _PLACEHOLDER.findall(template)}
    if any(len(each) != 1 or not each[0] for each in values.values()):
        return None
    project = _PLACEHOLDER.sub(lambda found: values[found[1]][0], template)
    return project if re.fullmatch(PROJECT_PATTERN, project) else None


def _matches(text: str, wanted: str) -> bool:
    return text.startswith(wanted[:-1]) if wanted.endswith("*") else text == wanted


def _texts(claim: object) -> list[str]:
    """Spell a claim's values as text. A claim that is a list, such as `groups`, has several."""
    items = claim if isinstance(claim, list) else [claim]
    return [
        each if isinstance(each, str) else str(each).lower()
        for each in items
        if isinstance(each, str | int)
    ]
