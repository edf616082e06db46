"""This module finds secrets in streams, however they are cut up, and masks them with asterisks.

A mask is as long as its secret, so lengths, ranges and frames stay valid.
"""

import asyncio
import base64
import json
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from urllib.parse import quote_from_bytes

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.messages import Body, BrokerError, Headers
from pinfold.host.network.broker.wire import TimeSlice, cut_front
from pinfold.model.egress.policy import Rule

_PRINTABLE = b"\t" + bytes(range(0x20, 0x7F))
_PUBLIC_HEADERS = frozenset(
    ["accept", "accept-language", "cache-control", "content-type", "host", "origin", "user-agent"]
)
_PLACEHOLDER_PASSWORDS = (b"x-oauth-basic", b"api_token")
_TOKEN_AS_USER = 20
"""A Basic user name this long is taken for a token."""


class Secrets:
    """Holds and masks the strings that must never reach the sandbox."""

    def __init__(self, literals: Iterable[bytes]) -> None:
        self.literals = {item for item in literals if len(item) >= limits.SHORTEST_SECRET}
        self.reach = max(map(len, self.literals), default=1) - 1
        """How far a secret can extend past any one of its bytes."""
        self.alphabet = bytes(set(_PRINTABLE).union(*self.literals))

    def __bool__(self) -> bool:
        return bool(self.literals)

    def mask(self, data: bytes) -> bytes:
        return _mask(data, data, self.literals)

    def mask_headers(self, headers: Headers) -> Headers:
        # A name may have been through a change of case, as all are in HTTP/2.
        lowered = [literal.lower() for literal in self.literals]
        return [(_mask(name, name.lower(), lowered), self.mask(value)) for name, value in headers]

    def begun(self, data: bytes) -> int:
        """Return the length of the longest suffix of `data` that is a prefix of a secret."""
        for start in range(max(0, len(data) - self.reach), len(data)):
            tail = data[start:]
            if any(len(item) > len(tail) and item.startswith(tail) for item in self.literals):
                return len(tail)
        return 0


class Redactor:
    """Masks the secrets in one stream of bytes.

    It holds back any final run of text that is shorter than a secret, not just a true prefix.
    Otherwise a client that gets a guess echoed would see, from where the pieces break, whether
    the guess begins a secret, and so learn it a byte at a time. A line break ends the run, so
    server-sent events and JSON lines never wait.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = b""
        self._held_masked = b""

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def feed(self, data: bytes) -> bytes:
        """Take the next bytes, and return what is now safe to pass on."""
        window = self._held + data
        masked = self._secrets.mask(window)
        if self._held_masked != self._held:  # The rest of a partly released secret.
            start = bytes(
                before if before != raw else now
                for raw, before, now in zip(self._held, self._held_masked, masked, strict=False)
            )
            masked = start + masked[len(start) :]
        tail = window[max(0, len(window) - self._secrets.reach) :]
        self._held, self._held_masked = window, masked
        return self._release(keep=len(tail) - len(tail.rstrip(self._secrets.alphabet)))

    def release_on_pause(self) -> bytes:
        """Return the held bytes, except any that begin a secret. Call it when the stream pauses."""
        return self._release(keep=self._secrets.begun(self._held))

    def finish(self) -> bytes:
        """Release everything at the end of a body or message, which no secret can cross."""
        return self._release(keep=0)

    def _release(self, *, keep: int) -> bytes:
        cut = len(self._held) - keep
        released = self._held_masked[:cut]
        self._held, self._held_masked = self._held[cut:], self._held_masked[cut:]
        return released


def secrets_of(rules: Sequence[Rule]) -> Secrets:
    """Collect every rule's secrets, since a server may show later what it was sent earlier."""
    return Secrets(
        spelling
        for rule in rules
        for name, value in (rule.headers or {}).items()
        if name.lower() not in _PUBLIC_HEADERS and not name.lower().endswith("-version")
        for part in _parts(name.lower(), value.strip().encode())
        if len(part) >= limits.SHORTEST_SECRET
        for spelling in _spellings(part)
    )


def _parts(name: str, value: bytes) -> Iterator[bytes]:
    yield value
    if name == "cookie":
        yield from (pair.partition(b"=")[2].strip(b' "') for pair in value.split(b";"))
        return
    scheme, _, credential = value.partition(b" ")
    yield (credential := credential.strip())
    if scheme.lower() == b"basic":
        try:
            decoded = base64.b64decode(credential + b"==")
        except ValueError:
            return
        user, _, password = decoded.partition(b":")
        yield from (credential.rstrip(b"="), decoded)
        placeholder = password in _PLACEHOLDER_PASSWORDS
        if not placeholder:
            yield password
        if placeholder or len(password) < limits.SHORTEST_SECRET or len(user) >= _TOKEN_AS_USER:
            yield user


def _spellings(secret: bytes) -> set[bytes]:
    """Return a secret as it is, and as it would stand in a URL or a JSON string."""
    in_json = json.dumps(secret.decode(errors="replace"))[1:-1].encode()
    in_url = quote_from_bytes(secret, safe="").encode()
    return {secret, in_url, in_json, in_json.replace(b"/", b"\\/")}


def _mask(data: bytes, searched: bytes, literals: Iterable[bytes]) -> bytes:
    """Mask `data` wherever `searched` has a secret. `searched` is unchanged, so overlaps match."""
    masked = None
    for literal in literals:
        at = searched.find(literal)
        while at >= 0:
            masked = masked or bytearray(data)
            masked[at : at + len(literal)] = b"*" * len(literal)
            at = searched.find(literal, at + 1)
    return data if masked is None else bytes(masked)


_PIECE = 64 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_GRPC_PREFIX = 5


class InflatedBody:
    """Decompresses a gzip or zlib body so that it can be searched, and stops a bomb."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._input = b""
        self._midway = False
        self._may_expand = limits.FREE_EXPANSION
        self._time_slice = TimeSlice()

    @property
    def trailers(self) -> Headers:
        return self._body.trailers

    async def read(self) -> bytes:
        while True:
            await self._time_slice.yield_if_spent()
            if data := self._inflate():
                return data
            if not self._input:
                self._input = await self._body.read()
                self._may_expand += len(self._input) * limits.EXPANSION_RATIO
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
        self._may_expand -= len(data)
        if self._may_expand < 0:
            raise BrokerError(502, "the server's compressed response expands too much")
        return data


class MaskedBody:
    """Masks the secrets in a body. If `live`, a pause releases bytes that the reader may need."""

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
                if data is None and (released := self._redactor.release_on_pause()):
                    return released
            if data is None:
                data = await self._body.read()
            if not data:
                return self._redactor.finish()
            if released := self._redactor.feed(data):
                return released

    async def _read_soon(self) -> bytes | None:
        # The wait is in steps, so that a busy event loop cannot pass for a pause of the server's.
        for _ in range(4):
            try:
                async with asyncio.timeout(limits.HOLD_TIME / 4):
                    return await self._body.read()
            except TimeoutError:
                continue
        return None


class MaskedGrpcBody(MaskedBody):
    """Masks gRPC, passing each message on once it is whole: the client may have to answer."""

    def __init__(self, body: Body, secrets: Secrets) -> None:
        super().__init__(body, secrets, live=True)
        self._input = bytearray()
        self._left = 0
        self._time_slice = TimeSlice()

    async def read(self) -> bytes:
        while True:
            await self._time_slice.yield_if_spent()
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
        data = cut_front(self._input, self._left)
        self._left -= len(data)
        released = self._redactor.feed(data)
        # If more has come already, the boundary may be a forged one in the middle of a secret.
        paused_between_messages = not self._left and not self._input
        return released + self._redactor.finish() if paused_between_messages else released


_FINAL, _EXTENSION_BITS, _CONTROL, _MASKED = 0x80, 0x70, 0x08, 0x80
_LENGTH_BYTES = {126: 2, 127: 8}


class MaskedFrames:
    """Masks secrets in a server's WebSocket frames.

    Each fragment's last bytes are moved into the next fragment, in case a secret spans the two.
    """

    def __init__(self, read: Callable[[], Awaitable[bytes]], secrets: Secrets) -> None:
        self._read = read
        self._secrets = secrets
        self._redactor = Redactor(secrets)
        self._time_slice = TimeSlice()
        self._input = bytearray()
        self._cleared = bytearray()
        self._final = False
        self._to_read = 0
        self._to_write = 0
        self._carried = 0

    async def read(self) -> bytes:
        """Return the next masked bytes, or b"" at the end."""
        try:
            while True:
                await self._time_slice.yield_if_spent()
                data = await (self._continue_frame() if self._to_read else self._begin_frame())
                if data:
                    return data
        except EOFError:
            return b""

    async def _begin_frame(self) -> bytes:
        flags, size = await self._take(2)
        if flags & _EXTENSION_BITS or size & _MASKED or (flags & _CONTROL and size > 125):
            raise BrokerError(502, "a WebSocket frame cannot be checked for secrets")
        if size in _LENGTH_BYTES:
            size = int.from_bytes(await self._take(_LENGTH_BYTES[size]))
        if flags & _CONTROL:
            return _header(flags, size) + self._secrets.mask(await self._take(size))
        self._final = bool(flags & _FINAL)
        total = self._carried + size
        if total >= 1 << 63:
            raise BrokerError(502, "a WebSocket frame is too large")
        self._carried = 0 if self._final else min(total, self._secrets.reach)
        self._to_read, self._to_write = size, total - self._carried
        return _header(flags, self._to_write) + self._payload()

    async def _continue_frame(self) -> bytes:
        await self._fill(1)
        return self._payload()

    def _payload(self) -> bytes:
        data = cut_front(self._input, self._to_read)
        self._to_read -= len(data)
        self._cleared += self._redactor.feed(data)
        if self._final and not self._to_read:
            self._cleared += self._redactor.finish()
        released = cut_front(self._cleared, self._to_write)
        self._to_write -= len(released)
        return released

    async def _take(self, size: int) -> bytes:
        await self._fill(size)
        return cut_front(self._input, size)

    async def _fill(self, size: int) -> None:
        while len(self._input) < size:
            if not (data := await self._read()):
                raise EOFError
            self._input += data


def _header(flags: int, size: int) -> bytes:
    if size < 126:
        return bytes((flags, size))
    code = 126 if size < 1 << 16 else 127
    return bytes((flags, code)) + size.to_bytes(_LENGTH_BYTES[code])
