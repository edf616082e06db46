"""The dialer opens the gateway's outgoing connections, once the policy and the guard allow them."""

import asyncio
import base64
import os
import socket
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from pinfold.host.network import patterns
from pinfold.host.network.broker.access_tokens import AccessTokens
from pinfold.host.network.broker.serving import Broker
from pinfold.host.network.buffers import GatewayBudget, SessionBudget
from pinfold.host.network.gateway import sockets
from pinfold.host.network.gateway.guard import Guard, covers
from pinfold.host.network.gateway.policy import CompiledPolicy, Route
from pinfold.host.network.gateway.resolver import NoSuchNameError, Resolver, UpstreamDns
from pinfold.host.network.gateway.sockets import Pipe
from pinfold.host.network.gateway.throttling import SocketLimiter
from pinfold.host.network.gateway.verdicts import RefusedError
from pinfold.host.network.patterns import Address, Proxy
from pinfold.host.network.settings import DENY_ALL, NetworkOptions

_LONGEST_PROXY_REPLY = 16384
_FIRST_TRY_SHARE = 1 / 3


class Shared:
    """Holds what all sessions share: the operator's options, the guard and the memory budget."""

    def __init__(self, on_measured: Callable[[], None], tokens: AccessTokens) -> None:
        self.tokens = tokens
        self.live_sessions = 0
        self.pipe = Pipe()
        self.guard = Guard()
        self.budget = GatewayBudget(lambda: self.limits, on_measured)
        self.apply(NetworkOptions(), hosts="", resolv_conf="")

    def apply(self, options: NetworkOptions, *, hosts: str, resolv_conf: str) -> None:
        self.guard.apply(options)
        self.options = options
        self.limits = options.limits
        self.upstream = UpstreamDns(options.resolvers, hosts=hosts, resolv_conf=resolv_conf)
        self.proxy = patterns.parse_proxy(url) if (url := options.upstream_proxy) else None
        self.no_proxy = [e for text in options.no_proxy for e in patterns.parse_no_proxy(text)]


class Peer(NamedTuple):
    """A peer is a host and port that the gateway connects to for a sandbox."""

    name: str | None
    address: Address | None
    """The address, or None where the upstream proxy resolves the name."""
    port: int


class Dialer:
    """Opens one session's outgoing connections, within its policy and its limits."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.policy = CompiledPolicy(DENY_ALL.policy)
        self.resolver = Resolver()
        self.broker: Broker | None = None
        self.budget = SessionBudget(shared.budget)
        self.limiter = SocketLimiter(self.budget)

    def check(self, peer: Peer, route: Route) -> None:
        if peer.address:
            self.policy.check_address(peer.address, route)
            self.shared.guard.check(peer.name, peer.address, peer.port)
        elif not (peer.name and self.proxy_resolves(peer.name, peer.port, route)):
            raise NoSuchNameError(peer.name or "")

    def proxy_resolves(self, name: str, port: int | None, route: Route) -> bool:
        """Say whether the proxy may resolve a name, which bypasses the guard's address check."""
        shared = self.shared
        return (
            shared.proxy is not None
            and (shared.options.proxy_resolves or shared.guard.trusts(name, port))
            and not covers(shared.no_proxy, name, None, port or 0)
            and not self.policy.needs_address(route)
        )

    async def dial(self, host: str, port: int, route: Route) -> tuple[socket.socket, Peer]:
        """Connect to the first allowed address of `host` that answers, or raise RefusedError."""
        patience = self.shared.limits.connect_s
        refusal: RefusedError | None = None
        barred_by_ipv4 = False
        try:
            async with asyncio.timeout(patience):
                async for peer, others_follow in self._peers(host, port, route):
                    # Owners list IPv4 ranges, and the same machine may have an IPv6 address too.
                    if barred_by_ipv4 and peer.address and peer.address.version == 6:
                        break
                    try:
                        self.check(peer, route)
                        self.limiter.check_descriptor()
                        share = patience * _FIRST_TRY_SHARE if others_follow else None
                        async with asyncio.timeout(share):
                            return await self._connect(peer, route), peer
                    except RefusedError as error:
                        refusal = refusal or error
                        is_ipv4 = peer.address is not None and peer.address.version == 4
                        barred_by_ipv4 |= is_ipv4 and not route.by_range
                    except OSError as error:
                        if not refusal or refusal.verdict != "failed":
                            refusal = _failure(host, port, error, peer.address)
        except RefusedError as error:
            refusal = refusal or error
        except TimeoutError as error:
            refusal = _failure(host, port, error, None)
        raise refusal or NoSuchNameError(host)

    async def _peers(self, host: str, port: int, route: Route) -> AsyncIterator[tuple[Peer, bool]]:
        if literal := patterns.as_address(host):
            yield Peer(None, literal, port), False
            return
        name = host.lower().removesuffix(".")
        found = False
        try:
            # IPv6 is looked up only if IPv4 leads nowhere.
            for version in (4, 6):
                addresses = await self.resolver.addresses(self.shared.upstream, name, version)
                for place, address in enumerate(addresses, 1):
                    found = True
                    yield Peer(name, address, port), place < len(addresses)
        except RefusedError:
            if not self.proxy_resolves(name, port, route):
                raise
        if not found:
            yield Peer(name, None, port), False

    async def _connect(self, peer: Peer, route: Route) -> socket.socket:
        proxy = self.shared.proxy
        # To a proxy, loopback would mean its own machine.
        local = peer.address is not None and peer.address.is_loopback
        if not proxy or local or covers(self.shared.no_proxy, *peer):
            assert peer.address
            return await self._open(peer.address, peer.port)
        # Given a name, the proxy would resolve it again, and might get another answer.
        if peer.name and self.proxy_resolves(peer.name, peer.port, route):
            host = peer.name
        else:
            host = f"[{peer.address}]" if ":" in str(peer.address) else str(peer.address)
        tunnel = await self._reach(proxy)
        try:
            await _open_tunnel(tunnel, proxy, f"{host}:{peer.port}")
        except BaseException:
            tunnel.close()
            raise
        return tunnel

    async def _open(self, address: Address, port: int) -> socket.socket:
        await self.limiter.await_port((str(address), port))
        return await sockets.connect(address, port)

    async def _reach(self, proxy: Proxy) -> socket.socket:
        """Connect to the upstream proxy. The operator chose it, so the guard does not apply."""
        if literal := patterns.as_address(proxy.host):
            addresses = [literal]
        else:
            try:
                addresses = await self.addresses(proxy.host)
            except RefusedError:
                addresses = []
        cause = "its name has no address"
        for address in addresses:
            try:
                return await self._open(address, proxy.port)
            except OSError as error:
                cause = _cause(error)
        raise OSError(f"the upstream proxy is out of reach ({cause})")

    async def addresses(self, name: str) -> list[Address]:
        lookup, upstream = self.resolver.addresses, self.shared.upstream
        return await lookup(upstream, name, 4) or await lookup(upstream, name, 6)


async def dial_for_server(shared: Shared, host: str, port: int) -> socket.socket | str:
    """Open a connection for the server's own use, or return why that failed."""
    dialer = Dialer(shared)
    try:
        return (await dialer.dial(host, port, Route(host, "the server")))[0]
    except OSError as refusal:
        return str(refusal)
    finally:
        dialer.budget.close()


async def _open_tunnel(tunnel: socket.socket, proxy: Proxy, authority: str) -> None:
    request = f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n"
    if proxy.credentials:
        token = base64.b64encode(proxy.credentials.encode()).decode()
        request += f"Proxy-Authorization: Basic {token}\r\n"
    await sockets.send_all(tunnel, f"{request}\r\n".encode())
    # The reply is peeked at, because a server that speaks first may be right behind it.
    seen = b""
    while (end := seen.find(b"\r\n\r\n")) < 0:
        more = await sockets.peek_beyond(tunnel, len(seen), _LONGEST_PROXY_REPLY)
        if len(more) <= len(seen):
            raise OSError("the upstream proxy did not answer CONNECT")
        seen = more
    status = tunnel.recv(end + 4)[9:12]
    if not (status.isdigit() and status.startswith(b"2")):
        raise OSError(f"the upstream proxy answered {int(status) if status.isdigit() else 'badly'}")


def _failure(host: str, port: int, error: OSError, address: Address | None) -> RefusedError:
    reason = f"{host}:{port} cannot be reached: {_cause(error)}."
    return RefusedError("failed", "", reason, str(address) if address else None)


def _cause(error: OSError) -> str:
    return os.strerror(error.errno).lower() if error.errno else str(error) or "timed out"
