"""This module looks up the real addresses of allowed names.

getaddrinfo is avoided: it takes a thread per look-up, so one sandbox could use up all the threads.
"""

import asyncio
import io
import time
from collections.abc import Sequence

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import dns.rdata
import dns.resolver
from dns.rdatatype import RdataType

from pinfold.host.network import patterns
from pinfold.host.network.gateway.verdicts import RefusedError
from pinfold.host.network.patterns import Address
from pinfold.host.network.settings import HOST_ALIAS

_LIFETIME_S = 8
_AT_ONCE = 32
_CACHED = 256
_SHORTEST_TTL_S, _LONGEST_TTL_S = 1, 60
_MOST_ADDRESSES = 8


class NoSuchNameError(RefusedError):
    """The name does not exist, or has no address."""

    def __init__(self, name: str) -> None:
        super().__init__("failed", "", f"There is no host {name}.")


class UpstreamDns:
    """Asks the host's DNS servers, and holds the names in its hosts file, which need no asking."""

    def __init__(self, resolvers: Sequence[str], *, hosts: str, resolv_conf: str) -> None:
        self.hosts = _parse_hosts(f"127.0.0.1 {HOST_ALIAS}\n" + ("" if resolvers else hosts))
        self._resolver = dns.asyncresolver.Resolver(configure=False)
        self._resolver.domain = dns.name.root
        if resolvers:
            servers = map(patterns.parse_resolver, resolvers)
            self._resolver.nameservers = [dns.nameserver.Do53Nameserver(*s) for s in servers]
        else:
            try:
                self._resolver.read_resolv_conf(io.StringIO(resolv_conf))
            except (dns.exception.DNSException, ValueError):
                self._resolver.nameservers = ["127.0.0.1"]
        self._resolver.use_edns(0, 0, 1232)

    async def ask(self, name: str, kind: RdataType) -> tuple[list[dns.rdata.Rdata], float]:
        """Return a name's records, and for how many seconds they are valid."""
        try:
            answer = await self._resolver.resolve(
                name, kind, search=True, raise_on_no_answer=False, lifetime=_LIFETIME_S
            )
        except dns.resolver.NXDOMAIN:
            raise NoSuchNameError(name) from None
        except (dns.exception.DNSException, OSError):
            raise RefusedError("failed", "", f"No resolver answered for {name}.") from None
        return list(answer.rrset or ()), answer.expiration - time.time()


class Resolver:
    """Caches one session's look-ups. A shared cache would leak them between sandboxes."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._cache: dict[tuple[str, int], tuple[float, list[Address]]] = {}

    def forget(self) -> None:
        self._cache.clear()

    async def records(
        self, upstream: UpstreamDns, name: str, kind: RdataType
    ) -> list[dns.rdata.Rdata]:
        async with self._slots:
            return (await upstream.ask(name, kind))[0]

    async def addresses(self, upstream: UpstreamDns, name: str, version: int) -> list[Address]:
        if listed := upstream.hosts.get(name):
            return [address for address in listed if address.version == version]
        async with self._slots:
            expiry, found = self._cache.get((name, version), (0.0, []))
            if expiry > time.monotonic():
                return found
            records, ttl = await upstream.ask(name, RdataType.A if version == 4 else RdataType.AAAA)
        parsed = (patterns.as_address(record.to_text()) for record in records[:_MOST_ADDRESSES])
        found = [address for address in parsed if address]
        expiry = time.monotonic() + min(max(ttl, _SHORTEST_TTL_S), _LONGEST_TTL_S)
        self._cache[name, version] = expiry, found
        if len(self._cache) > _CACHED:
            del self._cache[next(iter(self._cache))]
        return found


def _parse_hosts(text: str) -> dict[str, list[Address]]:
    hosts: dict[str, list[Address]] = {}
    for line in text.splitlines():
        fields = line.partition("#")[0].lower().split()
        if fields and (address := patterns.as_address(fields[0])):
            for name in fields[1:]:
                hosts.setdefault(name.removesuffix("."), []).append(address)
    return hosts
