"""Carries the two byte streams of a command: frames of output from the server, and its stdin."""

from pinfold.model.errors import NotFoundError, PinfoldError, SandboxStoppedError
from pinfold.model.protocol.frames import HEADER
from pinfold.model.units import MIB
from pinfold.sdk.content import Content, reader
from pinfold.sdk.transport.api import Api, Call, Upload, bad_response
from pinfold.sdk.transport.backends.contract import Response, TransportError

MAX_FRAME_BYTES = 16 * MIB
_BYTES = "application/octet-stream"
_MAX_WRITE_BYTES = MIB


class FrameReader:
    """Splits the body of one response into frames."""

    def __init__(self, response: Response) -> None:
        self._response = response
        self._unread = memoryview(b"")

    async def next(self) -> tuple[int, int, bytes]:
        """Read a frame's kind, cursor and payload. The last frame is marked, so EOF is an error."""
        kind, cursor, length = HEADER.unpack(await self._read(HEADER.size))
        if length > MAX_FRAME_BYTES:
            raise bad_response()
        return kind, cursor, await self._read(length)

    async def finish(self) -> None:
        """Read past the last frame, so that the connection can be used again."""
        try:
            await self._response.receive_some()
        except TransportError:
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
                raise TransportError("the stream ended early")
        pieces.append(self._unread[:size])
        self._unread = self._unread[size:]
        return b"".join(pieces)


class StdinWriter:
    """Writes to a command's stdin. Each write names its offset, so a repeated one is harmless."""

    def __init__(self, api: Api, path: str) -> None:
        self._api = api
        self._path = path
        self._offset = 0
        self.pipe_closed = False
        """Whether a write failed because the command takes no more input."""

    async def seek_end(self) -> None:
        """Move the write offset to the end of what any client has written so far."""
        self._offset = await self._post(b"", None)

    async def write(self, source: Content) -> None:
        read = reader(self._api.backend, source)
        while (piece := await read()) is not None:
            start = self._offset
            while data := piece[self._offset - start : self._offset - start + _MAX_WRITE_BYTES]:
                # A restarted server reports offset 0 until the sandbox reconnects to it.
                self._offset = max(self._offset, await self._post(data, self._offset))

    async def close(self) -> None:
        await self._post(b"", self._offset, close=True)

    async def _post(self, data: bytes, offset: int | None, *, close: bool = False) -> int:
        """Send `data`, and return the total bytes written to stdin. A full pipe takes only part."""
        query, body = {"offset": offset, "close": close}, Upload(_BYTES, lambda: data)
        try:
            answer = await self._api.json(Call("POST", self._path, query, body, idempotent=True))
        except PinfoldError as error:
            gone = isinstance(error, NotFoundError | SandboxStoppedError)
            self.pipe_closed = gone or error.code == "command_stdin_unavailable"
            if self.pipe_closed or "bytesWritten" not in error.details:
                raise
            if not data:
                return await self._post(data, offset, close=close)
            answer = error.details
        return int(answer["bytesWritten"])
