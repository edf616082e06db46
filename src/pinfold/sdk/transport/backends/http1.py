"""HTTP/1.1 on a blocking socket, as far as a client of our API needs it.

Importing `http.client`, with `email` and `ssl` behind it, takes longer than starting Python.
"""

import io
import re
from collections.abc import Iterator, Mapping

from pinfold.model.units import KIB
from pinfold.sdk.transport.backends.watched_socket import WatchedSocket

MAX_LINE_BYTES = 64 * KIB
MAX_HEADERS = 100
_JOINED_BYTES = 64 * KIB
"""Past this, a second system call costs less than a copy."""


class BadResponseError(Exception):
    """It is cut short, or is not HTTP."""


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
    """Making one waits for its head. Close it before the socket is closed or used again."""

    status = 0
    keeps_alive = False

    def __init__(self, connection: WatchedSocket) -> None:
        self.headers: dict[str, str] = {}
        """By their names in lower case."""
        self._stream = io.BufferedReader(connection)
        self._left: int | None = 0
        """Of the body or the current chunk. None if the body lasts as long as the connection."""
        self._more_chunks = self._after_chunk = False
        try:
            self._read_head()
        except BaseException:
            self.close()
            raise

    def read_some(self, most: int) -> bytes:
        """The next bytes of the body, and `b""` at its end."""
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
    """`int` alone would also take a sign, underscores and `0x`."""
    if not 0 < len(text) < 20 or not set(text.lower()) <= set("0123456789abcdef"[:base]):
        raise BadResponseError
    return int(text, base)
