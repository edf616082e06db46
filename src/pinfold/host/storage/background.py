"""Runs storage's blocking calls and slow work in the background, off the event loop."""

import asyncio
import contextlib
import errno
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar, TypeVarTuple

from pinfold.host.threads import Threads
from pinfold.model.errors import StorageFullError

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

_THREADS = 64
_RETRY_SECONDS = 5


@contextlib.contextmanager
def explaining_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageFullError(f"{error.strerror}. Free some space, then try again.") from error
        raise


class StorageThreads(Threads):
    """Runs blocking disk calls in threads of their own, so that a slow disk holds up nothing else.

    There are many, because one btrfs commit completes all the calls that are waiting.
    """

    def __init__(self) -> None:
        super().__init__(_THREADS, "storage")

    async def run(
        self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        with explaining_full_disk():
            return await super().run(function, *arguments)


class NamedTasks:
    """Runs background tasks, at most one for each name, and logs their failures."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[None]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._running

    def start(self, name: str, work: Callable[[], Awaitable[object]]) -> None:
        if name not in self._running:
            task = self._running[name] = asyncio.create_task(self._run(name, work))
            task.add_done_callback(lambda _: self._running.pop(name))

    async def stop(self, name: str) -> None:
        if task := self._running.get(name):
            task.cancel()
            await asyncio.wait([task])

    async def close(self) -> None:
        await asyncio.gather(*map(self.stop, list(self._running)))

    async def _run(self, name: str, work: Callable[[], Awaitable[object]]) -> None:
        try:
            await work()
        except Exception:
            _log.exception("Storage maintenance failed for %s", name)
            await asyncio.sleep(_RETRY_SECONDS)
