"""The developer's API keys, lent through the gateway. The sandbox gets placeholders."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pinfold.model.errors import InvalidRequestError
from pinfold.model.presets import PROVIDERS
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.values import Json

PLACEHOLDER = "pinfold-adds-the-real-key"

_BEARER_TOKENS = {"ANTHROPIC_AUTH_TOKEN": "anthropic", "CLAUDE_CODE_OAUTH_TOKEN": "anthropic"}
PROVIDER_OF = {provider.variable: name for name, provider in PROVIDERS.items()} | _BEARER_TOKENS
"""By the variable that holds the key."""

# The variable, and the start of each route that is by custom already part of its value.
_BASE_URLS = {"anthropic": ("ANTHROPIC_BASE_URL", ""), "openai": ("OPENAI_BASE_URL", "/v1")}
_URL = re.compile(r"https://(?P<host>[\w.-]+)(:\d{1,5})?(?P<path>(/[\w.~%@:+-]+)*)", re.ASCII)


@dataclass
class Loan:
    secrets: list[Secret] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """For the sandbox: placeholders and base URLs."""
    hosts: dict[str, str] = field(default_factory=dict)
    """Where the key of each variable goes."""


def lend(variables: Sequence[str]) -> Loan:
    """For each provider, the first of `variables` that is set here."""
    loan, served = Loan(), set()
    for variable in variables:
        name, key = PROVIDER_OF[variable], os.environ.get(variable, "").strip()
        if key and name not in served:
            served.add(name)
            _add(loan, name, variable, key)
    return loan


def _add(loan: Loan, name: str, variable: str, key: str) -> None:
    if not key.isprintable():
        raise InvalidRequestError(f"{variable} has a line break or a control character.")
    provider = PROVIDERS[name]
    host, base, implied = provider.host, "", ""
    url_variable, usually_implied = _BASE_URLS.get(name, ("", ""))
    if url := os.environ.get(url_variable, "").strip().rstrip("/"):
        if not (parts := _URL.fullmatch(url)):
            raise InvalidRequestError(
                f"{url_variable} must look like https://HOST/PATH, with no login or query: "
                "a key is added only over verified TLS. Change it, or unset it."
            )
        host, base, implied = parts["host"].lower(), parts["path"], usually_implied
        loan.variables[url_variable] = url
    matches: list[Json] = [
        {
            "method": [method],
            "path": {"regex": f"^{re.escape(base)}(?:{routes.removeprefix(implied)})$"},
        }
        for method, routes in (("POST", provider.post_paths), ("GET", provider.get_paths))
    ]
    header = {provider.header: provider.prefix + key}
    if variable in _BEARER_TOKENS:
        header = {"Authorization": f"Bearer {key}"}
    loan.secrets.append(Secret(host, header, matches))
    # The server would give this one a placeholder too, which an agent may take for a second key.
    loan.variables |= {provider.variable: "", variable: PLACEHOLDER}
    loan.hosts[variable] = host
