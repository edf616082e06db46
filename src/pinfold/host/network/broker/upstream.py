"""The connections that one client connection has to one server. Sandboxes share none."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from pinfold.host.network.broker.admission import Origin
from pinfold.host.network.broker.authority import verifying_context
from pinfold.host.network.broker.http1 import Http1Upstream
from pinfold.host.network.broker.http2 import Http2Upstream
from pinfold.host.network.broker.messages import BrokerError, Request, Response, UnansweredError
from pinfold.host.network.broker.wire import Wire
from pinfold.host.network.buffers import Account, Buffer

Dial = Callable[[str, int], Awaitable[socket.socket]]


class Upstream:
    def __init__(self, origin: Origin, dial: Dial, account: Account, extra_ca_pem: str) -> None:
        self._origin = origin
        self._dial = dial
        self._account = account
        self._extra_ca_pem = extra_ca_pem
        self._idle: list[Http1Upstream] = []
        self._shared: list[Http2Upstream] = []
        self._http1_only = not origin.tls
        self._dialling = asyncio.Lock()

    @asynccontextmanager
    async def exchange(self, request: Request) -> AsyncIterator[Response]:
        async with AsyncExitStack() as stack:
            try:
                response = await stack.enter_async_context(self._attempt(request))
            except UnansweredError:
                if request.body or request.method not in (b"GET", b"HEAD", b"OPTIONS"):
                    raise
                response = await stack.enter_async_context(self._attempt(request))
            yield response

    def abort(self) -> None:
        for wire in [idle.wire for idle in self._idle] + [shared.wire for shared in self._shared]:
            wire.abort()

    @asynccontextmanager
    async def _attempt(self, request: Request) -> AsyncIterator[Response]:
        connection = await self._connection(request)
        try:
            async with connection.exchange(request) as response:
                yield response
        finally:
            if isinstance(connection, Http1Upstream):
                self._release(connection)

    async def _connection(self, request: Request) -> Http1Upstream | Http2Upstream:
        if self._http1_only or request.websocket:
            return self._take_idle() or Http1Upstream(await self._connect(http2=False))
        # One dial at a time, or a burst of streams would open a connection each.
        async with self._dialling:
            if not self._http1_only:
                return self._find_shared() or await self._negotiate()
        return await self._connection(request)

    async def _negotiate(self) -> Http1Upstream | Http2Upstream:
        wire = await self._connect(http2=True)
        if not wire.speaks_http2:
            self._http1_only = True
            return Http1Upstream(wire)
        connection = Http2Upstream(wire)
        self._shared.append(connection)
        await connection.greeted()
        return connection

    def _find_shared(self) -> Http2Upstream | None:
        for connection in [connection for connection in self._shared if connection.spent]:
            self._shared.remove(connection)
            connection.wire.abort()
        return next((connection for connection in self._shared if connection.usable), None)

    def _take_idle(self) -> Http1Upstream | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.usable:
                return connection
            connection.wire.abort()
        return None

    def _release(self, connection: Http1Upstream) -> None:
        if connection.usable:
            self._idle.append(connection)
        else:
            connection.wire.abort()

    async def _connect(self, *, http2: bool) -> Wire:
        origin = self._origin
        tls = verifying_context(self._extra_ca_pem, http2=http2) if origin.tls else None
        try:
            sock = await self._dial(origin.host, origin.port)
        except OSError as error:
            raise BrokerError(502, f"cannot reach {origin}: {_cause(error)}") from None
        try:
            return await Wire.connect(Buffer(self._account, sock), tls, origin.host)
        except ssl.SSLCertVerificationError as error:
            problem = f"the certificate of {origin} did not verify: {error.verify_message}"
            raise BrokerError(502, problem) from None
        except OSError as error:
            raise BrokerError(502, f"TLS with {origin} failed: {_cause(error)}") from None


def _cause(error: OSError) -> str:
    return str(error) or ("timed out" if isinstance(error, TimeoutError) else "connection closed")
