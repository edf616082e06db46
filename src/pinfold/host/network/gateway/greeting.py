"""A greeting is a client's first bytes, which show its protocol and the name it wants."""

import re
import struct
from typing import Literal, NamedTuple

from pinfold.host.network import patterns
from pinfold.host.network.gateway.verdicts import RefusedError

GreetingKind = Literal[
    "silent",  # Nothing yet: perhaps the server speaks first.
    "unsure",  # Too little to tell.
    "opaque",
    "ssh",
    "http",
    "tls",
    "bad-tls",
    "postgres",  # Its request to begin TLS.
    "postgres-gss",
    "postgres-tls",
]

POSTGRES_TLS_REQUEST = bytes.fromhex("0000000804d2162f")
_PREFIXES: dict[bytes, GreetingKind] = {
    b"SSH-": "ssh",
    POSTGRES_TLS_REQUEST: "postgres",
    bytes.fromhex("0000000804d21630"): "postgres-gss",
}
# These err towards TLS and HTTP. Servers forgive a lot, and what one of them would take for a
# request must not pass here as some other protocol.
_TLS = re.compile(rb"[\x14-\x18]\x03|\x16[\x00-\x0f]...\x01|\x15[\x00-\x0f].\x00\x02", re.DOTALL)
_MAYBE_TLS = re.compile(rb"[\x14-\x18](?:[\x00-\x0f].{0,3})?", re.DOTALL)
_METHOD = rb"\s*+[\w!#$%&'*+.^`|~-]++"
_HTTP = re.compile(
    rb"\s*+[A-Z]++[ \t]++(?:/|https?://)|" + _METHOD + rb"[ \t\v\f\r][^\n]*?(?i:HTTP)/"
)
_MAYBE_HTTP = re.compile(rb"\s*+|" + _METHOD + rb"(?:[ \t\v\f\r][^\n]*+)?")
_TLS_ACCESS_DENIED, _TLS_INTERNAL_ERROR = 49, 80
_SSH_DISCONNECT, _SSH_HOST_NOT_ALLOWED = 1, 1
_HEAD_END = re.compile(rb"\n\r?\n")
_HOST = re.compile(rb"\nhost:([^\n]*+)\n", re.IGNORECASE)


class Greeting(NamedTuple):
    """Records the protocol and the host name that a client's first bytes show."""

    kind: GreetingKind
    name: str | None = None
    whole: bool = True
    """Whether the reading is final. It is False while more bytes could change it."""


SILENT = Greeting("silent", whole=False)


def read_greeting(data: bytes) -> Greeting:
    if not data:
        return SILENT
    if _TLS.match(data):
        return _read_tls(data)
    if _HTTP.match(data):
        return _read_http(data.lstrip())
    if data.startswith(b"SSH-") and b"\n" not in data:
        return Greeting("unsure", whole=False)
    for prefix, kind in _PREFIXES.items():
        if data.startswith(prefix):
            return Greeting(kind)
    if (
        _MAYBE_TLS.fullmatch(data)
        or _MAYBE_HTTP.fullmatch(data)
        or any(prefix.startswith(data) for prefix in _PREFIXES)
    ):
        return Greeting("unsure", whole=False)
    return Greeting("opaque")


def _read_tls(data: bytes) -> Greeting:
    try:
        raw = server_name(data)
    except IncompleteError:
        return Greeting("bad-tls", whole=False)
    except ValueError:
        return Greeting("bad-tls")
    if raw is None:
        return Greeting("tls")
    text = raw.decode("latin-1")
    if name := patterns.host_name(text):
        return Greeting("tls", name)
    # Some clients send the address that they dialled. An IPv6 scope could smuggle in a name.
    return Greeting("tls" if "%" not in text and patterns.as_address(text) else "bad-tls")


def _read_http(data: bytes) -> Greeting:
    """Find the Host, only to choose a route. Where it matters, the broker parses in full."""
    end = _HEAD_END.search(data)
    if not (host := _HOST.search(data, 0, end.end() if end else len(data))):
        return Greeting("http", whole=bool(end))
    name, _ = patterns.split_port(host[1].strip().decode("latin-1"))
    return Greeting("http", patterns.host_name(name))


def refusal_message(kind: GreetingKind, refusal: RefusedError) -> bytes:
    """Encode a refusal in the client's protocol, or return b"" if the protocol is unknown."""
    failed = refusal.verdict == "failed"
    reason = f"Pinfold: {refusal}".encode()
    match kind:
        case "http":
            return _http_refusal(b"502 Bad Gateway" if failed else b"403 Forbidden", reason + b"\n")
        case "tls" | "postgres-tls" | "bad-tls":
            return b"\x15\x03\x03\x00\x02\x02%c" % (
                _TLS_INTERNAL_ERROR if failed else _TLS_ACCESS_DENIED
            )
        case "ssh":
            return _ssh_refusal(reason)
        case "postgres":
            fields = b"SFATAL\0C08004\0M%s\0\0" % reason
            return b"E" + struct.pack("!I", 4 + len(fields)) + fields
    return b""


def _http_refusal(status: bytes, body: bytes) -> bytes:
    return (
        b"HTTP/1.1 %s\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\n"
        b"Connection: close\r\n\r\n%s" % (status, len(body), body)
    )


def _ssh_refusal(reason: bytes) -> bytes:
    """Build a text line and a disconnect message, since OpenSSH shows the line only with -v."""
    payload = struct.pack("!BII", _SSH_DISCONNECT, _SSH_HOST_NOT_ALLOWED, len(reason))
    payload += reason + bytes(4)
    padding = 4 + -(len(payload) + 9) % 8
    packet = struct.pack("!IB", 1 + len(payload) + padding, padding) + payload + bytes(padding)
    return reason + b"\r\nSSH-2.0-Pinfold\r\n" + packet


_HANDSHAKE = 0x16
_CLIENT_HELLO = 1
_SERVER_NAME = 0
_HOST_NAME = 0
_RECORD_HEADER = 5
_LONGEST_RECORD = 1 << 14
_MOST_RECORDS = 512
_MOST_EXTENSIONS = 128


class IncompleteError(Exception):
    """The ClientHello is not whole yet, and more bytes may complete it."""


def server_name(stream: bytes) -> bytes | None:
    """Return the name in the ClientHello that begins `stream`, or raise ValueError.

    Whatever two parsers could read differently is an error, since the server's reading counts.
    """
    hello = _Reader(_first_message(stream))
    hello.take(2 + 32)  # version and random
    for length_bytes in (1, 2, 1):  # session id, cipher suites and compression methods
        hello.vector(length_bytes)
    if not hello:
        return None
    extensions = hello.last_vector(2)
    found: dict[int, _Reader] = {}
    while extensions:
        kind = extensions.number(2)
        if kind in found or len(found) == _MOST_EXTENSIONS:
            raise ValueError("a repeated extension, or too many")
        found[kind] = extensions.vector(2)
    if _SERVER_NAME not in found:
        return None
    names = found[_SERVER_NAME].last_vector(2)
    if names.number(1) != _HOST_NAME:
        raise ValueError("an unknown kind of server name")
    name = names.last_vector(2)
    return name.take(len(name))


def _first_message(stream: bytes) -> bytes:
    message, at = bytearray(), 0
    for _ in range(_MOST_RECORDS):
        header = stream[at : at + _RECORD_HEADER]
        if len(header) < _RECORD_HEADER:
            raise IncompleteError
        length = int.from_bytes(header[3:])
        if header[0] != _HANDSHAKE or not 0 < length <= _LONGEST_RECORD:
            raise ValueError("not a handshake record")
        at += _RECORD_HEADER + length
        if at > len(stream):
            raise IncompleteError
        message += stream[at - length : at]
        if message[0] != _CLIENT_HELLO:
            raise ValueError("not a ClientHello")
        if len(message) >= (end := 4 + int.from_bytes(message[1:4])):
            if len(message) > end:
                raise ValueError("another message in the same record")
            return bytes(message[4:])
    raise ValueError("too many records")


class _Reader:
    """Takes the fields of a TLS message in turn, and raises ValueError at an overrun."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __len__(self) -> int:
        return len(self._data) - self._at

    def take(self, count: int) -> bytes:
        if count > len(self):
            raise ValueError("a length that overruns")
        self._at += count
        return self._data[self._at - count : self._at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def vector(self, length_bytes: int) -> "_Reader":
        return _Reader(self.take(self.number(length_bytes)))

    def last_vector(self, length_bytes: int) -> "_Reader":
        vector = self.vector(length_bytes)
        if self:
            raise ValueError("bytes left over")
        return vector
