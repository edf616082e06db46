"""Says where each provider renews a subscription login, and which requests its token is for.

These addresses are fixed. No caller can name another, so none can send the server, or a token, to
a place of their own choice.
"""

import base64
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pinfold.model.egress.presets import PROVIDERS

NAME_PATTERN = r"[a-z0-9_-]{1,32}\.[a-z0-9]{1,32}"
"""A subscription's name is the agent that logged in, a dot, and an id of the user's machine."""


class Issuer(NamedTuple):
    """An issuer sells subscriptions. Its token is added to an agent's calls, and to no others."""

    host: str
    post_paths: str
    get_paths: str
    """This and `post_paths` are regular expressions for a whole path."""
    token_host: str
    token_path: str
    client_id: str


_ANTHROPIC = PROVIDERS["anthropic"]

ISSUERS = {
    "anthropic": Issuer(
        _ANTHROPIC.host,
        _ANTHROPIC.post_paths,
        _ANTHROPIC.get_paths,
        "platform.claude.com",
        "/v1/oauth/token",
        "9d1c250a-e61b-44d9-88ed-5944d1962f5e",
    ),
    "openai": Issuer(
        "chatgpt.com",
        "/backend-api/codex/responses(/compact)?",
        # Codex asks which region serves the workspace, and what its administrator requires.
        "/backend-api/(codex/(models|responses)|wham/(usage|accounts/check|config/bundle))",
        "auth.openai.com",
        "/oauth/token",
        "app_EMoamEEZ73f0CkXaXp7hrann",
    ),
}
ISSUER_AT = {issuer.host: issuer for issuer in ISSUERS.values()}


@dataclass(frozen=True, slots=True)
class Login:
    """A login is what an agent gets when its user signs in to a subscription."""

    provider: str
    access_token: str = field(repr=False)
    refresh_token: str = field(repr=False)
    expires_at: int
    """When the access token expires."""
    scopes: tuple[str, ...] = ()
    """The scopes to ask for at each refresh, if the provider wants them named."""
    account: dict[str, str | bool] = field(default_factory=dict)
    """What the agent needs to know of the account, such as its plan. None of it is secret."""


def claims_of(token: str) -> dict[str, Any]:
    """Return the claims of a JWT without verifying them, or none if the token is not one."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    except (IndexError, ValueError, RecursionError):
        return {}
    return claims if isinstance(claims, dict) else {}


def log_in_again(name: str) -> str:
    """Return the sentence that tells a user how to replace the subscription `name`."""
    return f"Run `pinfold pane login {name.partition('.')[0]}` on your own machine."
