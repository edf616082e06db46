"""A flow is one TCP connection from a sandbox, which is read, judged, dialled and carried."""

import asyncio
import contextlib
import socket
from dataclasses import dataclass

from pinfold.host.network.broker.serving import Broker
from pinfold.host.network.buffers import ConnectionAccount, SocketBuffer
from pinfold.host.network.gateway import sockets
from pinfold.host.network.gateway.dialer import Dialer, Peer
from pinfold.host.network.gateway.greeting import (
    POSTGRES_TLS_REQUEST,
    SILENT,
    Greeting,
    GreetingKind,
    read_greeting,
    refusal_message,
)
from pinfold.host.network.gateway.policy import Destination, Route
from pinfold.host.network.gateway.sockets import relay
from pinfold.host.network.gateway.verdicts import ConnectionLog, ProtocolName, RefusedError
from pinfold.host.network.settings import DENY_ALL
from pinfold.model.egress.policy import Rule

_CLIENT_FIRST_S = 0.05
"""How long to wait for a client's first bytes before dialling, in case the server speaks first."""
_REFUSAL_WAIT_S = 1
"""How long to wait for a greeting before refusing, since it may show a name or a protocol."""
_UNSURE_WAIT_S = 0.2
_MOST_LATE_READS = 256
_MOST_DISCARDED_READS = 16
_UNREADABLE = Greeting("bad-tls")
_PLAIN_BROKER = Broker(DENY_ALL, extra_ca_pem="")
"""The broker for plain HTTP without rules. All sessions share it: it holds nothing of theirs."""
_PROTOCOLS: dict[GreetingKind, ProtocolName] = {
    "tls": "tls",
    "bad-tls": "tls",
    "postgres-tls": "tls",
    "http": "http",
}


@dataclass(eq=False)
class Flow:
    """Handles one connection. Closing its account resets the client, except after a clean end."""

    _account: ConnectionAccount
    _destination: Destination
    _dialer: Dialer
    _log: ConnectionLog

    def __post_init__(self) -> None:
        self._client = self._account.client.socket
        self._limits = self._dialer.shared.limits
        self._greeting = SILENT
        self._route: Route | None = None
        self._server: SocketBuffer | None = None
        self._peers: set[Peer] = set()
        self._broker: Broker | None = None
        self._other_hosts: dict[str, tuple[Rule, ...]] = {}
        """The rules of each other host to which the broker has passed a request."""
        self._late: list[bytes] = []

    async def run(self) -> None:
        destination = self._destination
        self._attempt = attempt = self._log.begin(
            "tcp", destination.name, destination.address, destination.port
        )
        try:
            route = await self._open()
            await (self._hand_to_broker(route) if route.via_broker else self._relay())
        except RefusedError as refusal:
            self._attempt.refuse(refusal)
            self._close_server()
            await self._send_refusal(refusal)
        except OSError as error:
            attempt.note(error.strerror or str(error))
        finally:
            self._close_server()
            self._log.end(attempt)

    def reconsider(self) -> bool:
        """Judge the connection again after a change of policy, and say whether to cut it."""
        if not (old := self._route):
            return False
        policy = self._dialer.policy
        try:
            new = policy.judge(self._destination, self._greeting)
            for peer in self._peers:
                self._dialer.check(peer, new)
            others = {host: policy.judge_name(host).rules for host in self._other_hosts}
        except OSError as error:
            self._attempt.note(f"Cut by a change of policy. {error}")
        else:
            watched_enough = old.via_broker or not new.via_broker
            if (
                new.rules == old.rules
                and others == self._other_hosts
                and (not new.rules or self._broker in (None, self._dialer.broker))
                and (self._is_open() or (new.host == old.host and watched_enough))
            ):
                self._route = new if new.host == old.host else old
                return False
            self._attempt.note("Cut by a change of policy, which handles it differently.")
        with contextlib.suppress(OSError):
            sockets.reset_on_close(self._client, True)
        return True

    def uses_subscription(self, key: str) -> bool:
        return bool(self._route and any(rule.subscription == key for rule in self._route.rules))

    def _is_open(self) -> bool:
        return self._dialer.policy.is_open(self._destination)

    async def _open(self) -> Route:
        await self._await_greeting(_CLIENT_FIRST_S)
        if self._greeting is SILENT:
            await self._await_either_side()
        if self._greeting.kind == "postgres-gss" and not self._is_open():
            # GSSAPI is declined, or a request for TLS could follow it unseen.
            self._client.recv(len(POSTGRES_TLS_REQUEST))
            await sockets.send_all(self._client, b"N")
            await self._await_greeting(self._limits.opening_s)
            if self._greeting.kind == "postgres-gss":
                raise RefusedError("blocked", "unreadable", "GSSAPI was asked for twice.")
        if self._greeting.kind == "postgres":
            await self._open_postgres()
        return await self._judge_and_connect()

    async def _await_greeting(self, patience: float) -> None:
        """Peek at the client's bytes until the greeting is whole, stops growing or times out."""
        loop = asyncio.get_running_loop()
        started, seen, rounds = loop.time(), 0, 0
        greeting = SILENT
        with contextlib.suppress(TimeoutError):
            while not greeting.whole:
                async with asyncio.timeout_at(started + patience):
                    # Each wait is longer, so that a trickle of bytes cannot cause much parsing.
                    if rounds > 2:
                        await asyncio.sleep(rounds / 1000)
                    data = await sockets.peek_beyond(self._client, seen, self._limits.opening_bytes)
                if len(data) <= seen:
                    break
                greeting, seen, rounds = read_greeting(data), len(data), rounds + 1
                patience = _UNSURE_WAIT_S if greeting.kind == "unsure" else self._limits.opening_s
        self._note_greeting(greeting)

    def _note_greeting(self, greeting: Greeting) -> None:
        self._greeting = greeting
        self._attempt.protocol = _PROTOCOLS.get(greeting.kind, "tcp")
        self._attempt.host = greeting.name or self._destination.name

    async def _await_either_side(self) -> None:
        try:
            await self._judge_and_connect()
        except RefusedError:
            allowed, self._route = self._route, None
            # A rule can answer for a host that is out of reach, and a JVM is slow to greet.
            has_rules = allowed and self._dialer.policy.has_rules(allowed.host)
            await self._await_greeting(self._limits.opening_s if has_rules else _REFUSAL_WAIT_S)
            if self._greeting is SILENT:
                raise
            return
        assert self._server
        try:
            async with asyncio.timeout(self._limits.idle_s):
                first = await sockets.readable(self._client, self._server.socket)
        except TimeoutError:
            raise TimeoutError(f"Closed after {self._limits.idle_s:g} s without traffic.") from None
        if first is self._client:
            await self._await_greeting(self._limits.opening_s)

    async def _open_postgres(self) -> None:
        """Open a PostgreSQL connection, whose ClientHello waits for the server to agree to TLS."""
        request = self._client.recv(len(POSTGRES_TLS_REQUEST))
        try:
            await self._judge_and_connect()
        except RefusedError as refusal:
            if self._destination.name or refusal.verdict != "denied":
                raise
            # A bare address: the gateway must agree to TLS to learn the name.
            self._route, answer = None, b"S"
        else:
            answer = await self._ask_postgres(request)
        await sockets.send_all(self._client, answer)
        if answer != b"S":
            return
        asked = self._server
        await self._await_greeting(self._limits.opening_s)
        heard = self._greeting
        self._note_greeting(
            heard._replace(kind="postgres-tls") if heard.kind == "tls" else _UNREADABLE
        )
        route = await self._judge_and_connect()
        if self._server is not asked and await self._ask_postgres(request) != b"S":
            raise RefusedError("failed", "", f"{route.host} does not offer TLS.")

    async def _ask_postgres(self, request: bytes) -> bytes:
        assert self._server
        async with asyncio.timeout(self._limits.connect_s):
            await sockets.send_all(self._server.socket, request)
            return await sockets.receive(self._server.socket, 1)

    async def _judge_and_connect(self) -> Route:
        """Judge the greeting so far, and dial its host unless connected or left to the broker."""
        former, self._route = self._route, None
        route = self._route = self._dialer.policy.judge(self._destination, self._greeting)
        self._attempt.rule = route.rule
        if route.rules and route.via_broker:
            # The broker dials when a request needs it to, and a rule may answer in its place.
            self._close_server()
        elif not (self._server and former and former.host == route.host):
            self._close_server()
            server = await self._dial(route.host, self._destination.port)
            self._server = SocketBuffer(self._account, server)
            self._server.start()
            sockets.reset_on_close(server, True)
        self._attempt.verdict = "allowed"
        return route

    async def _dial(self, host: str, port: int) -> socket.socket:
        assert self._route
        server, peer = await self._dialer.dial(host, port, self._route)
        try:
            self._add_peer(peer, self._route)
        except OSError:
            server.close()
            raise
        return server

    def _add_peer(self, peer: Peer, route: Route) -> None:
        """Record a peer, checking it again since `reconsider` could not see it during the dial."""
        self._dialer.check(peer, route)
        self._peers.add(peer)
        self._attempt.address = str(peer.address) if peer.address else None

    async def _relay(self) -> None:
        assert self._server
        self._account.client.start()
        clean = await relay(
            self._account.client,
            self._server,
            pipe=self._dialer.shared.pipe,
            meter=self._attempt,
            idle_s=self._limits.idle_s,
            inspect=self._inspect if self._greeting.kind in ("silent", "unsure") else None,
        )
        for each in (self._client, self._server.socket):
            sockets.reset_on_close(each, not clean)

    def _inspect(self, data: bytes) -> bool:
        """Judge a greeting that comes late or slowly, before its last bytes pass."""
        self._late.append(data)
        heard = b"".join(self._late)
        greeting = read_greeting(heard)
        if not greeting.whole and greeting.kind != "http":
            if len(heard) < self._limits.opening_bytes and len(self._late) < _MOST_LATE_READS:
                return False
            greeting = _UNREADABLE
        self._late.clear()
        if greeting.kind in ("postgres", "postgres-gss"):
            greeting = _UNREADABLE
        self._note_greeting(greeting)
        assert self._route
        route = self._dialer.policy.judge(self._destination, greeting)
        if route.via_broker or not (self._is_open() or route.host == self._route.host):
            reason = "The request began too slowly, or too late, to be routed. Connect again."
            raise RefusedError("blocked", "unreadable", reason)
        return True

    async def _hand_to_broker(self, route: Route) -> None:
        async def dial(host: str, port: int) -> socket.socket:
            if ready := self._server:
                sockets.reset_on_close(ready.socket, False)
                server, self._server = ready.socket.dup(), None
                ready.release()
                return server
            try:
                return await self._dialer.limiter.dial_for_broker(lambda: self._dial(host, port))
            except RefusedError as refusal:
                self._attempt.refuse(refusal)
                raise

        self._dialer.limiter.check_descriptor()
        self._attempt.brokered = bool(route.rules)
        self._broker = self._dialer.broker if route.rules else _PLAIN_BROKER
        assert self._broker
        sockets.reset_on_close(self._client, False)
        await self._broker.serve(
            self._account,
            host=route.host,
            port=self._destination.port,
            tls=self._greeting.kind == "tls",
            rules=route.rules,
            rules_for=self._rules_for,
            dial=dial,
            meter=self._attempt,
        )

    def _rules_for(self, host: str) -> tuple[Rule, ...]:
        """Judge another host to which the broker is to pass a request, and log a refusal."""
        try:
            rules = self._other_hosts[host] = self._dialer.policy.judge_name(host).rules
        except RefusedError as refusal:
            attempt = self._log.begin("tls", host, None, self._destination.port)
            attempt.refuse(refusal)
            self._log.end(attempt)
            raise
        return rules

    async def _send_refusal(self, refusal: RefusedError) -> None:
        self._route = None
        if not (words := refusal_message(self._greeting.kind, refusal)):
            return
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_REFUSAL_WAIT_S):
                await sockets.send_all(self._client, words)
                self._client.shutdown(socket.SHUT_WR)
                sockets.reset_on_close(self._client, False)
                # Closing with bytes unread would reset the connection, and lose the refusal.
                for _ in range(_MOST_DISCARDED_READS):
                    if not await sockets.receive(self._client, 1 << 16):
                        break

    def _close_server(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
        self._peers.clear()
