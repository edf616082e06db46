"""This module connects the broker to real servers. Sandboxes share no connection."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from pinfold.host.network.broker.http1 import Http1Client
from pinfold.host.network.broker.http2 import Http2Client
from pinfold.host.network.broker.keys import verifying_context
from pinfold.host.network.broker.messages import (
    BrokerError,
    Origin,
    Request,
    Response,
    UnansweredError,
)
from pinfold.host.network.broker.wire import Wire
from pinfold.host.network.buffers import ConnectionAccount, SocketBuffer

Dial = Callable[[str, int], Awaitable[socket.socket]]


class Upstream:
    """Pools the connections that one client connection has to one server."""

    def __init__(
        self, origin: Origin, dial: Dial, account: ConnectionAccount, extra_ca_pem: str
    ) -> None:
        self._origin = origin
        self._dial = dial
        self._account = account
        self._extra_ca_pem = extra_ca_pem
        self._idle: list[Http1Client] = []
        self._shared: list[Http2Client] = []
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
            if isinstance(connection, Http1Client):
                self._release(connection)

    async def _connection(self, request: Request) -> Http1Client | Http2Client:
        if self._http1_only or request.websocket:
            return self._take_idle() or Http1Client(await self._connect(http2=False))
        # Dial one at a time, or a burst of streams would open a connection each.
        async with self._dialling:
            if not self._http1_only:
                return self._find_shared() or await self._negotiate()
        return await self._connection(request)

    async def _negotiate(self) -> Http1Client | Http2Client:
        wire = await self._connect(http2=True)
        if not wire.speaks_http2:
            self._http1_only = True
            return Http1Client(wire)
        connection = Http2Client(wire)
        self._shared.append(connection)
        await connection.greeted()
        return connection

    def _find_shared(self) -> Http2Client | None:
        for connection in [connection for connection in self._shared if connection.spent]:
            self._shared.remove(connection)
            connection.wire.abort()
        return next((connection for connection in self._shared if connection.usable), None)

    def _take_idle(self) -> Http1Client | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.usable:
                return connection
            connection.wire.abort()
        return None

    def _release(self, connection: Http1Client) -> None:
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
            return await Wire.connect(SocketBuffer(self._account, sock), tls, origin.host)
        except ssl.SSLCertVerificationError as error:
            problem = f"the certificate of {origin} did not verify: {error.verify_message}"
            raise BrokerError(502, problem) from None
        except OSError as error:
            raise BrokerError(502, f"TLS with {origin} failed: {_cause(error)}") from None


def _cause(error: OSError) -> str:
    return str(error) or ("timed out" if isinstance(error, TimeoutError) else "connection closed")
