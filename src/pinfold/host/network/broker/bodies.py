"""Response bodies that are decoded and masked as they are read."""

import asyncio
import zlib

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.messages import Body, BrokerError, Headers
from pinfold.host.network.broker.redaction import Redactor, Secrets
from pinfold.host.network.broker.wire import Pace

_PIECE = 64 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_GRPC_PREFIX = 5


class InflatedBody:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._input = b""
        self._midway = False
        self._allowance = limits.FREE_EXPANSION
        self._pace = Pace()

    @property
    def trailers(self) -> Headers:
        return self._body.trailers

    async def read(self) -> bytes:
        while True:
            await self._pace.breathe()
            if data := self._inflate():
                return data
            if not self._input:
                self._input = await self._body.read()
                self._allowance += len(self._input) * limits.EXPANSION_RATIO
                if not self._input and self._midway:
                    raise BrokerError(502, "the server's compressed response is cut short")
                if not self._input:
                    return b""

    def _inflate(self) -> bytes:
        self._midway |= bool(self._input)
        try:
            data = self._inflater.decompress(self._input, _PIECE)
        except zlib.error:
            raise BrokerError(502, "the server's compressed response is corrupt") from None
        self._input = self._inflater.unconsumed_tail
        if self._inflater.eof:  # Another gzip member may follow.
            self._input, self._midway = self._inflater.unused_data, False
            self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._allowance -= len(data)
        if self._allowance < 0:
            raise BrokerError(502, "the server's compressed response expands too much")
        return data


class MaskedBody:
    """A `live` body is one whose reader may be waiting for its last bytes while it pauses."""

    def __init__(self, body: Body, secrets: Secrets, *, live: bool) -> None:
        self._body = body
        self._secrets = secrets
        self._redactor = Redactor(secrets)
        self._live = live

    @property
    def trailers(self) -> Headers:
        return self._secrets.mask_headers(self._body.trailers)

    async def read(self) -> bytes:
        while True:
            data = None
            if self._live and self._redactor.holding:
                data = await self._read_soon()
                if data is None and (released := self._redactor.relent()):
                    return released
            if data is None:
                data = await self._body.read()
            if not data:
                return self._redactor.finish()
            if released := self._redactor.feed(data):
                return released

    async def _read_soon(self) -> bytes | None:
        # In steps, so that a busy event loop cannot pass for a pause of the server's.
        for _ in range(4):
            try:
                async with asyncio.timeout(limits.HOLD_TIME / 4):
                    return await self._body.read()
            except TimeoutError:
                continue
        return None


class MaskedGrpcBody:
    """Passes each message on as soon as it is whole, since the client may have to answer it."""

    def __init__(self, body: Body, secrets: Secrets) -> None:
        self._body = body
        self._secrets = secrets
        self._redactor = Redactor(secrets)
        self._input = bytearray()
        self._left = 0
        self._pace = Pace()

    @property
    def trailers(self) -> Headers:
        return self._secrets.mask_headers(self._body.trailers)

    async def read(self) -> bytes:
        while True:
            await self._pace.breathe()
            if released := self._advance():
                return released
            if len(self._input) < (1 if self._left else _GRPC_PREFIX):
                data = await self._body.read()
                if not data and (self._input or self._left):
                    raise BrokerError(502, "the server's gRPC message is cut short")
                if not data:
                    return b""
                self._input += data

    def _advance(self) -> bytes:
        if not self._left:
            if len(self._input) < _GRPC_PREFIX:
                return b""
            if self._input[0] & 1:
                raise BrokerError(502, "a compressed gRPC message cannot be checked for secrets")
            self._left = _GRPC_PREFIX + int.from_bytes(self._input[1:_GRPC_PREFIX])
        data = bytes(self._input[: self._left])
        del self._input[: len(data)]
        self._left -= len(data)
        released = self._redactor.feed(data)
        # If more has come already, the boundary may be a forged one in the middle of a secret.
        paused_between_messages = not self._left and not self._input
        return released + self._redactor.finish() if paused_between_messages else released
