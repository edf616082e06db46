"""This module serves one client connection, from its TLS handshake to its end."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.access_tokens import AccessTokens
from pinfold.host.network.broker.exchange import Exchanges, RulesFor
from pinfold.host.network.broker.http1 import Http1Server
from pinfold.host.network.broker.http2 import Http2Server
from pinfold.host.network.broker.keys import Authority, Signer
from pinfold.host.network.broker.messages import Origin
from pinfold.host.network.broker.upstream import Dial
from pinfold.host.network.broker.wire import Meter, Wire
from pinfold.host.network.buffers import ConnectionAccount
from pinfold.host.network.settings import SessionNetwork
from pinfold.model.egress.policy import Rule

_GRACE_AFTER_LOSS = 1.0
"""How long to keep forwarding a client's data after it disconnects, in seconds."""


class Broker:
    """Serves the HTTP connections of one session. Keys are parsed when first needed."""

    def __init__(
        self, settings: SessionNetwork, extra_ca_pem: str, tokens: AccessTokens | None = None
    ) -> None:
        self._tokens = tokens or AccessTokens()
        self._authority = Authority(settings.ca_cert_pem or "", settings.ca_key_pem or "")
        self._signer = Signer(settings.identity, settings.signing_key_pem)
        self._ticket_key = settings.ca_key_pem or ""
        self._extra_ca_pem = extra_ca_pem
        self._tls_slots = asyncio.Semaphore(limits.TLS_CONNECTIONS)

    async def serve(
        self,
        account: ConnectionAccount,
        *,
        host: str,
        port: int,
        tls: bool,
        rules: Sequence[Rule],
        rules_for: RulesFor,
        dial: Dial,
        meter: Meter,
    ) -> None:
        """Answer requests for `host` until the client is done. The caller then closes `account`.

        Nothing may have been read from the client, and the rules must have passed `check_rule`.
        A peer's failure is noted on the meter, not raised. Cancelling cuts every connection.
        """
        origin = Origin(host.lower().removesuffix("."), port, tls)
        async with self._tls_slots if tls else nullcontext():
            context = self._authority.context(origin.host) if tls else None
            try:
                wire = await Wire.accept(account.client, context, meter)
            except OSError as error:
                cause = getattr(error, "reason", None) or type(error).__name__
                meter.note(f"TLS with the client failed ({cause}); does it trust the sandbox's CA?")
                return
            exchanges = Exchanges(
                origin,
                rules,
                rules_for,
                dial,
                account,
                meter,
                self._signer,
                self._ticket_key,
                self._extra_ca_pem,
                self._tokens,
            )
            try:
                with suppress(OSError):
                    async with _while_alive(wire, meter):
                        server = Http2Server if wire.speaks_http2 else Http1Server
                        await server(wire, exchanges.handle, meter).run()
                        exchanges.abort()
                        await wire.close()
            finally:
                wire.abort()
                exchanges.abort()


@asynccontextmanager
async def _while_alive(wire: Wire, meter: Meter) -> AsyncIterator[None]:
    """End the block with TimeoutError once the client has gone, or has been idle too long."""
    loop = asyncio.get_running_loop()

    async def expire_once_lost() -> None:
        await wire.lost.wait()
        deadline.reschedule(loop.time() + _GRACE_AFTER_LOSS)

    async with asyncio.timeout(None) as deadline:
        watchers = [*map(loop.create_task, (_abort_when_idle(wire, meter), expire_once_lost()))]
        try:
            yield
        finally:
            for each in watchers:
                each.cancel()


async def _abort_when_idle(wire: Wire, meter: Meter) -> None:
    left = limits.IDLE_TIME
    while left > 0:
        await asyncio.sleep(left)
        left = wire.last_active + limits.IDLE_TIME - time.monotonic()
    meter.note(f"closed after {limits.IDLE_TIME:g} idle seconds")
    wire.abort()
