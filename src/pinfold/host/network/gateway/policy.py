"""This module judges names and connections by a session's policy. It never uses the network."""

import ipaddress
from collections.abc import Callable
from dataclasses import dataclass

from pinfold.host.network import patterns
from pinfold.host.network.gateway.greeting import Greeting
from pinfold.host.network.gateway.synthetic import PUBLIC, RESERVED
from pinfold.host.network.gateway.verdicts import RefusedError
from pinfold.host.network.patterns import Address, Range
from pinfold.model.egress.policy import Domain, Policy, Rule

_WEB_PORTS = (80, 443)


@dataclass(frozen=True, slots=True)
class Destination:
    """Says where the sandbox sent a packet. An expired synthetic address leaves only the port."""

    name: str | None
    address: str | None
    port: int


@dataclass(frozen=True, slots=True)
class Route:
    """A route says where an allowed connection is to go, and how it must be handled."""

    host: str
    """The name or address to dial."""
    rule: str
    rules: tuple[Rule, ...] = ()
    via_broker: bool = False
    """Whether the broker reads each request, to apply `rules` or only to enforce `host`."""
    by_range: bool = False
    """Whether only addresses in the allowed ranges may be dialled."""


class CompiledPolicy:
    """Indexes a session's policy, so that each connection is quick to judge."""

    def __init__(
        self, policy: Policy, is_excepted: Callable[[str, int], bool] = lambda name, port: False
    ) -> None:
        self._is_excepted = is_excepted
        custom = policy.mode == "custom"
        domains = policy.domains if custom else ()
        self._allowed = [_range(cidr) for cidr in policy.allowed_cidrs if custom]
        self._denied = [_range(cidr) for cidr in policy.denied_cidrs]
        self._exact: dict[str, list[tuple[int, Domain]]] = {}
        self._wild: list[tuple[int, Domain]] = []
        for place, domain in enumerate(domains):
            group = (
                self._wild if "*" in domain.pattern else self._exact.setdefault(domain.pattern, [])
            )
            group.append((place, domain))
        starred = any(domain.pattern == "*" for domain in domains)
        self.open_by = "allow-all" if policy.mode == "allow-all" else "*" if starred else None
        """The rule, if any, that allows every name and also traffic without a name."""
        self.closed = not (self.open_by or domains or self._allowed)
        self._ranges_only = bool(self._allowed and not domains)

    def is_synthetic(self, address: ipaddress.IPv4Address) -> bool:
        """Say whether an address stands for a name.

        Hosts may really have addresses of the public range, so a policy that allows a part of
        that range takes this part back. A wider range, such as 0.0.0.0/0, does not mean it.
        """
        if address not in PUBLIC:
            return address in RESERVED
        return not any(
            each.prefixlen >= PUBLIC.prefixlen and address in each for each in self._allowed
        )

    def is_open(self, destination: Destination) -> bool:
        """Say whether a destination may be sent anything, whatever name its greeting has.

        An exception opens one name, not its neighbours at the same private address. So for an
        excepted name the greeting's name is enforced, as it is for an allow list.
        """
        name = destination.name
        return bool(self.open_by) and not (name and self._is_excepted(name, destination.port))

    def has_rules(self, name: str) -> bool:
        return any(domain.rules for domain in self._domains_of(name))

    def judge_name(self, name: str) -> Route:
        """Return the route for a name, or raise if it may not be looked up."""
        if domains := self._domains_of(name):
            rules = tuple(rule for domain in domains for rule in domain.rules)
            decisive = next((domain for domain in domains if domain.rules), domains[0])
            return Route(name, decisive.pattern, rules)
        if self.open_by:
            return Route(name, self.open_by)
        if self._ranges_only:
            return Route(name, "allowed subnets", by_range=True)
        raise self._denial(name)

    def judge(self, destination: Destination, greeting: Greeting) -> Route:
        """Return the route for a connection with this greeting, or raise if it is refused."""
        if destination.address:
            address = ipaddress.IPv4Address(destination.address)
            self._check_not_denied(address)
            if allowed := _containing(self._allowed, address):
                return Route(destination.address, str(allowed), by_range=True)
        dialled = destination.name or destination.address
        # The name that the server will see is the one that is judged, and then the one dialled.
        name = destination.name if self._ranges_only else greeting.name or destination.name
        if name is None:
            if dialled is None:
                raise RefusedError(
                    "failed", "stale address", "That address has expired. Look the name up again."
                )
            if self.open_by:
                return Route(dialled, self.open_by)
            raise self._denial(dialled)
        route = self.judge_name(name)
        tls_port = destination.port if greeting.kind == "tls" else None
        rules = tuple(rule for rule in route.rules if rule.tls_port in (None, tls_port))
        if rules and greeting.kind in ("tls", "http"):
            return Route(name, route.rule, rules, via_broker=True)
        if route.by_range:
            return route
        if self.is_open(destination) and not rules:
            return Route(dialled or name, route.rule)
        unknown = greeting.kind in ("opaque", "unsure") and destination.port in _WEB_PORTS
        if unknown or greeting.kind == "bad-tls":
            reason = f"The connection to {name} does not open with well-formed TLS or HTTP."
            raise RefusedError("blocked", "unreadable", reason)
        return Route(name, route.rule, via_broker=greeting.kind == "http")

    def check_address(self, address: Address, route: Route) -> None:
        self._check_not_denied(address)
        if route.by_range and not _containing(self._allowed, address):
            raise self._denial(route.host, str(address))

    def needs_address(self, route: Route) -> bool:
        """Say whether the verdict depends on the address that a name resolves to."""
        return route.by_range or bool(self._denied)

    def _domains_of(self, name: str) -> list[Domain]:
        wild = [each for each in self._wild if patterns.matches(each[1].pattern, name)]
        return [domain for _, domain in sorted(self._exact.get(name, []) + wild)]

    def _check_not_denied(self, address: Address) -> None:
        if denied := _containing(self._denied, address):
            reason = f"The sandbox's network policy denies {denied}."
            raise RefusedError("denied", str(denied), reason, str(address))

    def _denial(self, host: str, address: str | None = None) -> RefusedError:
        if self.closed:
            return RefusedError("denied", "deny-all", "The sandbox's network policy is deny-all.")
        reason = f"The sandbox's network policy does not allow {host}."
        return RefusedError("denied", "not in the allow list", reason, address)


def _range(cidr: str) -> Range:
    return ipaddress.ip_network(cidr, strict=False)


def _containing(ranges: list[Range], address: Address) -> Range | None:
    return next((each for each in ranges if address in each), None)
