"""Reads what callers hand in as stdin or as a file's content, and checks where a file may go."""

import io
import os
import stat
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias, cast

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MIB
from pinfold.sdk.transport.backends.contract import Backend

Content: TypeAlias = (
    bytes | str | IO[bytes] | IO[str] | Iterable[bytes | str] | AsyncIterable[bytes | str]
)
"""Content is data for stdin or a file. Text is sent as UTF-8. Async iterables are async-only."""

_WHOLE = (bytes, bytearray, memoryview, str)
_READ_BYTES = MIB


def _as_bytes(piece: object) -> bytes:
    if not isinstance(piece, _WHOLE):
        raise TypeError(f"Expected bytes or str, not {type(piece).__name__}.")
    return piece.encode() if isinstance(piece, str) else bytes(piece)


def reader(backend: Backend, source: Content) -> Callable[[], Awaitable[bytes | None]]:
    """Return a function that gives each piece of `source` as soon as there is one, then None."""
    fetch: Callable[[], Awaitable[object]]
    if isinstance(source, _WHOLE):
        fetch = partial(_next_at_hand, iter([source]))
    elif isinstance(source, AsyncIterable):
        fetch = partial(backend.next_of, aiter(source))
    else:
        pieces = _pieces(source)
        fetch = partial(backend.offload, lambda: next(pieces, None))

    async def read() -> bytes | None:
        piece = await fetch()
        return None if piece is None else _as_bytes(piece)

    return read


@asynccontextmanager
async def rewindable(backend: Backend, source: Content) -> AsyncIterator[IO[bytes]]:
    """Yield `source` as a seekable file, first copying it to a temporary file if need be."""
    if isinstance(source, _WHOLE):
        yield io.BytesIO(_as_bytes(source))
    elif isinstance(source, io.IOBase) and can_rewind(source):
        yield cast(IO[bytes], source)
    else:
        import tempfile  # Slow to import, and seldom needed.

        read = reader(backend, source)
        with tempfile.TemporaryFile() as spool:
            while (piece := await read()) is not None:
                await backend.offload(partial(spool.write, piece))
            spool.seek(0)
            yield spool


def can_rewind(source: object) -> bool:
    """Tell whether `source` is a file that will give the same bytes after a seek."""
    if isinstance(raw := getattr(source, "raw", source), io.FileIO):
        status = os.fstat(raw.fileno())
        return stat.S_ISREG(status.st_mode) and status.st_size > 0  # Files in /proc claim 0.
    return isinstance(source, io.BytesIO)


def require_replaceable(destination: Path) -> None:
    """Refuse to save over anything but a regular file.

    A rename would replace /dev/null or /dev/stdout, and a sandbox may have planted a symlink.
    """
    if os.path.lexists(destination) and not stat.S_ISREG(destination.lstat().st_mode):
        raise InvalidRequestError(f"{destination} exists and is not a regular file.")


async def _next_at_hand(pieces: Iterator[object]) -> object:
    return next(pieces, None)


def _pieces(source: Iterable[object]) -> Iterator[object]:
    # Iterating over a file gives lines of any length, and `read` on a pipe waits to fill up.
    read = getattr(source, "read1", None) or getattr(source, "read", None)
    if read is None:
        yield from source
    else:
        while piece := read(_READ_BYTES):
            yield piece
