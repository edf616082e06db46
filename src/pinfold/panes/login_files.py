"""Reads the login out of each built-in agent's own file, and writes a stand-in that has none.

With a stand-in, the agent behaves as a subscriber's does. It sends a placeholder, which the gateway
replaces, and sees an expiry so far off that it never tries to refresh.
"""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pinfold.model.egress.subscriptions import Login, claims_of
from pinfold.model.units import SECOND_MS
from pinfold.panes.credentials import PLACEHOLDER

Document = dict[str, Any]
Account = Mapping[str, str | bool]

_FAR_OFF_S = 4_102_444_800  # The year 2100.
_CLAUDE_ACCOUNT = ("subscriptionType", "rateLimitTier")
_CHATGPT_CLAIMS = "https://api.openai.com/auth"
_CHATGPT_ACCOUNT = (
    *("chatgpt_account_id", "chatgpt_user_id", "chatgpt_plan_type"),
    *("chatgpt_compute_residency", "chatgpt_account_is_fedramp"),
)


class LoginFile(NamedTuple):
    """A login file is the JSON document in which one agent keeps its subscription's tokens."""

    read: Callable[[Document], Login]
    stand_in: Callable[[Account], Document]

    def login_in(self, document: Document) -> Login | None:
        try:
            login = self.read(document)
        except (LookupError, TypeError, ValueError, AttributeError):
            return None
        tokens = login.access_token, login.refresh_token
        return login if all(isinstance(each, str) and each for each in tokens) else None


def parsed(content: bytes) -> Document:
    """Return the JSON object in a file, or an empty one."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _read_claude(document: Document) -> Login:
    entry = document["claudeAiOauth"]
    tokens = entry["accessToken"], entry["refreshToken"]
    account = _picked(entry, _CLAUDE_ACCOUNT)
    return Login("anthropic", *tokens, int(entry["expiresAt"]), tuple(entry["scopes"]), account)


def _claude_stand_in(account: Account) -> Document:
    # With this scope alone, it does not ask for the account's profile.
    entry = {"scopes": ["user:inference"], "expiresAt": _FAR_OFF_S * SECOND_MS, **account}
    return {"claudeAiOauth": entry | {"accessToken": PLACEHOLDER, "refreshToken": PLACEHOLDER}}


def _read_codex(document: Document) -> Login:
    entry = document["tokens"]
    access_token = entry["access_token"]
    account = _chatgpt_account(entry["id_token"], entry.get("account_id"))
    expires_at = int(claims_of(access_token).get("exp", 0)) * SECOND_MS
    return Login("openai", access_token, entry["refresh_token"], expires_at, account=account)


def _codex_stand_in(account: Account) -> Document:
    token = _unsigned_token(account)
    entry = {"id_token": token, "access_token": token, "refresh_token": PLACEHOLDER}
    return {
        "auth_mode": "chatgpt",
        "OPENAI_API_KEY": None,
        "tokens": entry | {"account_id": account.get("chatgpt_account_id")},
        "last_refresh": "2100-01-01T00:00:00Z",
    }


def _read_opencode(document: Document) -> Login:
    entry = document["openai"]
    account = _chatgpt_account(entry["access"], entry.get("accountId"))
    tokens = entry["access"], entry["refresh"]
    return Login("openai", *tokens, int(entry["expires"]), account=account)


def _opencode_stand_in(account: Account) -> Document:
    tokens = {"access": _unsigned_token(account), "refresh": PLACEHOLDER}
    return {"openai": {"type": "oauth", **tokens, "expires": _FAR_OFF_S * SECOND_MS}}


def _chatgpt_account(token: str, account_id: str | None) -> dict[str, str | bool]:
    account = _picked(claims_of(token).get(_CHATGPT_CLAIMS, {}), _CHATGPT_ACCOUNT)
    return account | ({"chatgpt_account_id": account_id} if account_id else {})


def _picked(source: Document, names: tuple[str, ...]) -> dict[str, str | bool]:
    found = {name: source.get(name) for name in names}
    return {name: value for name, value in found.items() if value and isinstance(value, str | bool)}


def _unsigned_token(account: Account) -> str:
    """Make a JWT that no server accepts, since agents read the plan and the expiry from one."""
    parts = {"alg": "none"}, {"exp": _FAR_OFF_S, _CHATGPT_CLAIMS: dict(account)}
    encoded = (base64.urlsafe_b64encode(json.dumps(each).encode()).decode() for each in parts)
    return ".".join([*(each.rstrip("=") for each in encoded), PLACEHOLDER])


LOGIN_FILES = {
    "claude": LoginFile(_read_claude, _claude_stand_in),
    "codex": LoginFile(_read_codex, _codex_stand_in),
    "opencode": LoginFile(_read_opencode, _opencode_stand_in),
}
