"""A network policy says what a sandbox may reach. This module builds one and its wire form."""

import copy
import ipaddress
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, final

from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.network.secrets import Secret, secret_rules
from pinfold.sdk.values import Json, strings

_FIELDS = ("mode", "allow", "subnets", "presets", "merge")
_RESPONSE_FIELDS = ("allowedDomains", "allowedCIDRs", "deniedCIDRs")


@final
class NetworkPolicy:
    """A sandbox reaches only what its policy lists. `denied_cidrs` beat everything else.

    `*.example.com` is any name below that one, and `*` is every name and address. No policy reaches
    the server's machine or a private range, unless the operator has made an exception.
    """

    def __init__(
        self,
        *,
        domains: Sequence[str] = (),
        presets: Sequence[str] = (),
        allowed_cidrs: Sequence[str] = (),
        denied_cidrs: Sequence[str] = (),
    ) -> None:
        self._rules: dict[str, list[Json]] = {each: [] for each in strings(domains, "domains")}
        self._presets = strings(presets, "presets")
        self._allowed = strings(allowed_cidrs, "allowed_cidrs")
        self._denied = strings(denied_cidrs, "denied_cidrs")
        self._merge = False

    @staticmethod
    def allow_all() -> "NetworkPolicy":
        """Return the policy that allows the whole internet."""
        return NetworkPolicy(domains=["*"])

    @staticmethod
    def deny_all() -> "NetworkPolicy":
        """Return the policy that allows nothing."""
        return NetworkPolicy()

    @staticmethod
    def from_api(document: Mapping[str, Any]) -> "NetworkPolicy":
        """Read a policy in the API's form, which also has matchers, `forwardURL` and `response`."""
        _require_fields(document, "A policy", _FIELDS, _RESPONSE_FIELDS)
        _require_fields(subnets := document.get("subnets", {}), "subnets", ("allow", "deny"))

        def listed(within: Json, field: str, prefix: str = "") -> list[str]:
            return strings(within.get(field, ()), prefix + field)

        policy = NetworkPolicy(
            domains=listed(document, "allowedDomains"),
            presets=listed(document, "presets"),
            allowed_cidrs=listed(subnets, "allow", "subnets.") + listed(document, "allowedCIDRs"),
            denied_cidrs=listed(subnets, "deny", "subnets.") + listed(document, "deniedCIDRs"),
        )
        policy._rules |= _rules_in(document.get("allow", ()))
        mode = document.get("mode", "custom")
        if mode not in ("allow-all", "deny-all", "custom"):
            raise InvalidRequestError("mode must be allow-all or deny-all, or be left out.")
        if mode != "custom" and policy != NetworkPolicy():
            raise InvalidRequestError(f"The mode {mode} takes no lists. Leave mode out.")
        if mode == "allow-all":
            policy = NetworkPolicy.allow_all()
        policy._merge = document.get("merge", False)
        if not isinstance(policy._merge, bool):
            raise InvalidRequestError("merge must be true or false.")
        return policy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NetworkPolicy) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(self._rules))

    def __repr__(self) -> str:
        """Describe the policy without its rules, which may hold secrets."""
        parts = {
            "domains": [*self._rules],
            "presets": self._presets,
            "allowed_cidrs": self._allowed,
            "denied_cidrs": self._denied,
        }
        shown = " ".join(f"{name}={part}" for name, part in parts.items() if part)
        return f"<NetworkPolicy {shown or 'deny-all'}>"


def allowing(allow: Iterable[str]) -> NetworkPolicy:
    """Return the policy that allows these presets, domains and addresses, and nothing else."""
    from pinfold.model.egress.presets import PRESETS  # Most programs never need it.

    entries = [*dict.fromkeys(allow)]
    return NetworkPolicy(
        domains=[each for each in entries if each not in PRESETS and not is_cidr(each)],
        presets=[each for each in entries if each in PRESETS],
        allowed_cidrs=[each for each in entries if is_cidr(each)],
    )


def is_cidr(text: str) -> bool:
    """Tell whether `text` is a CIDR or a single address."""
    try:
        ipaddress.ip_network(text, strict=False)
    except ValueError:
        return False
    return True


def combined(*policies: NetworkPolicy, merge: bool = False) -> NetworkPolicy:
    """Join policies, with earlier rules first. With `merge`, the result adds to a sandbox's own."""
    whole = NetworkPolicy(
        presets=[*dict.fromkeys(each for policy in policies for each in policy._presets)],
        allowed_cidrs=[each for policy in policies for each in policy._allowed],
        denied_cidrs=[each for policy in policies for each in policy._denied],
    )
    for policy in policies:
        for domain, rules in policy._rules.items():
            whole._rules.setdefault(domain, []).extend(rules)
    whole._merge = merge or any(policy._merge for policy in policies)
    return whole


def request_rules(policy: NetworkPolicy) -> dict[str, list[Json]]:
    """Return the rules of each domain that has any. They may hold secrets."""
    return {domain: rules for domain, rules in policy._rules.items() if rules}


def policy_body(policy: NetworkPolicy | None, secrets: Sequence[Secret]) -> Json | None:
    """Return the wire form. Secrets without a `policy` are merged into the sandbox's policy."""
    if policy is None and not secrets:
        return None
    if not isinstance(policy, NetworkPolicy | None):
        raise InvalidRequestError("network takes a NetworkPolicy, like NetworkPolicy.deny_all().")
    from_secrets = NetworkPolicy.from_api({"allow": secret_rules(secrets)})
    whole = combined(from_secrets, policy or NetworkPolicy(), merge=policy is None)
    if whole == NetworkPolicy.allow_all():
        return {"mode": "allow-all"}
    if whole == NetworkPolicy.deny_all():
        return {"mode": "deny-all"}
    subnets = _filled(allow=whole._allowed, deny=whole._denied)
    return _filled(allow=whole._rules, subnets=subnets, presets=whole._presets, merge=whole._merge)


def _filled(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _rules_in(allow: Any) -> dict[str, list[Json]]:
    if not isinstance(allow, Mapping):
        return {domain: [] for domain in strings(allow, "allow")}
    if not all(isinstance(rules, list | tuple) for rules in allow.values()):
        raise InvalidRequestError("allow must map each domain to a list of rules, or to [].")
    return {domain: copy.deepcopy([*rules]) for domain, rules in allow.items()}


def _require_fields(
    document: object, what: str, fields: Sequence[str], tolerated: Sequence[str] = ()
) -> None:
    """Refuse an unknown field. It would never reach the server, and may have held a denial."""
    if not isinstance(document, Mapping):
        raise InvalidRequestError(f"{what} must be an object, with any of {', '.join(fields)}.")
    for name in document:
        if name not in (*fields, *tolerated):
            shown = repr(name) if str(name).isalpha() and len(name) < 20 else "of that name"
            raise InvalidRequestError(f"{what} has no field {shown}, only {', '.join(fields)}.")
