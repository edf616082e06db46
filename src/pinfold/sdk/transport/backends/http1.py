"""Speaks HTTP/1.1 on a blocking socket, as far as a client of our API needs it.

`http.client` is too slow to import. With `email` and `ssl` behind it, it was measured to add 26 ms
to the 73 ms that `pinfold exec` spends on imports. h11 adds 12 ms.
"""

import io
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from pinfold.model.units import KIB
from pinfold.sdk.transport.backends.contract import TICK_SECONDS, Watch

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_LINE_BYTES = 64 * KIB
MAX_HEADERS = 100
_JOINED_BYTES = 64 * KIB
"""The largest body that is joined to its prefix. Past it, a second send costs less than a copy."""


class BadResponseError(Exception):
    """The response is cut short, or is not HTTP."""


class WatchedSocket(io.RawIOBase):
    """Wraps a socket for one request, and breaks its waits into ticks for a watchdog.

    Closing it leaves the socket open. `socket.makefile` and `sendall` would not do: neither can go
    on after a timeout.
    """

    def __init__(
        self, connection: socket.socket, timeout: float | None, watch: Watch | None
    ) -> None:
        self._connection = connection
        self._timeout = timeout
        self._watch = watch
        self._step = min(TICK_SECONDS, timeout or TICK_SECONDS)
        connection.settimeout(self._step)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        return self._with_ticks(lambda: self._connection.recv_into(buffer), reading=True)

    def sendall(self, data: bytes) -> None:
        left = memoryview(data)

        def send() -> int:
            return self._connection.send(left)

        while left:
            left = left[self._with_ticks(send, reading=False) :]

    def _with_ticks(self, transfer: Callable[[], int], *, reading: bool) -> int:
        waited = 0.0
        while True:
            try:
                count = transfer()
            except TimeoutError as error:
                waited += self._step
                # With an errno, the kernel timed the connection out. Without, one tick ended.
                if error.errno is not None or (self._timeout and waited >= self._timeout):
                    raise
                if self._watch:
                    self._watch.tick()
                self._set_step(self._timeout - waited if self._timeout else TICK_SECONDS)
            else:
                if waited:
                    self._set_step(self._timeout or TICK_SECONDS)
                if self._watch:
                    self._watch.note_progress(answered=reading)
                return count

    def _set_step(self, most: float) -> None:
        self._step = min(TICK_SECONDS, most)
        self._connection.settimeout(self._step)


def send_request(
    connection: WatchedSocket,
    method: str,
    target: str,
    headers: Mapping[str, str],
    body: bytes | Iterator[bytes] | None,
) -> None:
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {text}" for name, text in headers.items())]
    if " " in target or not all(line.isascii() and line.isprintable() for line in lines):
        raise ValueError("The request's head has a character that HTTP does not allow.")
    if isinstance(body, Iterator):
        lines.append("Transfer-Encoding: chunked")
    elif body is not None or method in ("POST", "PUT", "PATCH"):
        lines.append(f"Content-Length: {len(body or b'')}")
    head = "\r\n".join([*lines, "", ""]).encode()
    if not isinstance(body, Iterator):
        _send(connection, head, body or b"")
        return
    connection.sendall(head)
    ending = b""
    for piece in filter(None, body):
        _send(connection, b"%s%x\r\n" % (ending, len(piece)), piece)
        ending = b"\r\n"
    connection.sendall(ending + b"0\r\n\r\n")


def _send(connection: WatchedSocket, prefix: bytes, content: bytes) -> None:
    for part in (prefix, content) if len(content) > _JOINED_BYTES else (prefix + content,):
        connection.sendall(part)


class IncomingResponse:
    """Parses a response. The constructor blocks for the headers. Close it to reuse the socket."""

    status = 0
    keeps_alive = False

    def __init__(self, connection: WatchedSocket) -> None:
        self.headers: dict[str, str] = {}
        """The headers, by their names in lower case."""
        self._stream = io.BufferedReader(connection)
        self._left: int | None = 0
        """The bytes left in the body or chunk, or None if the body runs until the socket closes."""
        self._more_chunks = self._after_chunk = False
        try:
            self._read_head()
        except BaseException:
            self.close()
            raise

    def read_some(self, most: int) -> bytes:
        """Read the next bytes of the body, or `b""` at its end."""
        if self._left is None:
            return self._stream.read1(most)
        if not self._left and self._more_chunks:
            self._begin_chunk()
        if not self._left:
            return b""
        if not (data := self._stream.read1(min(most, self._left))):
            raise BadResponseError
        self._left -= len(data)
        return data

    def close(self) -> None:
        self._stream.close()

    def _read_head(self) -> None:
        while self.status < 200:
            if not (start := re.match(r"HTTP/1\.([01]) ([1-9][0-9][0-9])\b", self._line())):
                raise BadResponseError
            self.status, self.headers = int(start[2]), self._fields()
            self.keeps_alive = start[1] == "1"
        if "close" in self.headers.get("connection", "").lower():
            self.keeps_alive = False
        if self.status in (204, 304):
            return
        if coding := self.headers.get("transfer-encoding"):
            if coding.lower() != "chunked":
                raise BadResponseError
            self._more_chunks = True
        elif "content-length" in self.headers:
            self._left = _number(self.headers["content-length"], 10)
        else:
            self._left, self.keeps_alive = None, False

    def _begin_chunk(self) -> None:
        if self._after_chunk and self._line():
            raise BadResponseError
        self._left = _number(self._line().partition(";")[0].strip(), 16)
        self._after_chunk = True
        if not self._left:
            self._fields()
            self._more_chunks = False

    def _fields(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        for _count in range(MAX_HEADERS + 1):
            if not (line := self._line()):
                return fields
            name, _, text = line.partition(":")
            fields[name.lower()] = text.strip()
        raise BadResponseError

    def _line(self) -> str:
        line = self._stream.readline(MAX_LINE_BYTES)
        if not line.endswith(b"\n"):
            raise BadResponseError
        return line.decode("latin-1").rstrip("\r\n")


def _number(text: str, base: int) -> int:
    """Parse digits only. `int` alone would also take a sign, underscores and `0x`."""
    if not 0 < len(text) < 20 or not set(text.lower()) <= set("0123456789abcdef"[:base]):
        raise BadResponseError
    return int(text, base)
