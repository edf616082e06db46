"""Moving the archive of a drive or a snapshot between the server and a file, in flat memory."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias

from pinfold.model.errors import UnavailableError
from pinfold.model.units import KIB
from pinfold.sdk.content import can_rewind
from pinfold.sdk.transport.api import Api, Call, Upload, connection_lost
from pinfold.sdk.transport.backends.contract import LinkError
from pinfold.sdk.values import Json, StrPath

Archive: TypeAlias = StrPath | IO[bytes]

_PIECE_BYTES = 512 * KIB


async def receive_archive(api: Api, call: Call, destination: Archive) -> None:
    from pinfold.sdk.files.unpacking import save_durably  # tarfile would slow every start-up.

    if isinstance(destination, str | os.PathLike):
        save = partial(save_durably, destination=Path(destination))
    else:
        save = partial(_copy, destination=destination)
    response = await api.open(call)
    try:
        await api.backend.consume(response, save)
    except LinkError as error:
        raise connection_lost(error) from error
    finally:
        await response.close()


def _copy(receive: Callable[[], bytes], destination: IO[bytes]) -> None:
    while piece := receive():
        while piece:  # An unbuffered file may take only a part.
            written: int | None = destination.write(piece)
            if written is None:
                raise BlockingIOError(errno.EAGAIN, "write() did not say how much it took")
            piece = piece[written:]
    destination.flush()


async def send_archive(api: Api, path: str, source: Archive) -> Json:
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            local = Path(source)
            file: IO[bytes] = await api.backend.offload(lambda: local.open("rb"))
            stack.enter_context(file)
        else:
            file = source
        body = Upload("application/x-tar", _Sender(file).pieces)
        return await api.json(Call("POST", path, body=body, timeout=None))


class _Sender:
    """A pipe is sent as it comes: an archive may be larger than any room there is to spool it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._start = file.tell() if can_rewind(file) else None
        self._begun = False

    def pieces(self) -> Iterator[bytes]:
        if self._start is not None:
            self._file.seek(self._start)
        elif self._begun:
            raise UnavailableError(
                "The server could not take the archive just now, and a stream cannot be read "
                "twice. Nothing was imported: try again."
            )
        self._begun = True
        while piece := self._file.read(_PIECE_BYTES):
            yield piece
