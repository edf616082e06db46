"""Connects a local socket to a sandbox's OpenSSH server, over a WebSocket.

The relay has its own thread and event loop, for the same reasons as a forwarder.
"""

import asyncio
import socket
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlencode

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import WebSocketException

from pinfold.model.units import KIB
from pinfold.sdk.network.tunnel import open_tunnel
from pinfold.sdk.session import SESSION_EXTRAS, SandboxLink
from pinfold.sdk.transport.api import ANSWER_TIMEOUT_SECONDS, Call
from pinfold.sdk.transport.client import Client

_READ_BYTES = 512 * KIB
_CLOSING_SECONDS = 5


@asynccontextmanager
async def ssh_socket(link: SandboxLink) -> AsyncIterator[socket.socket]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for each in (ours, theirs):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _READ_BYTES)
        relay = _Relay(link.api.client, ours)

        async def connect(call: Call) -> None:
            query = f"?{urlencode({'user': link.user})}" if link.user else ""
            await link.api.backend.offload(relay.start(call.path + query).result)

        try:
            await link.resuming(connect, Call("GET", f"{SESSION_EXTRAS}/ssh"))
            yield theirs
        finally:
            theirs.close()
            with link.api.backend.shielded():
                await link.api.backend.offload(relay.finish)


class _Relay:
    """Copies bytes between a socket and a WebSocket, until either ends."""

    def __init__(self, client: Client, peer: socket.socket) -> None:
        self._client = client
        self._peer = peer
        self._thread: threading.Thread | None = None
        peer.setblocking(False)

    def start(self, target: str) -> "Future[None]":
        """Start a thread, and return a future for its connection. After a failure, try again."""
        connected = Future[None]()
        work = self._run(target, connected)
        self._thread = threading.Thread(None, asyncio.run, "pinfold-ssh", [work], daemon=True)
        self._thread.start()
        return connected

    def finish(self) -> None:
        """Give the last bytes a moment to leave, and then end the connection."""
        if self._thread:
            self._thread.join(_CLOSING_SECONDS)

    async def _run(self, target: str, connected: "Future[None]") -> None:
        try:
            # The server may have to fetch OpenSSH first.
            tunnel = await open_tunnel(self._client, target, timeout=ANSWER_TIMEOUT_SECONDS)
        except Exception as error:
            connected.set_exception(error)
            return
        connected.set_result(None)
        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(self._to_sandbox(tunnel))
                both.create_task(self._from_sandbox(tunnel))
        except* (WebSocketException, OSError):
            pass  # SSH itself tells a cut connection from one that ended.
        finally:
            tunnel.transport.abort()
            with suppress(OSError):
                self._peer.shutdown(socket.SHUT_RDWR)

    async def _to_sandbox(self, tunnel: ClientConnection) -> None:
        loop = asyncio.get_running_loop()
        # If the sandbox has hung up, its last words still have to be passed on.
        with suppress(WebSocketException):
            while data := await loop.sock_recv(self._peer, _READ_BYTES):
                await tunnel.send(data)
                await asyncio.sleep(0)  # Neither call yields while it has no need to wait.
            await tunnel.close()

    async def _from_sandbox(self, tunnel: ClientConnection) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await loop.sock_sendall(self._peer, await tunnel.recv(decode=False))
