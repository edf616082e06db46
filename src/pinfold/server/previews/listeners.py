"""Previews listen on a loopback address each, or all on one port under a wildcard domain."""

import asyncio
import contextlib
import functools
import logging
import re
import socket
import ssl
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from pinfold.control.concurrency import Background
from pinfold.control.network.previews import Preview
from pinfold.control.plane import ControlPlane
from pinfold.server.previews.proxy import Proxy

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096


class PreviewListeners:
    """Accepts visitors' connections, up to a limit, and hands them to the proxy."""

    def __init__(
        self,
        plane: ControlPlane,
        port: int,
        shared: tuple[socket.socket, ssl.SSLContext | None] | None,
    ) -> None:
        """Prepare to listen. `shared` is the wildcard domain's socket and TLS, if there is one."""
        self._previews = plane.previews
        self._waker = plane.waker
        self._settings = plane.settings.previews
        self._port = port
        self._shared = shared[0] if shared else None
        self._tls = shared[1] if shared else None
        self._proxy = Proxy(plane)
        self._tasks = Background()
        self._connections = 0
        self._opening: dict[socket.socket, None] = {}
        """The connections that have yet to finish a TLS handshake, oldest first."""
        self._listening: dict[Preview, tuple[socket.socket, asyncio.Task[None]]] = {}

    def url(self, preview: Preview) -> str:
        if self._settings.url:
            return self._settings.url.replace("*", preview.subdomain)
        return f"http://{preview.loopback_address}:{self._port}"

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._waker.finish)
            stack.push_async_callback(self._tasks.close)
            if self._shared:
                self._tasks.start(self._accept(self._shared, None))
            else:
                stack.enter_context(self._previews.watched(self._update_listeners))
                self._update_listeners()
            yield

    def _update_listeners(self) -> None:
        """Listen for each exposed port, binding at once so that a URL works when it is given."""
        wanted = set(self._previews.by_subdomain.values())
        for preview in self._listening.keys() - wanted:
            listener, task = self._listening.pop(preview)
            task.cancel()
            # Free the address now, in case the port is exposed again before the task has ended.
            listener.shutdown(socket.SHUT_RD)
        for preview in wanted - self._listening.keys():
            try:
                listener = socket.create_server((preview.loopback_address, self._port))
            except OSError as error:
                log.error(
                    "%s cannot be served: %s. Change previews.port.", self.url(preview), error
                )
                continue
            task = self._tasks.start(self._accept(listener, preview))
            task.add_done_callback(functools.partial(_close, listener))
            self._listening[preview] = listener, task

    async def _accept(self, listener: socket.socket, preview: Preview | None) -> None:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Descriptors have run out, or the client has left.
                await asyncio.sleep(0.1)
                continue
            if self._connections >= MAX_CONNECTIONS and not self._make_room():
                connection.close()
            else:
                self._connections += 1
                self._tasks.start(self._serve(connection, preview))

    async def _serve(self, connection: socket.socket, own: Preview | None) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if streams := await self._open(connection):
                with contextlib.closing(streams[1]):
                    await self._proxy.serve(*streams, functools.partial(self._find, own))
        finally:
            self._connections -= 1

    async def _open(
        self, connection: socket.socket
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        """Finish any TLS handshake, and return the streams. If it fails, silently return None."""
        if not self._tls:
            return await asyncio.open_connection(sock=connection)
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        self._opening[connection] = None
        try:
            transport, _ = await loop.connect_accepted_socket(
                lambda: protocol, connection, ssl=self._tls
            )
        except OSError:
            return None
        finally:
            self._opening.pop(connection, None)
        return reader, asyncio.StreamWriter(transport, protocol, reader, loop)

    def _make_room(self) -> bool:
        """Close an idle or handshaking connection, if there is one, since anyone can hold these."""
        if self._proxy.drop_idlest():
            return True
        if oldest := next(iter(self._opening), None):
            del self._opening[oldest]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        return oldest is not None

    def _find(self, own: Preview | None, host: str) -> tuple[Preview, str] | None:
        """Find the preview for a Host header, and the origin at which the visitor sees it.

        The name must match exactly. The app never sees it, so nothing else stops DNS rebinding.
        The port may differ, since a tunnel or a proxy may lie between.
        """
        preview = self._previews.by_subdomain.get(own.subdomain if own else host.partition(".")[0])
        if preview is None:
            return None
        url = urlsplit(self.url(preview))
        named = re.fullmatch(rf"{re.escape(url.hostname or '')}(?::([0-9]{{1,5}}))?", host)
        if not named:
            return None
        port = int(named[1]) if named[1] else url.port
        is_usual = port in (None, 443 if url.scheme == "https" else 80)
        return preview, f"{url.scheme}://{url.hostname}" + ("" if is_usual else f":{port}")


def _close(listener: socket.socket, _: object) -> None:
    listener.close()
