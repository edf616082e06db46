"""What every request must be, whatever the rules say: well formed, and for this host alone."""

import re
from dataclasses import dataclass, replace

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.matching import method_readings
from pinfold.host.network.broker.messages import (
    TOKEN,
    BrokerError,
    Request,
    end_to_end,
    tokens,
    values,
    well_formed,
    without,
)

_TARGET = re.compile(rb"[\x21\x22\x24-\x7e]+")
_ABSOLUTE = re.compile(rb"(https?)://([^/?]*)(.*)", re.IGNORECASE)
_AUTHORITY = re.compile(rb"(\[[^\]]*\]|[^:]*?)\.?(?::([0-9]{1,5}))?")


@dataclass(frozen=True, slots=True)
class Origin:
    host: str
    port: int
    tls: bool

    @property
    def scheme(self) -> bytes:
        return b"https" if self.tls else b"http"

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def admit(request: Request, origin: Origin) -> Request:
    """The request as it may be matched and sent on: one `Host`, and no hop-by-hop header.

    The client's `Connection` header has had its effect here, before any secret is added.
    """
    if len(request.headers) > limits.HEADER_COUNT:
        raise BrokerError(431, f"the request has more than {limits.HEADER_COUNT} headers")
    if not TOKEN.fullmatch(request.method) or not well_formed(request.headers):
        raise BrokerError(400, "the method or a header has a forbidden character")
    methods = method_readings(request)
    if methods & {b"TRACE", b"TRACK"}:
        raise BrokerError(405, "TRACE and TRACK are refused, because they echo credentials")
    if b"CONNECT" in methods:
        raise BrokerError(405, "CONNECT is refused: connect directly, without proxy settings")
    hosts = values(request.headers, b"host")
    if len(hosts) != 1:
        raise BrokerError(400, "the request needs exactly one Host header")
    headers = [(b"Host", _authority(hosts[0], origin))]
    headers += without(end_to_end(request.headers), (b"host", b"expect"))
    if b"trailers" in tokens(request.headers, b"te"):
        headers.append((b"TE", b"trailers"))  # gRPC servers insist on it.
    return replace(request, target=_origin_form(request, origin), headers=headers)


def _origin_form(request: Request, origin: Origin) -> bytes:
    target = request.target
    if not _TARGET.fullmatch(target):
        raise BrokerError(400, "the request target has a forbidden character")
    if target.startswith(b"/") or (target == b"*" and request.method == b"OPTIONS"):
        return target
    absolute = _ABSOLUTE.fullmatch(target)
    if not absolute or absolute[1].lower() != origin.scheme:
        raise BrokerError(400, "the request target must be a path")
    _authority(absolute[2], origin)
    return b"/" + absolute[3].removeprefix(b"/")


def _authority(claimed: bytes, origin: Origin) -> bytes:
    """Our own spelling, since a server might route an odd one to its default site."""
    host = (f"[{origin.host}]" if ":" in origin.host else origin.host).encode()
    parts = _AUTHORITY.fullmatch(claimed.lower())
    if not parts or parts[1] != host or int(parts[2] or origin.port) != origin.port:
        raise BrokerError(421, f"this connection is for {origin}, but the request names another")
    return b"%b:%d" % (host, origin.port) if parts[2] else host
