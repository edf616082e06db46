"""Writing to a command's stdin. Each write names its offset, so a repeated one is harmless."""

from pinfold.model.errors import NotFoundError, PinfoldError, SandboxStoppedError
from pinfold.model.units import MIB
from pinfold.sdk.content import Content, reader
from pinfold.sdk.transport.api import Api, Call, Upload

_BYTES = "application/octet-stream"
_MAX_WRITE_BYTES = MIB


def _is_closed_pipe(error: PinfoldError) -> bool:
    gone = isinstance(error, NotFoundError | SandboxStoppedError)
    return gone or error.code == "command_stdin_unavailable"


class StdinWriter:
    def __init__(self, api: Api, path: str) -> None:
        self._api = api
        self._path = path
        self._offset = 0
        self.pipe_closed = False
        """Whether a write failed because the command takes no more input."""

    async def seek_end(self) -> None:
        """Continue after whatever has been written already, by anyone."""
        self._offset = await self._post(b"", None)

    async def write(self, source: Content) -> None:
        read = reader(self._api.backend, source)
        while (piece := await read()) is not None:
            start = self._offset
            while data := piece[self._offset - start : self._offset - start + _MAX_WRITE_BYTES]:
                # A restarted server that has yet to hear from the sandbox counts from 0.
                self._offset = max(self._offset, await self._post(data, self._offset))

    async def close(self) -> None:
        await self._post(b"", self._offset, close=True)

    async def _post(self, data: bytes, offset: int | None, *, close: bool = False) -> int:
        """The count of bytes that the command has been given, which a full pipe leaves short."""
        query, body = {"offset": offset, "close": close}, Upload(_BYTES, lambda: data)
        try:
            answer = await self._api.json(Call("POST", self._path, query, body, idempotent=True))
        except PinfoldError as error:
            self.pipe_closed = _is_closed_pipe(error)
            if self.pipe_closed or "bytesWritten" not in error.details:
                raise
            if not data:
                return await self._post(data, offset, close=close)
            answer = error.details
        return int(answer["bytesWritten"])
