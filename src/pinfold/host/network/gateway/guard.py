"""The guard keeps sandboxes from the host and its private networks, whatever their policy."""

import errno
import ipaddress
from collections.abc import Iterable

from pinfold.host.linux import netlink, routing
from pinfold.host.network import patterns
from pinfold.host.network.gateway.verdicts import RefusedError
from pinfold.host.network.patterns import Address, HostPattern, Range
from pinfold.host.network.settings import NetworkOptions

# The ranges kept for documentation are not here. They count as public, which lets a test build an
# internet out of them; an operator who numbers a network from one lists it in `guarded_cidrs`.
_SPECIAL = {
    "loopback": ("0.0.0.0/8", "127.0.0.0/8", "::/127"),
    "private": (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
        *("fc00::/7", "fec0::/10"),
    ),
    # Azure's host agent is its metadata service's twin, at an address that looks public.
    "link-local": ("169.254.0.0/16", "168.63.129.16/32", "fe80::/10"),
    "multicast": ("224.0.0.0/4", "ff00::/8"),
    # These carry an IPv4 address that a translator would deliver to: NAT64, Teredo and 6to4.
    "translated": ("64:ff9b::/32", "2001::/32", "2002::/16", "192.88.99.0/24"),
    "reserved": (
        *("192.0.0.0/24", "198.18.0.0/15", "240.0.0.0/4"),
        *("2001::/23", "::/3", "4000::/2", "8000::/1"),
    ),
}
_RANGES = [(ipaddress.ip_network(cidr), kind) for kind, cidrs in _SPECIAL.items() for cidr in cidrs]
_SHORTEST_SITE_PREFIX = 48
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EOPNOTSUPP)


class Guard:
    """Refuses private, local and reserved addresses, unless the operator made an exception."""

    def __init__(self) -> None:
        self._routes = netlink.open_socket(netlink.NETLINK_ROUTE)
        self._exceptions: list[HostPattern] = []
        self._ranges: list[tuple[Range, str]] = _RANGES

    def close(self) -> None:
        self._routes.close()

    def apply(self, options: NetworkOptions) -> None:
        self._exceptions = [patterns.parse_exception(each) for each in options.exceptions]
        added = [ipaddress.ip_network(cidr, strict=False) for cidr in options.guarded_cidrs]
        self._ranges = _RANGES + [(each, "guarded") for each in added]

    def check(self, name: str | None, address: Address, port: int) -> None:
        """Raise if `address` is guarded. `name` is what we resolved, never the sandbox's claim."""
        if covers(self._exceptions, name, address, port) or not (kind := self._kind(address)):
            return
        subject = f"{name} leads to" if name else f"{address} is"
        raise RefusedError(
            "blocked",
            f"{kind} address",
            f"{subject} a {kind} address, which no policy opens. "
            f"The server's operator can add an exception for {name or address}:{port}.",
            str(address),
        )

    def trusts(self, name: str, port: int | None) -> bool:
        """Say whether an exception covers a name on this port or, for None, on any port."""
        return any(covers([each], name, None, port or each.port or 0) for each in self._exceptions)

    def is_public(self, address: Address) -> bool:
        return not self._kind(address)

    def _kind(self, address: Address) -> str | None:
        for each, kind in self._ranges:
            if address in each:
                return kind
        # The route is looked up each time, since the host gains and loses addresses as it runs.
        try:
            route = routing.find_route(self._routes, address.packed)
        except OSError as error:
            if error.errno in _NO_ROUTE:
                return None
            raise
        if not route.leaves_machine:
            return "host"
        # With IPv6, a home or office network has public addresses.
        if address.version == 6 and route.on_link and route.prefix_length >= _SHORTEST_SITE_PREFIX:
            return "private"
        return None


def covers(
    entries: Iterable[HostPattern], name: str | None, address: Address | None, port: int
) -> bool:
    for entry in entries:
        if entry.port not in (None, port):
            continue
        if isinstance(entry.where, str):
            if name and patterns.matches(entry.where, name):
                return True
        elif address and address in entry.where:
            return True
    return False
