"""What a sandbox may reach, and the record of what it tried."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True)
class Matcher:
    kind: Literal["exact", "starts_with", "regex"]
    """A regex is RE2, and unanchored."""
    text: str


@dataclass(frozen=True, slots=True)
class PairMatcher:
    """For one header or query parameter. An absent half matches anything."""

    key: Matcher | None = None
    value: Matcher | None = None


@dataclass(frozen=True, slots=True)
class Match:
    """A request must satisfy every part: any one of the methods, and all of the pairs."""

    path: Matcher | None = None
    methods: tuple[str, ...] = ()
    query: tuple[PairMatcher, ...] = ()
    headers: tuple[PairMatcher, ...] = ()


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: str = ""
    content_type: str | None = None


@dataclass(frozen=True, slots=True)
class Rule:
    """Exactly one of `headers`, `forward_url` and `reply` is set."""

    match: Match | None = None
    headers: dict[str, str] | None = field(default=None, repr=False)
    """To set on the way out. The values are secrets."""
    forward_url: str | None = None
    reply: Reply | None = None


@dataclass(frozen=True, slots=True)
class Domain:
    pattern: str
    """Lower-case ASCII. `*` alone is everything, a leading `*` any depth, an inner one a label."""
    rules: tuple[Rule, ...] = ()


@dataclass(frozen=True, slots=True)
class Policy:
    mode: Literal["allow-all", "deny-all", "custom"]
    domains: tuple[Domain, ...] = ()
    allowed_cidrs: tuple[str, ...] = ()
    denied_cidrs: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Connection:
    """One attempt to reach something: a TCP connection, a DNS question or a UDP packet."""

    started_at: int
    protocol: Literal["dns", "tcp", "tls", "http", "udp"]
    host: str | None
    address: str | None
    """The real one, where it was named or dialled. Never a synthetic one."""
    port: int
    verdict: Literal["allowed", "denied", "blocked", "failed"]
    """`denied` by the policy, `blocked` whatever the policy says, or allowed and then `failed`."""
    rule: str
    """The part of the policy, or the guard, that decided."""
    detail: str | None = None
    brokered: bool = False
    sent_bytes: int = 0
    received_bytes: int = 0
    open: bool = False
    count: int = 1
    """How many finished attempts, alike in all but time and bytes, this stands for."""
