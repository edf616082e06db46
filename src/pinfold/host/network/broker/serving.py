"""The life of one client connection."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.admission import Origin
from pinfold.host.network.broker.authority import Authority
from pinfold.host.network.broker.exchange import Exchanges
from pinfold.host.network.broker.forwarding import Signer
from pinfold.host.network.broker.http1 import Http1Front
from pinfold.host.network.broker.http2 import Http2Front
from pinfold.host.network.broker.upstream import Dial
from pinfold.host.network.broker.wire import Meter, Wire
from pinfold.host.network.buffers import Account
from pinfold.model.network import Rule

_LAST_WORDS = 1.0
"""Seconds in which what a departed client sent can still be passed on."""


class Broker:
    """Serves the HTTP connections of one session. Keys are parsed when first needed."""

    def __init__(
        self,
        *,
        ca_cert_pem: str,
        ca_key_pem: str,
        identity: Mapping[str, str],
        signing_key_pem: str | None,
        extra_ca_pem: str,
    ) -> None:
        self._authority = Authority(ca_cert_pem, ca_key_pem)
        self._signer = Signer(identity, signing_key_pem)
        self._extra_ca_pem = extra_ca_pem
        self._tls_slots = asyncio.Semaphore(limits.TLS_CONNECTIONS)

    async def serve(
        self,
        account: Account,
        *,
        host: str,
        port: int,
        tls: bool,
        rules: Sequence[Rule],
        dial: Dial,
        meter: Meter,
    ) -> None:
        """Answers requests for `host` until the client is done. The caller then closes `account`.

        Nothing may have been read from the client, and the rules must have passed `check_rule`.
        A peer's failure is noted on the meter, not raised. Cancelling cuts every connection.
        """
        origin = Origin(host.lower().removesuffix("."), port, tls)
        async with AsyncExitStack() as stack:
            context = None
            if tls:
                await stack.enter_async_context(self._tls_slots)
                context = self._authority.context(origin.host)
            await self._converse(account, context, origin, rules, dial, meter)

    async def _converse(
        self,
        account: Account,
        context: ssl.SSLContext | None,
        origin: Origin,
        rules: Sequence[Rule],
        dial: Dial,
        meter: Meter,
    ) -> None:
        try:
            wire = await Wire.accept(account.client, context, meter)
        except OSError as error:
            cause = getattr(error, "reason", None) or type(error).__name__
            meter.note(f"TLS with the client failed ({cause}); does it trust the sandbox's CA?")
            return
        exchanges = Exchanges(
            origin,
            rules,
            dial=dial,
            account=account,
            meter=meter,
            signer=self._signer,
            extra_ca_pem=self._extra_ca_pem,
        )
        try:
            with suppress(OSError):
                async with _while_alive(wire, meter):
                    front = Http2Front if wire.speaks_http2 else Http1Front
                    await front(wire, exchanges.handle, meter).run()
                    exchanges.abort()
                    await wire.close()
        finally:
            wire.abort()
            exchanges.abort()


@asynccontextmanager
async def _while_alive(wire: Wire, meter: Meter) -> AsyncIterator[None]:
    """Ends the block with TimeoutError once the client has gone, or has been idle too long."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(None) as deadline:
        idling = loop.create_task(_abort_when_idle(wire, meter))
        wire.on_lost = lambda: deadline.reschedule(loop.time() + _LAST_WORDS)
        try:
            yield
        finally:
            wire.on_lost = None
            idling.cancel()


async def _abort_when_idle(wire: Wire, meter: Meter) -> None:
    left = limits.IDLE_TIME
    while left > 0:
        await asyncio.sleep(left)
        left = wire.last_active + limits.IDLE_TIME - time.monotonic()
    meter.note(f"closed after {limits.IDLE_TIME:g} idle seconds")
    wire.abort()
