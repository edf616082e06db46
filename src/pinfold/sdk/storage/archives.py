"""Moves an archive between the server and a local file, in constant memory."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias

from pinfold.model.errors import UnavailableError
from pinfold.model.io.durable import replacing
from pinfold.model.units import KIB
from pinfold.sdk.content import can_rewind, require_replaceable
from pinfold.sdk.transport.api import Api, Call, Upload
from pinfold.sdk.values import Json, StrPath

Archive: TypeAlias = StrPath | IO[bytes]

_PIECE_BYTES = 512 * KIB


async def receive_archive(api: Api, call: Call, destination: Archive) -> None:
    """Write the answer to `call` to an open file, or durably to a private file at a path."""
    await api.save(await api.open(call), partial(_save, destination=destination))


def _save(receive: Callable[[], bytes], destination: Archive) -> None:
    if isinstance(destination, str | os.PathLike):
        require_replaceable(path := Path(destination))
        with replacing(path) as file:
            _copy(receive, file)
    else:
        _copy(receive, destination)


def _copy(receive: Callable[[], bytes], destination: IO[bytes]) -> None:
    while piece := receive():
        while piece:  # An unbuffered file may take only a part.
            written: int | None = destination.write(piece)
            if written is None:
                raise BlockingIOError(errno.EAGAIN, "write() did not say how much it took")
            piece = piece[written:]
    destination.flush()


async def open_archive(api: Api, archive: Archive) -> AbstractContextManager[IO[bytes]]:
    """Open a path for a `with` block. A caller's own file is left open after the block."""
    if isinstance(archive, str | os.PathLike):
        return await api.backend.offload(lambda: open(archive, "rb"))
    return nullcontext(archive)


async def send_archive(api: Api, path: str, source: Archive) -> Json:
    """Upload an archive to the route `path`, and return the answer.

    A file is read again for each attempt. A pipe gets one attempt and is sent as it comes, since an
    archive may be too large to copy to a temporary file.
    """
    with await open_archive(api, source) as file:
        start = file.tell() if can_rewind(file) else None
        begun = False

        def pieces() -> Iterator[bytes]:
            nonlocal begun
            if start is not None:
                file.seek(start)
            elif begun:
                raise UnavailableError(
                    "The server could not take the archive just now, and a stream cannot be read "
                    "twice. Nothing was imported: try again."
                )
            begun = True
            while piece := file.read(_PIECE_BYTES):
                yield piece

        body = Upload("application/x-tar", pieces)
        return await api.json(Call("POST", path, body=body, timeout=None))
