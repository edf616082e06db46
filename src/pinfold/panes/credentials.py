"""Gives a pane's agent the developer's API keys.

A key stays outside: the gateway adds it to requests, and the sandbox gets a placeholder.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pinfold.model.egress.presets import PROVIDERS
from pinfold.model.errors import InvalidRequestError
from pinfold.panes.agents import BEARER_TOKENS, PROVIDER_OF
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.values import Json

PLACEHOLDER = "pinfold-adds-the-real-key"


# Each provider's variable for a base URL, and the start of a route that its value usually has.
_BASE_URLS = {"anthropic": ("ANTHROPIC_BASE_URL", ""), "openai": ("OPENAI_BASE_URL", "/v1")}
_URL = re.compile(r"https://(?P<host>[\w.-]+)(:\d{1,5})?(?P<path>(/[\w.~%@:+-]+)*)", re.ASCII)


@dataclass
class BrokeredKeys:
    """Holds API keys as secrets for the gateway, with the variables that the sandbox gets."""

    secrets: list[Secret] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """The placeholders and base URLs that the sandbox gets."""
    hosts: dict[str, str] = field(default_factory=dict)
    """The host to which each variable's key is sent."""


def broker_keys(variables: Sequence[str]) -> BrokeredKeys:
    """Broker each provider's key, from the first of `variables` that is set in this process."""
    brokered, served = BrokeredKeys(), set()
    for variable in variables:
        name, key = PROVIDER_OF[variable], os.environ.get(variable, "").strip()
        if key and name not in served:
            served.add(name)
            _add(brokered, name, variable, key)
    return brokered


def _add(brokered: BrokeredKeys, name: str, variable: str, key: str) -> None:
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
        brokered.variables[url_variable] = url
    matches: list[Json] = [
        {
            "method": [method],
            "path": {"regex": f"^{re.escape(base)}(?:{routes.removeprefix(implied)})$"},
        }
        for method, routes in (("POST", provider.post_paths), ("GET", provider.get_paths))
    ]
    header = {provider.header: provider.prefix + key}
    if variable in BEARER_TOKENS:
        header = {"Authorization": f"Bearer {key}"}
    brokered.secrets.append(Secret(host, header, matches))
    # Blank the provider's usual variable, or the server's placeholder would look like a second key.
    brokered.variables |= {provider.variable: "", variable: PLACEHOLDER}
    brokered.hosts[variable] = host
