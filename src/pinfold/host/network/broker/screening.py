"""Asks for a response that can be searched for secrets, and passes on no other kind."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from pinfold.host.network.broker.bodies import InflatedBody, MaskedBody, MaskedGrpcBody
from pinfold.host.network.broker.messages import (
    Body,
    BrokerError,
    Handler,
    Request,
    Response,
    Tunnel,
    tokens,
    values,
    without,
)
from pinfold.host.network.broker.ranges import ByteRange, unexpected_part
from pinfold.host.network.broker.redaction import Secrets
from pinfold.host.network.broker.websocket import MaskedFrames

_DISGUISES = frozenset(
    b"a-im accept-charset accept-encoding connect-accept-encoding grpc-accept-encoding range "
    b"request-range sec-websocket-extensions".split()
)
_ACCEPTS_GZIP = re.compile(rb"gzip(?!\s*;\s*q=0(?:\.0*)?$)")
_GRPC = re.compile(rb"application/(?:grpc(?:-web)?(?:[+;].*)?|connect\+.*)")
_DECODABLE = ([b"gzip"], [b"x-gzip"], [b"deflate"])


@asynccontextmanager
async def screened(send: Handler, request: Request, secrets: Secrets) -> AsyncIterator[Response]:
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


def _masked(response: Response, secrets: Secrets) -> Response:
    headers, body, tunnel = response.headers, response.body, response.tunnel
    if codings := _codings(response):
        if body and codings not in _DECODABLE:
            raise BrokerError(502, "the response's Content-Encoding cannot be checked for secrets")
        # Even for HEAD: the compressed length of a guess beside a secret shows how good it is.
        headers = without(headers, (b"content-encoding", b"content-length"))
        body = body and InflatedBody(body)
    if tunnel:
        if values(headers, b"sec-websocket-extensions"):
            raise BrokerError(502, "a WebSocket extension cannot be checked for secrets")
        tunnel = Tunnel(MaskedFrames(tunnel.read, secrets).read, tunnel.wire)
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
    """Some APIs also answer 206 for a page of whole records, which splits no secret."""
    ranges = b"".join(tokens(response.headers, b"content-range"))
    return response.status == 206 and (not ranges or ranges.startswith(b"bytes"))
