"""The broker asks for responses that it can search for secrets, and passes on no other kind."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Self

from pinfold.host.network.broker.messages import (
    Body,
    BrokerError,
    Handler,
    Headers,
    Request,
    Response,
    WebSocketTunnel,
    tokens,
    values,
    without,
)
from pinfold.host.network.broker.redaction import (
    InflatedBody,
    MaskedBody,
    MaskedFrames,
    MaskedGrpcBody,
    Secrets,
)

_DISGUISES = frozenset(
    b"a-im accept-charset accept-encoding connect-accept-encoding grpc-accept-encoding range "
    b"request-range sec-websocket-extensions".split()
)
_ACCEPTS_GZIP = re.compile(rb"gzip(?!\s*;\s*q=0(?:\.0*)?$)")
_GRPC = re.compile(rb"application/(?:grpc(?:-web)?(?:[+;].*)?|connect\+.*)")
_DECODABLE = ([b"gzip"], [b"x-gzip"], [b"deflate"])


@asynccontextmanager
async def send_redacted(
    send: Handler, request: Request, secrets: Secrets
) -> AsyncIterator[Response]:
    wanted = ByteRange.of(request, secrets.reach)
    gzip = any(map(_ACCEPTS_GZIP.match, tokens(request.headers, b"accept-encoding")))
    headers = without(request.headers, _DISGUISES)
    headers.append((b"Accept-Encoding", b"gzip" if gzip and not wanted else b"identity"))
    if wanted:
        headers.append((b"Range", wanted.widened()))
    async with send(replace(request, headers=headers)) as response:
        masked = _masked(response, secrets)
        if _is_byte_range(response):
            if not wanted or _codings(response):
                raise unexpected_part()
            masked = wanted.narrow(masked)
        yield masked


def decoded(response: Response) -> Response:
    """Return the response without its Content-Encoding."""
    if not (codings := _codings(response)):
        return response
    if response.body and codings not in _DECODABLE:
        raise BrokerError(502, "the response's Content-Encoding cannot be checked for secrets")
    # This holds for HEAD too: a guess's compressed length beside a secret shows how good it is.
    headers = without(response.headers, (b"content-encoding", b"content-length"))
    return replace(response, headers=headers, body=response.body and InflatedBody(response.body))


def _masked(response: Response, secrets: Secrets) -> Response:
    plain = decoded(response)
    headers, body, tunnel = plain.headers, plain.body, plain.tunnel
    if tunnel:
        if values(headers, b"sec-websocket-extensions"):
            raise BrokerError(502, "a WebSocket extension cannot be checked for secrets")
        tunnel = WebSocketTunnel(MaskedFrames(tunnel.read, secrets).read, tunnel.wire)
    body = body and _masked_body(response, body, secrets)
    reason = secrets.mask(response.reason)
    return Response(response.status, secrets.mask_headers(headers), body, reason, tunnel)


def _masked_body(response: Response, body: Body, secrets: Secrets) -> Body:
    live = not values(response.headers, b"content-length")
    if live and any(map(_GRPC.fullmatch, tokens(response.headers, b"content-type"))):
        return MaskedGrpcBody(body, secrets)
    return MaskedBody(body, secrets, live=live)


def _codings(response: Response) -> list[bytes]:
    return [item for item in tokens(response.headers, b"content-encoding") if item != b"identity"]


def _is_byte_range(response: Response) -> bool:
    """Say whether a response is a byte range. A 206 of whole records splits no secret."""
    ranges = b"".join(tokens(response.headers, b"content-range"))
    return response.status == 206 and (not ranges or ranges.startswith(b"bytes"))


_RANGE = re.compile(rb"bytes=([0-9]{0,18})-([0-9]{0,18})")
_CONTENT_RANGE = re.compile(rb"bytes ([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})")


@dataclass(frozen=True, slots=True)
class ByteRange:
    """Widens a range request, with which a client could otherwise fetch a secret in slices.

    The server is asked for a margin on both sides, which is masked with the rest and then cut off.
    """

    first: int | None
    last: int | None
    """The last byte or, without `first`, a count of final bytes."""
    margin: int

    @classmethod
    def of(cls, request: Request, margin: int) -> Self | None:
        """Return the single range of a GET, or None: HTTP lets us ignore any other."""
        found = _RANGE.fullmatch(b",".join(values(request.headers, b"range")))
        if request.method != b"GET" or not found or not any(found.groups()):
            return None
        first, last = (int(number) if number else None for number in found.groups())
        backwards = first is not None and last is not None and last < first
        return None if backwards else cls(first, last, margin)

    def widened(self) -> bytes:
        first = b"" if self.first is None else b"%d" % max(0, self.first - self.margin)
        last = b"" if self.last is None else b"%d" % (self.last + self.margin)
        return b"bytes=%b-%b" % (first, last)

    def narrow(self, response: Response) -> Response:
        """Turn the masked 206 for the widened range into the answer to the client's own."""
        found = _CONTENT_RANGE.fullmatch(b",".join(values(response.headers, b"content-range")))
        if not found or not response.body:
            raise unexpected_part()
        start, end, total = map(int, found.groups())
        first = max(0, total - (self.last or 0)) if self.first is None else self.first
        last = total if self.first is None or self.last is None else self.last
        if first >= total:
            headers = [(b"Content-Range", b"bytes */%d" % total), (b"Content-Length", b"0")]
            return Response(416, headers, None)
        last = min(last, end if end == total - 1 else end - self.margin)
        if start > max(0, first - self.margin) or last < first:
            raise unexpected_part()
        size = last - first + 1
        headers = without(response.headers, (b"content-range", b"content-length"))
        headers.append((b"Content-Range", b"bytes %d-%d/%d" % (first, last, total)))
        headers.append((b"Content-Length", b"%d" % size))
        return Response(206, headers, _Slice(response.body, first - start, size), response.reason)


def unexpected_part() -> BrokerError:
    return BrokerError(502, "the server sent a part that cannot be checked for secrets")


class _Slice:
    """Cuts the margins of a widened range off a body."""

    def __init__(self, body: Body, skip: int, size: int) -> None:
        self.trailers: Headers = []
        self._body = body
        self._start = skip
        self._end = skip + size

    async def read(self) -> bytes:
        while data := await self._body.read():
            kept = data[max(0, self._start) : max(0, self._end)]
            self._start -= len(data)
            self._end -= len(data)
            if kept:
                return kept
        return b""
