"""Writing to a command's stdin. Each write names its offset, so a repeated one is harmless."""

import base64

from pinfold.model.errors import NotFoundError, PinfoldError, SandboxStoppedError
from pinfold.model.units import KIB
from pinfold.sdk.api import Api, Call
from pinfold.sdk.sources import Source, reader
from pinfold.sdk.values import Json

_MAX_WRITE_BYTES = 512 * KIB


def _is_closed_pipe(error: PinfoldError) -> bool:
    gone = isinstance(error, NotFoundError | SandboxStoppedError)
    return gone or error.code == "command_stdin_unavailable"


class StdinWriter:
    def __init__(self, api: Api, command_path: str) -> None:
        self._api = api
        self._path = f"{command_path}/stdin"
        self._offset = 0
        self.pipe_closed = False
        """Whether a write failed because the command takes no more input."""

    async def seek_end(self) -> None:
        """Continue after whatever has been written already, by anyone."""
        self._offset = await self._post({})

    async def write(self, source: Source) -> None:
        read = reader(self._api.backend, source)
        while (piece := await read()) is not None:
            start, view = self._offset, memoryview(piece)
            while rest := view[self._offset - start :][:_MAX_WRITE_BYTES]:
                data = base64.b64encode(rest).decode()
                self._offset = await self._post({"data": data, "offset": self._offset})

    async def close(self) -> None:
        await self._post({"close": True, "offset": self._offset})

    async def _post(self, body: Json) -> int:
        """The count of bytes that the command has been given, which a full pipe leaves short."""
        try:
            answer = await self._api.json(Call("POST", self._path, body=body, idempotent=True))
        except PinfoldError as error:
            self.pipe_closed = _is_closed_pipe(error)
            if self.pipe_closed or "bytesWritten" not in error.details:
                raise
            if "data" not in body:
                return await self._post(body)
            answer = error.details
        return int(answer["bytesWritten"])
