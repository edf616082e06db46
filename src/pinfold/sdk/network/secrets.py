"""Secrets are credentials that the gateway adds to a sandbox's requests, outside the sandbox."""

import os
import re
from collections.abc import Sequence
from typing import final
from urllib.parse import urlsplit

from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.values import Json, present, strings

DEFAULT_GIT_USERNAME = "x-access-token"

_HEADER_NAME = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"


@final
class Secret:
    """A secret is a credential for a sandbox's requests. `header`, `provider` and `git` make one.

    Its domain is allowed, whatever the policy says. A request gets the first secret that matches
    it, with any others that have the same conditions. Secrets with no conditions are tried last.
    """

    def __init__(self, domain: str, headers: dict[str, str], matches: list[Json]) -> None:
        self._domain = domain
        self._headers = headers
        self._matches = matches
        self._subscription: str | None = None

    @staticmethod
    def header(
        domain: str,
        name: str,
        value: str,
        *,
        path_prefix: str | None = None,
        methods: Sequence[str] = (),
    ) -> "Secret":
        """Set a header on HTTPS requests to `domain`, or only on those of some paths or methods."""
        # Nothing is quoted: arguments in the wrong order would show the value.
        if not re.fullmatch(r"[\w*.-]+", domain):
            raise InvalidRequestError("A secret's domain is a name alone, like api.example.com.")
        if not re.fullmatch(_HEADER_NAME, name):
            raise InvalidRequestError("A secret's header needs a name like Authorization.")
        if path_prefix is not None and not path_prefix.startswith("/"):
            raise InvalidRequestError("A secret's path prefix must start with a slash.")
        match = present(
            path=path_prefix and {"startsWith": path_prefix},
            method=[each.upper() for each in strings(methods, "methods")] or None,
        )
        return Secret(domain, {name: _checked(value)}, [match])

    @staticmethod
    def provider(name: str, *, key: str | None = None) -> "Secret":
        """Add the key of "anthropic", "openai" or "google" to inference calls, and to no others.

        `key` defaults to the provider's usual variable, which in the sandbox holds a placeholder.
        """
        from pinfold.model.egress.presets import PROVIDERS

        if (provider := PROVIDERS.get(name)) is None:
            raise InvalidRequestError(f"The provider must be one of {', '.join(PROVIDERS)}.")
        if key is None and not (key := os.environ.get(provider.variable)):
            raise InvalidRequestError(f"There is no key for {name}. Set {provider.variable}.")
        matches: list[Json] = [
            {"method": [method], "path": {"regex": f"^(?:{paths})$"}}
            for method, paths in (("POST", provider.post_paths), ("GET", provider.get_paths))
        ]
        headers = {provider.header: provider.prefix + _checked(key)}
        return Secret(provider.host, headers, matches)

    @staticmethod
    def git(url: str, *, password: str, username: str = DEFAULT_GIT_USERNAME) -> "Secret":
        """Add a login to fetches from and pushes to one repository. `password` may be a token."""
        from pinfold.model.egress.git import repository_rule

        if not re.fullmatch(r"https://[\w.-]+(:[0-9]+)?/[^/\s?#][^\s?#]*", url):
            raise InvalidRequestError(
                "A git secret's URL must look like https://HOST/REPOSITORY, with no login in it."
            )
        rule = repository_rule(url, _checked(username), _checked(password))
        assert rule.headers
        assert rule.match
        assert rule.match.path
        match = {"path": {"regex": rule.match.path.text}}
        return Secret(urlsplit(url).hostname or "", rule.headers, [match])

    def __repr__(self) -> str:
        return f"<Secret {self._subscription or ', '.join(self._headers)} for {self._domain}>"


def secret_rules(secrets: Sequence[Secret]) -> dict[str, list[Json]]:
    """Return the API's rules for these secrets, by domain.

    Only the first rule that matches applies, so secrets with the same conditions share one.
    """
    shared: dict[str, list[tuple[Json, dict[str, str]]]] = {}
    for secret in secrets:
        rules = shared.setdefault(secret._domain.lower(), [])
        for match in secret._matches:
            headers = next((headers for other, headers in rules if other == match), None)
            if headers is None:
                rules.append((match, headers := {}))
            headers |= secret._headers
    by_domain: dict[str, list[Json]] = {
        domain: [
            present(match=match or None, transform=[{"headers": headers}])
            # A rule with no conditions would hide all that follow it.
            for match, headers in sorted(rules, key=lambda rule: not rule[0])
        ]
        for domain, rules in shared.items()
    }
    for secret in secrets:
        if secret._subscription:
            by_domain[secret._domain].insert(0, {"subscription": secret._subscription})
    return by_domain


def _checked(value: str) -> str:
    value = value.strip()
    if not (value and value.isprintable()):
        raise InvalidRequestError("A secret is blank, or has a line break or a control character.")
    return value
