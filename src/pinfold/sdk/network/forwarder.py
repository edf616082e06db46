"""Carries local TCP connections into a sandbox, each over a WebSocket of its own.

A forwarder has its own thread and event loop. So it serves the sync client, asyncio and Trio
alike, and keeps relaying while the caller blocks on a forwarded connection.
"""

import asyncio
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import WebSocketException

from pinfold.model.errors import PinfoldError, SandboxStoppedError, UnavailableError
from pinfold.model.units import KIB
from pinfold.sdk.network.tunnel import open_tunnel
from pinfold.sdk.session import SESSION_EXTRAS, SandboxLink
from pinfold.sdk.transport.api import CONNECTION_LOST, Api, Call
from pinfold.sdk.transport.backends.origin import SOCKET_OPTIONS

_READ_BYTES = 256 * KIB
_ACCEPT_PAUSE_SECONDS = 0.5
_RESET_ON_CLOSE = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)


class Forwarder:
    """Forwards each connection to `listener` to a port of the sandbox, until it is closed."""

    def __init__(
        self,
        link: SandboxLink,
        port: int,
        listener: socket.socket,
        on_error: Callable[[PinfoldError], object] | None,
    ) -> None:
        self._link = SandboxLink(Api.of(link.api.client), link.raw)
        self._port = port
        self._listener = listener
        self._on_error = on_error
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="pinfold-forward", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Reset the connections that are still open, and wait for the thread."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        accepting = asyncio.create_task(self._accept())
        await self._closing.wait()
        accepting.cancel()
        await asyncio.wait([accepting])

    async def _accept(self) -> None:
        self._listener.setblocking(False)
        async with asyncio.TaskGroup() as connections:
            while True:
                try:
                    peer, _ = await self._loop.sock_accept(self._listener)
                except OSError as error:  # Most likely a temporary lack of descriptors.
                    self._report(UnavailableError(f"Cannot accept a connection: {error.strerror}."))
                    await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)
                else:
                    connections.create_task(self._handle(peer))

    async def _handle(self, peer: socket.socket) -> None:
        finished = False
        try:
            finished = await self._relay(peer, await self._connect())
        except PinfoldError as error:
            self._report(error)
        finally:
            if not finished:  # Reset it: a plain close would make a cut stream look complete.
                with suppress(OSError):
                    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            peer.close()

    async def _connect(self) -> ClientConnection:
        # Retry in the latest session, but never resume the sandbox: nothing would be listening.
        with suppress(SandboxStoppedError):
            return await self._open()
        await self._link.refresh()
        return await self._open()

    async def _open(self) -> ClientConnection:
        path = self._link.in_session(Call("GET", f"{SESSION_EXTRAS}/ports/{self._port}")).path
        return await open_tunnel(self._link.api.client, path)

    async def _relay(self, peer: socket.socket, tunnel: ClientConnection) -> bool:
        """Copy bytes both ways, and return whether both directions reached their end."""
        finished = False
        try:
            for option in SOCKET_OPTIONS:
                peer.setsockopt(*option)
            async with asyncio.TaskGroup() as both:
                both.create_task(self._to_sandbox(peer, tunnel))
                both.create_task(self._from_sandbox(tunnel, peer))
            await tunnel.close()
            finished = True
        except* WebSocketException:
            message = f"A connection to port {self._port} was cut at the sandbox's end."
            self._report(UnavailableError(message, code=CONNECTION_LOST))
        except* OSError:
            pass  # The local program hung up, so there is nothing to report.
        finally:
            tunnel.transport.abort()
        return finished

    async def _to_sandbox(self, peer: socket.socket, tunnel: ClientConnection) -> None:
        while data := await self._loop.sock_recv(peer, _READ_BYTES):
            await tunnel.send(data)
            await asyncio.sleep(0)  # Neither call yields while it has no need to wait.
        await tunnel.send("end")

    async def _from_sandbox(self, tunnel: ClientConnection, peer: socket.socket) -> None:
        while isinstance(message := await tunnel.recv(), bytes):
            await self._loop.sock_sendall(peer, message)
        peer.shutdown(socket.SHUT_WR)

    def _report(self, error: PinfoldError) -> None:
        if self._on_error:
            # Call it from the loop, so that a callback that raises ends no other connection.
            self._loop.call_soon(self._on_error, error)
