"""Reading the frames of one response."""

from pinfold.model.frames import HEADER
from pinfold.model.units import MIB
from pinfold.sdk.transport.api import not_pinfold
from pinfold.sdk.transport.backends.contract import LinkError, Response

MAX_FRAME_BYTES = 16 * MIB


class FrameReader:
    def __init__(self, response: Response) -> None:
        self._response = response
        self._unread = memoryview(b"")

    async def next(self) -> tuple[int, int, bytes]:
        """A kind, a cursor and a payload. A stream says when it is over, so any end is a cut."""
        kind, cursor, length = HEADER.unpack(await self._read(HEADER.size))
        if length > MAX_FRAME_BYTES:
            raise not_pinfold()
        return kind, cursor, await self._read(length)

    async def finish(self) -> None:
        """Read past the last frame, so that the connection can be used again."""
        try:
            await self._response.receive_some()
        except LinkError:
            pass
        finally:
            await self.close()

    async def close(self) -> None:
        await self._response.close()

    async def _read(self, size: int) -> bytes:
        pieces = []
        while size > len(self._unread):
            pieces.append(self._unread)
            size -= len(self._unread)
            self._unread = memoryview(await self._response.receive_some())
            if not self._unread:
                raise LinkError("the stream ended early")
        pieces.append(self._unread[:size])
        self._unread = self._unread[size:]
        return b"".join(pieces)
