"""Masks secrets in the frames that a WebSocket server sends."""

from collections.abc import Awaitable, Callable

from pinfold.host.network.broker.messages import BrokerError
from pinfold.host.network.broker.redaction import Redactor, Secrets
from pinfold.host.network.broker.wire import Pace

_FINAL, _EXTENSION_BITS, _CONTROL, _MASKED = 0x80, 0x70, 0x08, 0x80
_LENGTH_BYTES = {126: 2, 127: 8}


class MaskedFrames:
    """Frames stay as they are, except that a fragment hands its last bytes on to the next."""

    def __init__(self, read: Callable[[], Awaitable[bytes]], secrets: Secrets) -> None:
        self._read = read
        self._secrets = secrets
        self._redactor = Redactor(secrets)
        self._pace = Pace()
        self._input = bytearray()
        self._cleared = bytearray()
        self._final = False
        self._to_read = 0
        self._to_write = 0
        self._carried = 0

    async def read(self) -> bytes:
        """Nothing at the end."""
        try:
            while True:
                await self._pace.breathe()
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
        data = _cut(self._input, self._to_read)
        self._to_read -= len(data)
        self._cleared += self._redactor.feed(data)
        if self._final and not self._to_read:
            self._cleared += self._redactor.finish()
        released = _cut(self._cleared, self._to_write)
        self._to_write -= len(released)
        return released

    async def _take(self, size: int) -> bytes:
        await self._fill(size)
        return _cut(self._input, size)

    async def _fill(self, size: int) -> None:
        while len(self._input) < size:
            if not (data := await self._read()):
                raise EOFError
            self._input += data


def _cut(buffer: bytearray, most: int) -> bytes:
    data = bytes(buffer[:most])
    del buffer[: len(data)]
    return data


def _header(flags: int, size: int) -> bytes:
    if size < 126:
        return bytes((flags, size))
    code = 126 if size < 1 << 16 else 127
    return bytes((flags, code)) + size.to_bytes(_LENGTH_BYTES[code])
