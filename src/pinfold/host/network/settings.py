"""These are the settings that the gateway is given, and the summary that it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pinfold.model.egress.policy import Connection, Policy

HOST_ALIAS = "host.pinfold.internal"
"""The name of the host's loopback. A sandbox reaches it only if an exception allows that."""


@dataclass(frozen=True, slots=True)
class Limits:
    """These are the gateway's limits per session. Work over a rate waits, after a 2 s burst."""

    connections: int = 1024
    connections_per_second: int = 500
    dials_per_second: float = 150
    """The rate of dials to one address and port. Half a minute's worth may come at once."""
    questions_per_second: int = 250
    opening_bytes: int = 32768
    """How much of a connection is read to find its ClientHello or Host header."""
    opening_s: float = 10
    connect_s: float = 15
    idle_s: float = 3600
    all_buffer_bytes: int = 1 << 30
    """The limit on all sessions' buffers together. No session may have more than half."""


@dataclass(frozen=True, slots=True)
class NetworkOptions:
    """These are the operator's network settings, which apply to every session."""

    exceptions: Sequence[str] = ()
    """The guarded places to allow: `name:port`, `*.name:port`, `CIDR` or `CIDR:port`."""
    upstream_proxy: str | None = field(default=None, repr=False)
    """The proxy to CONNECT through, as `http://[user:password@]host:port`."""
    no_proxy: Sequence[str] = ()
    extra_ca_pem: str = ""
    resolvers: Sequence[str] = ()
    """The DNS servers, as `address[:port]`. With none, /etc/hosts and resolv.conf are followed."""
    proxy_resolves: bool = False
    """Whether the proxy gets names, not checked addresses, and so must do the guard's job."""
    guarded_cidrs: Sequence[str] = ()
    """More ranges to keep out of reach, such as this host's address on a router."""
    limits: Limits = Limits()


@dataclass(frozen=True, slots=True)
class SessionNetwork:
    """Holds one session's network policy, with the keys that its rules need."""

    policy: Policy
    ca_cert_pem: str | None = None
    """The sandbox's CA. It and its key are needed only if some domain has rules."""
    ca_key_pem: str | None = field(default=None, repr=False)
    identity: Mapping[str, str] = field(default_factory=dict)
    """The claims of the token that a forwarded request carries."""
    signing_key_pem: str | None = field(default=None, repr=False)
    buffer_bytes: int | None = None
    """The most that the gateway may hold for the session's connections."""


DENY_ALL = SessionNetwork(Policy("deny-all"))


@dataclass(frozen=True, slots=True)
class AccessToken:
    """This is what the gateway knows of a subscription. One that is gone has no `secret`."""

    key: str
    """The project and the subscription's name, with a slash between, as rules give them."""
    host: str = ""
    secret: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict)
    """The headers that go with the token. They are not secret."""
    issued_at: int = 0
    renew_at: int = 0
    """When a request should first ask the server for a newer token."""
    expires_at: int = 0
    problem: str = ""
    """Why there is no newer token, in words for the agent's user."""
    has_ended: bool = False


@dataclass(frozen=True, slots=True)
class Summary:
    """A summary is a session's connection log, with its traffic in total."""

    connections: list[Connection] = field(default_factory=list)
    sent_bytes: int = 0
    received_bytes: int = 0
