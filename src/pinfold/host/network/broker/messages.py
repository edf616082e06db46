"""These are requests and responses in a form that is the same for every version of HTTP."""

import re
from collections.abc import Awaitable, Callable, Container, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.wire import Wire

Headers = list[tuple[bytes, bytes]]
"""Headers in order. Names keep their case, which some HTTP/1 peers wrongly depend on."""

TOKEN = re.compile(rb"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
HOP_BY_HOP = frozenset(
    b"connection http2-settings keep-alive proxy-authenticate proxy-authorization "
    b"proxy-connection te transfer-encoding upgrade".split()
)


class BrokerError(Exception):
    """Ends one exchange. The sandbox and the log see the text, so it quotes no peer's bytes."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class UnansweredError(BrokerError):
    """The server dropped a request without answering, as it may when it retires a connection."""

    def __init__(self) -> None:
        super().__init__(502, "the server closed the connection without answering")


class Body(Protocol):
    """The body of a request or a response, which is read piece by piece."""

    @property
    def trailers(self) -> Headers:
        """Return the trailers, which are complete once `read` has reported the end."""

    async def read(self) -> bytes:
        """Return the next piece, or b"" at the end. A cancelled call loses no data."""


class FixedBody:
    """Implements `Body` for bytes that are already in memory."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.trailers: Headers = []

    async def read(self) -> bytes:
        data, self._data = self._data, b""
        return data


@dataclass(frozen=True, slots=True)
class Origin:
    """An origin is the host and port that a connection is for, and whether it uses TLS."""

    host: str
    port: int
    tls: bool

    @property
    def scheme(self) -> bytes:
        return b"https" if self.tls else b"http"

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(slots=True)
class Request:
    """Holds an HTTP request from the sandbox."""

    method: bytes
    target: bytes
    headers: Headers
    """The headers, which include `Host` even where it came as `:authority`."""
    body: Body | None
    websocket: bool = False


@dataclass(slots=True)
class WebSocketTunnel:
    """Reads from and writes to the server's side of an accepted WebSocket."""

    read: Callable[[], Awaitable[bytes]]
    wire: Wire


@dataclass(slots=True)
class Response:
    """Holds an HTTP response for the sandbox. An accepted WebSocket has a tunnel and no body."""

    status: int
    headers: Headers
    body: Body | None
    reason: bytes = b""
    tunnel: WebSocketTunnel | None = None


Handler = Callable[[Request], AbstractAsyncContextManager[Response]]
"""Answers a request. The request and response bodies are usable only until the context ends."""


def values(headers: Headers, name: bytes) -> list[bytes]:
    return [value for key, value in headers if key.lower() == name]


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    """Return the lower-case members of a comma-separated header."""
    members = (item.strip() for item in b",".join(values(headers, name)).lower().split(b","))
    return [member for member in members if member]


def folded(name: bytes) -> bytes:
    """Return a header's name as CGI-style servers see it: `X_Key` and `X.Key` become `x-key`."""
    return name.lower().replace(b"_", b"-").replace(b".", b"-")


def without(headers: Headers, names: Container[bytes]) -> Headers:
    return [header for header in headers if folded(header[0]) not in names]


def end_to_end(headers: Headers) -> Headers:
    """Drop the hop-by-hop headers, which concern only the connection that they came over."""
    named = {folded(name) for name in tokens(headers, b"connection")}
    return without(headers, HOP_BY_HOP | (named - {b"host", b"content-length"}))


def well_formed(headers: Headers) -> bool:
    return all(TOKEN.fullmatch(name) and not CONTROL.search(value) for name, value in headers)


def headers_memory(headers: Iterable[tuple[bytes, bytes]]) -> int:
    return sum(limits.HEADER_MEMORY + len(name) + len(value) for name, value in headers)


def bodiless(method: bytes, status: int) -> bool:
    return method == b"HEAD" or status in (204, 304)


def explain(error: BrokerError) -> Response:
    text = f"pinfold: {error}\n".encode()
    headers = [
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Content-Length", b"%d" % len(text)),
    ]
    return Response(error.status, headers, FixedBody(text))
