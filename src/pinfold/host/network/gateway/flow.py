"""One TCP connection from a sandbox: hear how it opens, judge it, dial, and carry it."""

import asyncio
import contextlib
import socket

from pinfold.host.network.broker import Broker
from pinfold.host.network.buffers import Account, Buffer
from pinfold.host.network.gateway import streams
from pinfold.host.network.gateway.journal import Journal, Protocol
from pinfold.host.network.gateway.names import Destination
from pinfold.host.network.gateway.outlet import Outlet, Peer
from pinfold.host.network.gateway.refusal import RefusedError, farewell
from pinfold.host.network.gateway.relay import relay
from pinfold.host.network.gateway.rulebook import Route
from pinfold.host.network.gateway.sniff import (
    POSTGRES_TLS_REQUEST,
    SILENT,
    Greeting,
    Kind,
    read_greeting,
)

_FIRST_WORD_S = 0.05
"""How long a client has before the server is dialled in case it speaks first."""
_REFUSAL_WAIT_S = 1
"""How long a client that would be refused has to give a name, or a protocol to be refused in."""
_UNSURE_WAIT_S = 0.2
_MOST_LATE_READS = 256
_MOST_DISCARDED_READS = 16
_UNREADABLE = Greeting("bad-tls")
_PLAIN_BROKER = Broker(
    ca_cert_pem="", ca_key_pem="", identity={}, signing_key_pem=None, extra_ca_pem=""
)
"""Without TLS or rules it holds nothing of any session."""
_PROTOCOLS: dict[Kind, Protocol] = {
    "tls": "tls",
    "bad-tls": "tls",
    "postgres-tls": "tls",
    "http": "http",
}


class Flow:
    """The caller closes the account. That resets the client, unless the flow ended well."""

    def __init__(
        self, account: Account, destination: Destination, outlet: Outlet, journal: Journal
    ) -> None:
        self._account = account
        self._client = account.client.socket
        self._destination = destination
        self._outlet = outlet
        self._journal = journal
        self._limits = outlet.commons.limits
        self._greeting = SILENT
        self._route: Route | None = None
        self._server: Buffer | None = None
        self._peers: set[Peer] = set()
        self._broker: Broker | None = None
        self._late: list[bytes] = []

    async def run(self) -> None:
        destination = self._destination
        self._entry = entry = self._journal.begin(
            "tcp", destination.name, destination.address, destination.port
        )
        try:
            route = await self._open()
            await (self._supervise(route) if route.supervised else self._relay())
        except RefusedError as refusal:
            self._record(refusal)
            self._hang_up()
            await self._say(refusal)
        except OSError as error:
            entry.note(error.strerror or str(error))
        finally:
            self._hang_up()
            self._journal.end(entry)

    def reconsider(self) -> bool:
        """Whether it must be cut, now that the policy or the options have changed."""
        if not (old := self._route):
            return False
        rulebook = self._outlet.rulebook
        try:
            new = rulebook.judge(self._destination, self._greeting)
            for peer in self._peers:
                self._outlet.check(peer, new)
        except OSError as error:
            self._entry.note(f"Cut by a change of policy. {error}")
        else:
            watched_enough = old.supervised or not new.supervised
            if (
                new.rules == old.rules
                and (not new.rules or self._broker in (None, self._outlet.broker))
                and (self._is_open() or (new.host == old.host and watched_enough))
            ):
                self._route = new if new.host == old.host else old
                return False
            self._entry.note("Cut by a change of policy, which handles it differently.")
        with contextlib.suppress(OSError):
            streams.reset_on_close(self._client, True)
        return True

    def _is_open(self) -> bool:
        return self._outlet.rulebook.is_open(self._destination)

    async def _open(self) -> Route:
        await self._listen(_FIRST_WORD_S)
        if self._greeting is SILENT:
            await self._await_either_side()
        if self._greeting.kind == "postgres-gss" and not self._is_open():
            # Declined, or a request for TLS could follow it unseen.
            self._client.recv(len(POSTGRES_TLS_REQUEST))
            await streams.send_all(self._client, b"N")
            await self._listen(self._limits.opening_s)
            if self._greeting.kind == "postgres-gss":
                raise RefusedError("blocked", "unreadable", "GSSAPI was asked for twice.")
        if self._greeting.kind == "postgres":
            await self._open_postgres()
        return await self._settle()

    async def _listen(self, patience: float) -> None:
        """Peek until the greeting is whole, or no more is worth waiting for."""
        loop = asyncio.get_running_loop()
        started, seen, rounds = loop.time(), 0, 0
        greeting = SILENT
        with contextlib.suppress(TimeoutError):
            while not greeting.whole:
                async with asyncio.timeout_at(started + patience):
                    # Ever less eagerly, so that a trickle of bytes cannot buy much parsing.
                    if rounds > 2:
                        await asyncio.sleep(rounds / 1000)
                    data = await streams.peek_beyond(self._client, seen, self._limits.opening_bytes)
                if len(data) <= seen:
                    break
                greeting, seen, rounds = read_greeting(data), len(data), rounds + 1
                patience = _UNSURE_WAIT_S if greeting.kind == "unsure" else self._limits.opening_s
        self._hear(greeting)

    def _hear(self, greeting: Greeting) -> None:
        self._greeting = greeting
        self._entry.protocol = _PROTOCOLS.get(greeting.kind, "tcp")
        self._entry.host = greeting.name or self._destination.name

    async def _await_either_side(self) -> None:
        try:
            await self._settle()
        except RefusedError:
            self._route = None
            await self._listen(_REFUSAL_WAIT_S)
            if self._greeting is SILENT:
                raise
            return
        assert self._server
        try:
            async with asyncio.timeout(self._limits.idle_s):
                first = await streams.readable(self._client, self._server.socket)
        except TimeoutError:
            raise TimeoutError(f"Closed after {self._limits.idle_s:g} s without traffic.") from None
        if first is self._client:
            await self._listen(self._limits.opening_s)

    async def _open_postgres(self) -> None:
        """Its ClientHello comes only after the server has agreed to TLS."""
        request = self._client.recv(len(POSTGRES_TLS_REQUEST))
        try:
            await self._settle()
        except RefusedError as refusal:
            if self._destination.name or refusal.verdict != "denied":
                raise
            # A bare address: only by agreeing can the gateway learn the name.
            self._route, answer = None, b"S"
        else:
            answer = await self._ask_postgres(request)
        await streams.send_all(self._client, answer)
        if answer != b"S":
            return
        asked = self._server
        await self._listen(self._limits.opening_s)
        heard = self._greeting
        self._hear(heard._replace(kind="postgres-tls") if heard.kind == "tls" else _UNREADABLE)
        route = await self._settle()
        if self._server is not asked and await self._ask_postgres(request) != b"S":
            raise RefusedError("failed", "", f"{route.host} does not offer TLS.")

    async def _ask_postgres(self, request: bytes) -> bytes:
        assert self._server
        async with asyncio.timeout(self._limits.connect_s):
            await streams.send_all(self._server.socket, request)
            return await streams.receive(self._server.socket, 1)

    async def _settle(self) -> Route:
        """Judge what is known so far, and be connected to where it leads."""
        former, self._route = self._route, None
        route = self._route = self._outlet.rulebook.judge(self._destination, self._greeting)
        self._entry.rule = route.rule
        if route.rules and route.supervised:
            # The broker dials when a request needs it to, and a rule may answer in its place.
            self._hang_up()
        elif not (self._server and former and former.host == route.host):
            self._hang_up()
            server = await self._dial(route.host, self._destination.port)
            self._server = Buffer(self._account, server)
            self._server.start()
            streams.reset_on_close(server, True)
        self._entry.verdict = "allowed"
        return route

    async def _dial(self, host: str, port: int) -> socket.socket:
        assert self._route
        server, peer = await self._outlet.dial(host, port, self._route)
        try:
            # The policy may have changed during the wait, when there was no peer to reconsider.
            self._outlet.check(peer, self._route)
        except OSError:
            server.close()
            raise
        self._peers.add(peer)
        self._entry.address = str(peer.address) if peer.address else None
        return server

    async def _relay(self) -> None:
        assert self._server
        self._account.client.start()
        clean = await relay(
            self._account.client,
            self._server,
            pipe=self._outlet.commons.pipe,
            meter=self._entry,
            idle_s=self._limits.idle_s,
            inspect=self._inspect if self._greeting.kind in ("silent", "unsure") else None,
        )
        for each in (self._client, self._server.socket):
            streams.reset_on_close(each, not clean)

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
        self._hear(greeting)
        assert self._route
        route = self._outlet.rulebook.judge(self._destination, greeting)
        if route.supervised or not (self._is_open() or route.host == self._route.host):
            reason = "The request began too slowly, or too late, to be routed. Connect again."
            raise RefusedError("blocked", "unreadable", reason)
        return True

    async def _supervise(self, route: Route) -> None:
        async def dial(host: str, port: int) -> socket.socket:
            if ready := self._server:
                streams.reset_on_close(ready.socket, False)
                server, self._server = ready.socket.dup(), None
                ready.release()
                return server
            try:
                return await self._outlet.allowance.lend(lambda: self._dial(host, port))
            except RefusedError as refusal:
                self._record(refusal)
                raise

        self._outlet.allowance.check_descriptor()
        self._entry.brokered = bool(route.rules)
        self._broker = self._outlet.broker if route.rules else _PLAIN_BROKER
        assert self._broker
        streams.reset_on_close(self._client, False)
        await self._broker.serve(
            self._account,
            host=route.host,
            port=self._destination.port,
            tls=self._greeting.kind == "tls",
            rules=route.rules,
            dial=dial,
            meter=self._entry,
        )

    def _record(self, refusal: RefusedError) -> None:
        entry = self._entry
        entry.verdict, entry.rule = refusal.verdict, refusal.rule or entry.rule
        entry.address = refusal.address or entry.address
        entry.note(str(refusal))

    async def _say(self, refusal: RefusedError) -> None:
        self._route = None
        if not (words := farewell(self._greeting.kind, refusal)):
            return
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_REFUSAL_WAIT_S):
                await streams.send_all(self._client, words)
                self._client.shutdown(socket.SHUT_WR)
                streams.reset_on_close(self._client, False)
                # Closing with bytes unread would reset the connection, and lose the words.
                for _ in range(_MOST_DISCARDED_READS):
                    if not await streams.receive(self._client, 1 << 16):
                        break

    def _hang_up(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
        self._peers.clear()
