"""Large bodies pass through uvicorn without the copies that it makes of each chunk.

It copies a chunk of a request twice, joins a chunk of a response to its framing, and cannot send
from a file. At a gigabyte a second, each copy takes about a tenth of the event loop's time.
"""

import contextlib
import os
from typing import cast

from starlette.types import Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pinfold.model.io.streams import FileRange
from pinfold.model.units import KIB

Parts = list[bytes | memoryview | FileRange]
"""These are the pieces of one chunk of a response, which nobody needs to join."""

_LARGE_BYTES = 32 * KIB
_WRITE_CHUNK = "pinfold.write_chunk"


class BulkConnection(HttpToolsProtocol):
    """Hands a request's large chunks on as they are, and lets `send_parts` write a response's."""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(Scope, self.scope)[_WRITE_CHUNK] = self.write_chunk

    def on_body(self, body: bytes) -> None:
        # uvicorn does `cycle.body += body` and later `bytes(cycle.body)`. On empty bytes, neither
        # copies. Small chunks need its bytearray, or each of them would copy all that came before.
        if cycle := self.cycle:
            waiting = cycle.body
            if len(body) >= _LARGE_BYTES:
                cycle.body = cast(bytearray, bytes(waiting))
            elif not isinstance(waiting, bytearray):
                cycle.body = bytearray(waiting)
        super().on_body(body)

    def write_chunk(self, parts: Parts) -> None:
        """Write one chunk of the current response. Its files may be closed when this returns."""
        unwritten: list[bytes | memoryview] = [b"%x\r\n" % sum(map(len, parts))]
        for part in parts:
            if isinstance(part, FileRange):
                self._write(unwritten)
                unwritten = [part.read(skip=self._send_file(part))]
            else:
                unwritten.append(part)
        self._write([*unwritten, b"\r\n"])

    def _write(self, parts: list[bytes | memoryview]) -> None:
        if not self.transport.is_closing():
            self.transport.writelines([*filter(None, parts)])

    def _send_file(self, part: FileRange) -> int:
        """Send what the socket takes at once, unless TLS or earlier bytes stand in the way."""
        transport = self.transport
        if self.scheme == "http" and not (
            transport.is_closing() or transport.get_write_buffer_size()
        ):
            # The transport deals with a socket that is full or broken, when it gets the rest.
            with contextlib.suppress(OSError):
                socket = transport.get_extra_info("socket")
                return os.sendfile(socket.fileno(), part.fd, part.offset, part.size)
        return 0


async def send_parts(scope: Scope, send: Send, parts: Parts) -> None:
    """Send the next chunk of a response that has no Content-Length."""
    if sum(map(len, parts)) >= _LARGE_BYTES and (write := scope.get(_WRITE_CHUNK)):
        # Even an empty message passes the middleware's checks, and waits for a client that lags.
        await send({"type": "http.response.body", "more_body": True})
        write(parts)
    else:
        body = b"".join(each.read() if isinstance(each, FileRange) else each for each in parts)
        await send({"type": "http.response.body", "body": body, "more_body": True})
