"""This module sends requests to a microVM's first process. guest/vm/init.c is the other end."""

import asyncio
import os
import re
import secrets
import socket

from pinfold.model.errors import UnavailableError

_MOST_STRAY_BYTES = 16 << 10


class RequestFailedError(UnavailableError):
    """The microVM's first process answered a request with an errno."""

    def __init__(self, step: str, errno: int) -> None:
        super().__init__(f"The virtual machine could not {step}: {os.strerror(errno)}.")
        self.errno = errno


class ControlPort:
    """Sends requests to a microVM one at a time, with no timeout. A cancelled one may still run."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._turn = asyncio.Lock()

    async def ask(self, verb: str, *arguments: object) -> None:
        loop, key = asyncio.get_running_loop(), secrets.token_hex(4)
        # The first line end finishes whatever an earlier server left half sent.
        request = os.fsencode(f"\n{key} {verb} {' '.join(map(str, arguments))}\n")
        received, shape = b"", re.compile(key.encode() + rb" (\d{1,3}) ([ -~]{0,80})\n")
        async with self._turn:
            try:
                await loop.sock_sendall(self._connection, request)
                while not (answer := shape.search(received)):
                    received += (more := await loop.sock_recv(self._connection, 4096))
                    if not more:
                        raise ConnectionError
                    if len(received) > _MOST_STRAY_BYTES:
                        raise UnavailableError("The virtual machine sent nonsense.")
            except OSError:
                raise UnavailableError("QEMU has ended.") from None
        if errno := int(answer[1]):
            raise RequestFailedError(answer[2].decode(), errno)

    async def link(self, stream: socket.socket) -> None:
        """Make `stream` a new connection to the sandbox's guest. See guest/vm/relay.c."""
        loop, marker = asyncio.get_running_loop(), secrets.token_hex(16).encode()
        await self.ask("link", marker.decode())
        try:
            await loop.sock_sendall(stream, marker)
            seen = b""
            while seen != marker:
                # Never read past the marker: what follows is the guest's.
                if not (more := await loop.sock_recv(stream, len(marker) - len(seen))):
                    raise ConnectionError
                seen += more
                while not marker.startswith(seen):
                    seen = seen[1:]
                await asyncio.sleep(0)
        except OSError:
            raise UnavailableError("QEMU has ended.") from None

    def close(self) -> None:
        self._connection.close()
