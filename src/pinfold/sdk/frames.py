"""Reading the frames of one response."""

from pinfold.model.frames import HEADER
from pinfold.model.units import MIB
from pinfold.sdk.api import not_pinfold
from pinfold.sdk.backends.contract import LinkError, Response

MAX_FRAME_BYTES = 16 * MIB


class FrameReader:
    def __init__(self, response: Response) -> None:
        self._response = response
        self._buffer = bytearray()

    async def next(self) -> tuple[int, int, bytes]:
        """A kind, a cursor and a payload. A stream says when it is over, so any end is a cut."""
        await self._fill(HEADER.size)
        kind, cursor, length = HEADER.unpack_from(self._buffer)
        if length > MAX_FRAME_BYTES:
            raise not_pinfold()
        end = HEADER.size + length
        await self._fill(end)
        with memoryview(self._buffer) as view:
            payload = bytes(view[HEADER.size : end])
        del self._buffer[:end]
        return kind, cursor, payload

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

    async def _fill(self, size: int) -> None:
        while len(self._buffer) < size:
            if not (chunk := await self._response.receive_some()):
                raise LinkError("the stream ended early")
            self._buffer += chunk
