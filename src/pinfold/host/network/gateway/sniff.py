"""What a client's first bytes are, and the name that they ask for."""

import re
from typing import Literal, NamedTuple

from pinfold.host.network import patterns
from pinfold.host.network.gateway import hello

Kind = Literal[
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
_PREFIXES: dict[bytes, Kind] = {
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
_HEAD_END = re.compile(rb"\n\r?\n")
_HOST = re.compile(rb"\nhost:([^\n]*+)\n", re.IGNORECASE)


class Greeting(NamedTuple):
    kind: Kind
    name: str | None = None
    whole: bool = True
    """False while more bytes could change the reading."""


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
        raw = hello.server_name(data)
    except hello.IncompleteError:
        return Greeting("bad-tls", whole=False)
    except ValueError:
        return Greeting("bad-tls")
    if raw is None:
        return Greeting("tls")
    text = raw.decode("latin-1")
    if name := patterns.host_name(text):
        return Greeting("tls", name)
    # Some clients send the address that they dialled. A scope would let a name ride along.
    return Greeting("tls" if "%" not in text and patterns.as_address(text) else "bad-tls")


def _read_http(data: bytes) -> Greeting:
    """Only to choose the route. Where Host matters, the broker parses every request in full."""
    end = _HEAD_END.search(data)
    if not (host := _HOST.search(data, 0, end.end() if end else len(data))):
        return Greeting("http", whole=bool(end))
    name, _ = patterns.split_port(host[1].strip().decode("latin-1"))
    return Greeting("http", patterns.host_name(name))
