"""Defines network policies, which say what a sandbox may reach, and the record of its attempts."""

import ipaddress
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True, slots=True)
class Matcher:
    """A matcher tests a text, such as a path or the value of a header."""

    kind: Literal["exact", "starts_with", "regex"]
    """How the text is compared. A regex is RE2, and unanchored."""
    text: str


@dataclass(frozen=True, slots=True)
class PairMatcher:
    """A pair matcher tests one header or query parameter. An absent half matches anything."""

    key: Matcher | None = None
    value: Matcher | None = None


@dataclass(frozen=True, slots=True)
class Match:
    """Selects requests that match `path`, one of `methods`, and all of `query` and `headers`."""

    path: Matcher | None = None
    methods: tuple[str, ...] = ()
    query: tuple[PairMatcher, ...] = ()
    headers: tuple[PairMatcher, ...] = ()


@dataclass(frozen=True, slots=True)
class Reply:
    """A reply is an answer that the gateway gives by itself, in place of the server's."""

    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: str = ""
    content_type: str | None = None


@dataclass(frozen=True, slots=True)
class Rule:
    """Handles matching requests. It has exactly one of `headers`, `forward_url` and `reply`."""

    match: Match | None = None
    headers: dict[str, str] | None = field(default=None, repr=False)
    """The headers to set on the way out. Their values are secrets."""
    forward_url: str | None = None
    reply: Reply | None = None
    tls_port: int | None = None
    """If set, the rule exists only for TLS connections to this port."""
    subscription: str | None = None
    """The stored login whose access token is set, for a rule whose `headers` are empty."""

    @property
    def diverts(self) -> bool:
        """Say whether the rule keeps the requests that it matches from their server."""
        return self.headers is None


@dataclass(frozen=True, slots=True)
class Domain:
    """A domain is a pattern of allowed host names, with the rules for requests to them."""

    pattern: str
    """The host pattern, in lower-case ASCII. `*` alone matches every host, a leading `*` matches
    subdomains at any depth, and an inner `*` matches one label."""
    rules: tuple[Rule, ...] = ()


@dataclass(frozen=True, slots=True)
class Policy:
    """Says what a sandbox may reach."""

    mode: Literal["allow-all", "deny-all", "custom"]
    domains: tuple[Domain, ...] = ()
    allowed_cidrs: tuple[str, ...] = ()
    denied_cidrs: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Connection:
    """This records one attempt to reach out: a TCP connection, a DNS question or a UDP packet."""

    started_at: int
    protocol: Literal["dns", "tcp", "tls", "http", "udp"]
    host: str | None
    address: str | None
    """The real address, if one was named or dialled. It is never one that the gateway made up."""
    port: int
    verdict: Literal["allowed", "denied", "blocked", "failed"]
    """It was `allowed`, `denied` by the policy, `blocked` regardless, or allowed but `failed`."""
    rule: str
    """The part of the policy, or the guard, that decided."""
    detail: str | None = None
    brokered: bool = False
    sent_bytes: int = 0
    received_bytes: int = 0
    open: bool = False
    count: int = 1
    """The number of finished attempts merged into this record, alike but for time and bytes."""


@dataclass(frozen=True, slots=True)
class PolicyChange:
    """A policy change is a request to replace a sandbox's policy, or to add to it."""

    policy: Policy
    presets: tuple[str, ...] = ()
    """The names of presets whose hosts are allowed too."""
    merge: bool = False
    """Whether to add to the current policy, keeping its secrets, instead of replacing it."""


MirrorKind = Literal["pip", "pip-extra", "npm", "apt", "apt-security"]


@dataclass(frozen=True, slots=True)
class Mirror:
    """This is a package mirror that the host uses, and so its sandboxes too."""

    kind: MirrorKind
    url: str
    """The URL, with no login in it."""
    authorization: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class HostNetwork:
    """This holds what `pinfold setup` found out about the network that the machine is in."""

    mirrors: tuple[Mirror, ...] = ()
    proxy: str | None = field(default=None, repr=False)
    no_proxy: tuple[str, ...] = ()
    extra_cas: tuple[str, ...] = ()
    exceptions: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Source:
    """A source is the repository or tarball that a new sandbox fetches into its directory."""

    kind: Literal["git", "tarball"]
    url: str = field(repr=False)
    """The URL has no login in it, but its query may be a signature."""
    depth: int | None = None
    revision: str | None = None
    login: tuple[str, str] | None = field(default=None, repr=False)
    in_subdirectory: bool = True
    submodules: bool = True


def with_secrets(policy: Policy, change: Callable[[str], str]) -> Policy:
    """Return `policy` with each secret put through `change`."""

    def changed(rule: Rule) -> Rule:
        if rule.headers is None:
            return rule
        return replace(rule, headers={name: change(value) for name, value in rule.headers.items()})

    domains = (Domain(each.pattern, tuple(map(changed, each.rules))) for each in policy.domains)
    return replace(policy, domains=tuple(domains))


def without_secrets(policy: Policy) -> Policy:
    return with_secrets(policy, lambda _: "")


def without_secret_rules(policy: Policy) -> Policy:
    """Return a policy that reaches the same places, but has no rule that adds a secret."""
    domains = (
        Domain(each.pattern, tuple(rule for rule in each.rules if rule.diverts))
        for each in policy.domains
    )
    return merged(replace(policy, domains=tuple(domains)), Policy("deny-all"))


def merged(first: Policy, second: Policy) -> Policy:
    """Return a policy that allows what either allows, except addresses that either denies.

    The rules of `first` come first, and replace those of `second` that match the same requests.
    """
    # Entries are never joined: a wildcard's rules would move past the ones that come between.
    renewed = {_purpose(domain, rule) for domain in first.domains for rule in domain.rules}
    older = [
        Domain(each.pattern, tuple(r for r in each.rules if _purpose(each, r) not in renewed))
        for each in second.domains
    ]
    star = [Domain("*")] * ("allow-all" in (first.mode, second.mode))
    listed = [*first.domains, *older, *star]
    covered = {domain.pattern for domain in listed if domain.rules}
    domains = []
    for domain in listed:
        if domain.rules or domain.pattern not in covered:
            covered.add(domain.pattern)
            domains.append(domain)
    allowed = tuple(dict.fromkeys(first.allowed_cidrs + second.allowed_cidrs))
    denied = tuple(dict.fromkeys(first.denied_cidrs + second.denied_cidrs))
    if not domains and not allowed:
        return Policy("deny-all")
    if star and not denied and not any(domain.rules for domain in domains):
        return Policy("allow-all")
    return Policy("custom", tuple(domains), allowed, denied)


def _purpose(domain: Domain, rule: Rule) -> object:
    """Return what a rule applies to, so that a merge can drop an older duplicate and its secret."""
    return domain.pattern, rule.match, rule.tls_port


def allowing(hosts: Iterable[str]) -> Policy:
    """Return a policy that allows exactly these names and addresses."""
    names, ranges = [], []
    for host in dict.fromkeys(hosts):
        try:
            ranges.append(str(ipaddress.ip_network(host)))
        except ValueError:
            names.append(Domain(host))
    return Policy("custom", tuple(names), tuple(ranges))
