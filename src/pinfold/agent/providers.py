"""Resolves model names, and reads credentials from the environment.

It imports no provider's library, since each takes seconds to load.
"""

import os
from urllib.parse import urlsplit

from pinfold.model.errors import InvalidRequestError
from pinfold.workspace import Source

_KEYS = {
    "anthropic": ("ANTHROPIC_API_KEY",),
    "openai": ("OPENAI_API_KEY",),
    "google": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
}
_DEFAULTS = {
    "anthropic": "claude-sonnet-5-5",
    "openai": "gpt-6.2-sol",
    "google": "gemini-3.8-flash",
}
_FAMILIES = {"claude": "anthropic", "gpt": "openai", "gemini": "google"}
_GIT_TOKEN = "PINFOLD_GIT_PASSWORD"
_GITHUB_TOKENS = ("GH_TOKEN", "GITHUB_TOKEN")
_MAX_QUOTE = 600
_SHORTEST_SECRET = 8  # Local servers take any key, and "x" must not be cut from every message.


def full_name(model: str | None, base_url: str | None) -> str:
    """Return `model` as provider:name. With none, pick the first provider that has a key."""
    if not model:
        if base_url:
            return "openai:default"  # A server of one model takes any name, and others say no.
        for provider, name in _DEFAULTS.items():
            if _first_set(_KEYS[provider]):
                return f"{provider}:{name}"
        raise InvalidRequestError(
            "No model has a key. Set ANTHROPIC_API_KEY, OPENAI_API_KEY or GOOGLE_API_KEY, "
            "or give a base URL and a model."
        )
    provider, _, name = model.partition(":")
    if provider in _KEYS and name:
        return model
    if family := "openai" if base_url else _FAMILIES.get(model.partition("-")[0]):
        return f"{family}:{model}"
    raise InvalidRequestError(
        f"Whose model is {model!r}? Put anthropic:, openai: or google: before its name, "
        "or give a base URL."
    )


def api_key(model: str, base_url: str | None) -> str:
    names = _KEYS[model.partition(":")[0]]
    if key := _first_set(names):
        if not (key.isascii() and key.isprintable()):
            raise InvalidRequestError(
                f"{names[0]} holds a character that no key has. Set it again."
            )
        return key
    if base_url:
        return "none"  # A local server needs no key, but the libraries want one.
    raise InvalidRequestError(f"{model} needs a key. Set {names[0]}.")


def git_token(source: Source | None) -> str | None:
    """Return the token for the source's repository. GitHub's variables go to github.com only."""
    repo = source.repo if source else None
    address = urlsplit(repo or "")
    is_github = (address.scheme, address.hostname) == ("https", "github.com")
    return _first_set((_GIT_TOKEN, *(_GITHUB_TOKENS if is_github else ()))) if repo else None


def without_secrets(text: str) -> str:
    """Replace each credential in `text` with its variable's name, since errors may quote keys."""
    names = [_GIT_TOKEN, *_GITHUB_TOKENS, *(name for group in _KEYS.values() for name in group)]
    for name in names:
        if len(value := os.environ.get(name, "").strip()) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return text


def quoted(text: str) -> str:
    """Reduce what a server said to one short line that is safe to store."""
    return " ".join(without_secrets(text).split())[:_MAX_QUOTE]


def key_advice(model: str) -> str:
    names = _KEYS[model.partition(":")[0]]
    name = next((name for name in names if _first_set((name,))), None)
    return f"Check {name}." if name else f"Set {names[0]}."


def _first_set(names: tuple[str, ...]) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)
