"""Carries the two byte streams of a command: frames of output from the server, and its stdin."""

from pinfold.model.errors import (
    NotFoundError,
    PinfoldError,
    SandboxPausedError,
    SandboxStoppedError,
)
from pinfold.model.protocol.frames import HEADER, FrameKind
from pinfold.model.units import KIB, MIB
from pinfold.sdk.content import Content, reader
from pinfold.sdk.transport.api import Api, Call, Upload, bad_response
from pinfold.sdk.transport.backends.contract import Response, TransportError

MAX_FRAME_BYTES = 16 * MIB
_LONG_FRAME_BYTES = 64 * KIB
_BYTES = "application/octet-stream"
_MAX_WRITE_BYTES = MIB


class FrameReader:
    """Splits the body of one response into frames."""

    def __init__(self, response: Response) -> None:
        self._response = response
        self._received, self._used = b"", 0
        self._kind = self._cursor = self._left = 0
        """The kind and the cursor of the current frame, and the unread bytes of its payload."""

    async def next(self) -> tuple[int, int, bytes]:
        """Read a frame's kind, cursor and payload. The last frame is marked, so EOF is an error.

        A long frame of output is given as several, so that each part counts as soon as it arrives.
        """
        if not self._left:
            self._kind, self._cursor, length = HEADER.unpack(await self._read(HEADER.size))
            if length > MAX_FRAME_BYTES:
                raise bad_response()
            if length < _LONG_FRAME_BYTES or self._kind not in (FrameKind.STDOUT, FrameKind.STDERR):
                return self._kind, self._cursor, await self._read(length)
            self._left = length
        piece = await self._read_some(self._left)
        self._left -= len(piece)
        return self._kind, self._cursor - self._left, piece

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
        while size:
            pieces.append(piece := await self._read_some(size))
            size -= len(piece)
        return b"".join(pieces)

    async def _read_some(self, most: int) -> bytes:
        if self._used == len(self._received):
            self._received, self._used = await self._response.receive_some(), 0
            if not self._received:
                raise TransportError("the stream ended early")
        piece = self._received[self._used : self._used + most]
        self._used += len(piece)
        return piece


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
        except SandboxPausedError:
            return await self._post(data, offset, close=close)
        except PinfoldError as error:
            gone = isinstance(error, NotFoundError | SandboxStoppedError)
            self.pipe_closed = gone or error.code == "command_stdin_unavailable"
            if self.pipe_closed or "bytesWritten" not in error.details:
                raise
            if not data:
                return await self._post(data, offset, close=close)
            answer = error.details
        return int(answer["bytesWritten"])
