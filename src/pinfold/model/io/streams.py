"""Reads exact amounts from a stream of chunks, joins small chunks, and names ranges of files."""

import os
from collections.abc import AsyncIterable, AsyncIterator


class FileRange:
    """A file range stands for bytes in an open file, so that they can be sent without a copy."""

    def __init__(self, fd: int, offset: int, size: int) -> None:
        self.fd, self.offset, self.size = fd, offset, size

    def __len__(self) -> int:
        return self.size

    def read(self, *, skip: int = 0) -> bytes:
        """Return the bytes after the first `skip`. Raises EOFError if the file has fewer."""
        data = os.pread(self.fd, self.size - skip, self.offset + skip)
        if len(data) < self.size - skip:
            raise EOFError
        return data


class ChunkReader:
    """Reads any number of bytes from an asynchronous stream of chunks."""

    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        self._chunks = aiter(chunks)
        self._chunk = b""
        self._used = 0

    @property
    def has_buffered(self) -> bool:
        """Whether some bytes can be read without waiting."""
        return self._used < len(self._chunk)

    async def read_some(self, most: int) -> bytes:
        """Return up to `most` bytes, and at least one unless the stream has ended."""
        while self._used == len(self._chunk):
            chunk = await anext(self._chunks, None)
            if chunk is None:
                return b""
            self._chunk, self._used = chunk, 0
        piece = self._chunk[self._used : self._used + most]
        self._used += len(piece)
        return piece

    async def stream(self, size: int) -> AsyncIterator[bytes]:
        """Yield the next `size` bytes, in pieces. Raises EOFError if there are fewer."""
        while size:
            if not (piece := await self.read_some(size)):
                raise EOFError
            size -= len(piece)
            yield piece

    async def read(self, size: int) -> bytes:
        """Return the next `size` bytes. Raises EOFError if there are fewer."""
        return b"".join([piece async for piece in self.stream(size)])

    async def at_end(self) -> bool:
        piece = await self.read_some(1)
        self._used -= len(piece)
        return not piece


async def batched(pieces: AsyncIterable[bytes], size: int) -> AsyncIterator[bytes]:
    """Join small pieces to about `size`. Larger ones pass as they are, without a copy."""
    batch = bytearray()
    async for piece in pieces:
        is_large = len(piece) >= size
        if not is_large:
            batch += piece
        if batch and (is_large or len(batch) >= size):
            yield bytes(batch)
            batch.clear()
        if is_large:
            yield piece
    if batch:
        yield bytes(batch)
