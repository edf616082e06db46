"""A watch gives the changes in a directory of a sandbox, as they happen."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Self, final

from pinfold.model.units import MIB
from pinfold.sdk.records import Record, parse
from pinfold.sdk.transport.api import connection_lost, error_from_record, read_records
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.backends.contract import Response, TransportError
from pinfold.sdk.transport.facade import Facade


@dataclass(frozen=True, kw_only=True)
class FileChange(Record):
    """Describes one change in a watched directory. Its paths are relative to that directory."""

    kind: str
    """What happened: `created`, `modified`, `removed` or `renamed`. A file that takes another's
    place is `created` too. `overflow` says that changes were missed: list the directory again."""
    path: str
    old_path: str | None
    """Where a `renamed` one was before."""
    is_directory: bool


@final
class AsyncWatch:
    """Iterates over a watch's `FileChange`s, in the order in which they happened.

    It raises `NotFoundError` if the directory goes, `SandboxStoppedError` if the sandbox stops, and
    `UnavailableError` if the connection is lost. Start another watch, then list the directory.
    """

    def __init__(self, changes: AsyncIterator[FileChange]) -> None:
        self._changes = changes

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileChange:
        return await anext(self._changes)


@final
class Watch(Facade[AsyncWatch]):
    """Iterates over a watch's `FileChange`s, in the order in which they happened.

    It raises `NotFoundError` if the directory goes, `SandboxStoppedError` if the sandbox stops, and
    `UnavailableError` if the connection is lost. Start another watch, then list the directory.
    """

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileChange:
        try:
            return finish(anext(self._inner))
        except StopAsyncIteration:
            raise StopIteration from None


@asynccontextmanager
async def watching(response: Response) -> AsyncIterator[AsyncWatch]:
    """Read the answer of a watch during the block, and then close it, which ends the watch."""
    try:
        async with aclosing(_changes(response)) as changes:
            yield AsyncWatch(changes)
    finally:
        await response.close()


async def _changes(response: Response) -> AsyncGenerator[FileChange, None]:
    async with aclosing(read_records(response, MIB)) as records:
        async for raw in records:
            if "error" in raw:
                raise error_from_record(raw["error"])
            if raw.get("ended"):
                return
            if "kind" in raw:
                yield parse(FileChange, raw)
    raise connection_lost(TransportError("the watch ended early"))
