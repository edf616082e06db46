"""A gateway session holds one session's sockets, policy and open connections."""

import asyncio
import dataclasses
import ipaddress
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Collection
from typing import Literal

from pinfold.host.network.broker.serving import Broker
from pinfold.host.network.buffers import ConnectionAccount
from pinfold.host.network.gateway.dialer import Dialer, Shared
from pinfold.host.network.gateway.flow import Flow
from pinfold.host.network.gateway.nameserver import Nameserver
from pinfold.host.network.gateway.policy import CompiledPolicy, Destination
from pinfold.host.network.gateway.synthetic import SyntheticAddresses
from pinfold.host.network.gateway.throttling import PacedReader, Rate
from pinfold.host.network.gateway.verdicts import ConnectionLog
from pinfold.host.network.settings import DENY_ALL, SessionNetwork, Summary
from pinfold.host.network.wiring import DNS_PORT, Sockets

log = logging.getLogger(__name__)

_UDP_NOTES_PER_SECOND = 50


class GatewaySession:
    """Accepts one session's connections and DNS queries. It owns the descriptors it is given."""

    def __init__(
        self,
        shared: Shared,
        sockets: Sockets,
        *,
        names: int,
        pidfd: int,
        on_stop: Callable[[], None],
    ) -> None:
        self._shared = shared
        self._sockets = sockets
        self._pidfd = pidfd
        self._on_stop = on_stop
        self._stopped = False
        self._settings = DENY_ALL
        self._broker_inputs: object = None
        self._tasks: dict[asyncio.Task[None], Flow | None] = {}
        self._log = ConnectionLog()
        self._names = SyntheticAddresses(names)
        self._dialer = Dialer(shared)
        questions = Rate(lambda: shared.limits.questions_per_second)
        connections = Rate(lambda: shared.limits.connections_per_second)
        self._nameserver = Nameserver(self._dialer, self._names, self._log, questions)
        self._readers = [
            PacedReader(sockets.streams, connections, self._accept),
            PacedReader(sockets.questions, questions, self._nameserver.receive),
            PacedReader(sockets.refused, Rate(lambda: _UDP_NOTES_PER_SECOND), self._note_udp),
        ]
        asyncio.get_running_loop().add_reader(pidfd, self.stop)
        shared.live_sessions += 1

    @property
    def held(self) -> int:
        return 0 if self._stopped else self._dialer.budget.held

    def configure(self, settings: SessionNetwork) -> Awaitable[None]:
        """Apply a policy at once. Await the result to know that forbidden connections are cut."""
        try:
            self._dialer.policy = CompiledPolicy(settings.policy, self._shared.guard.trusts)
            self._settings = settings
            self._dialer.budget.asked = settings.buffer_bytes
            self._renew_broker()
        except Exception:
            # Deny all, rather than keep the old policy, which may be looser, or half the new one.
            self._dialer.policy, self._settings = CompiledPolicy(DENY_ALL.policy), DENY_ALL
            self._cut_forbidden()
            raise
        return _ended(self._cut_forbidden())

    def follow_options(self) -> None:
        self._dialer.resolver.forget()
        self._renew_broker()
        self._cut_forbidden()

    def cut_subscription(self, key: str) -> None:
        for task, flow in self._tasks.items():
            if flow and flow.uses_subscription(key):
                task.cancel()

    def summary(self) -> Summary:
        return self._log.summary()

    def carried_bytes(self) -> int:
        return sum(self._log.totals())

    def finish(self) -> Awaitable[Summary]:
        self.stop()

        async def summary() -> Summary:
            await _ended(list(self._tasks))
            return self.summary()

        return summary()

    def stop(self) -> None:
        """Close the session's sockets and connections, but keep its log."""
        if self._stopped:
            return
        self._stopped = True
        asyncio.get_running_loop().remove_reader(self._pidfd)
        os.close(self._pidfd)
        for reader in self._readers:
            reader.close()
        for task in self._tasks:
            task.cancel()
        self._dialer.budget.close()
        self._nameserver.close()
        self._names.close()
        self._shared.live_sessions -= 1
        self._on_stop()

    def _renew_broker(self) -> None:
        settings, extra_ca_pem = self._settings, self._shared.options.extra_ca_pem
        if not any(domain.rules for domain in settings.policy.domains):
            return
        keys = dataclasses.replace(settings, policy=DENY_ALL.policy, buffer_bytes=0)
        if (keys, extra_ca_pem) != self._broker_inputs:
            assert settings.ca_cert_pem
            assert settings.ca_key_pem
            self._dialer.broker = Broker(settings, extra_ca_pem, self._shared.tokens)
            self._broker_inputs = keys, extra_ca_pem

    def _cut_forbidden(self) -> list[asyncio.Task[None]]:
        forbidden = [task for task, flow in self._tasks.items() if flow and flow.reconsider()]
        for task in forbidden:
            task.cancel()
        return forbidden

    def _accept(self, listener: socket.socket) -> None:
        client, _ = listener.accept()
        address, port = client.getsockname()
        try:
            self._dialer.limiter.check_connection()
        except OSError as refusal:
            client.close()
            self._note_blocked("tcp", address, port, "connection limit", str(refusal))
            return
        client.setblocking(False)

        def cut(reason: str) -> None:
            self._note_blocked("tcp", address, port, "buffer limit", reason)
            task.cancel()

        account = ConnectionAccount(self._dialer.budget, client, on_cut=cut)
        target = self._destination(address, port)
        if port == DNS_PORT:
            flow, work = None, self._nameserver.converse(client)
        else:
            flow = Flow(account, target, self._dialer, self._log)
            work = flow.run()
        task = asyncio.create_task(work)
        self._tasks[task] = flow
        self._dialer.limiter.connections += 1
        task.add_done_callback(lambda _: self._release(task, account))

    def _destination(self, address: str, port: int) -> Destination:
        parsed = ipaddress.IPv4Address(address)
        if self._dialer.policy.is_synthetic(parsed):
            return Destination(self._names.name_at(parsed), None, port)
        return Destination(None, address, port)

    def _release(self, task: asyncio.Task[None], account: ConnectionAccount) -> None:
        # This is not done in the task, which never runs if it is cancelled early enough.
        account.close()
        del self._tasks[task]
        self._dialer.limiter.connections -= 1
        if not task.cancelled() and (error := task.exception()):
            log.error("a connection failed", exc_info=error)

    def _note_udp(self, refused: socket.socket) -> None:
        packet = refused.recv(128)
        udp = 4 * (packet[0] & 0x0F)
        address, port = socket.inet_ntoa(packet[16:20]), int.from_bytes(packet[udp + 2 : udp + 4])
        self._note_blocked("udp", address, port, "udp", "Only TCP and DNS leave a sandbox.")

    def _note_blocked(
        self, protocol: Literal["tcp", "udp"], address: str, port: int, rule: str, detail: str
    ) -> None:
        target = self._destination(address, port)
        attempt = self._log.begin(protocol, target.name, target.address, port)
        attempt.verdict, attempt.rule, attempt.detail = "blocked", rule, detail
        self._log.end(attempt)


async def _ended(tasks: Collection[asyncio.Task[None]]) -> None:
    if tasks:
        await asyncio.wait(tasks)
