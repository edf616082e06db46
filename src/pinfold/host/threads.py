"""This module makes blocking calls to the kernel in threads, off the event loop.

It does not use `asyncio.to_thread`, for two reasons. A cancelled caller must wait for its call, or
its clean-up could overtake the call. And each session makes several calls, for which an executor's
futures and locks would cost the loop three times as much.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


@dataclass(eq=False, slots=True)
class _Call:
    """A call is one function on its way through a thread, and then what came of it."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    waker: asyncio.Future[None]
    is_over: bool = False
    result: Any = None
    error: BaseException | None = None

    def make(self) -> None:
        try:
            self.result = self.function(*self.arguments)
        except BaseException as error:
            self.error = error
        with contextlib.suppress(RuntimeError):  # The loop may have closed.
            self.waker.get_loop().call_soon_threadsafe(self._end)

    def _end(self) -> None:
        self.is_over = True
        if not self.waker.done():
            self.waker.set_result(None)


class Threads:
    """Runs calls in up to `most` threads, which start as they are needed."""

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._waiting = queue.SimpleQueue[_Call | None]()
        self._started = self._unfinished = 0

    async def run(
        self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Call a function in a thread. A cancellation is raised once the call is over."""
        if self._started <= self._unfinished and self._started < self._most:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._started += 1
        loop, cancellation = asyncio.get_running_loop(), None
        self._waiting.put(call := _Call(function, arguments, loop.create_future()))
        self._unfinished += 1
        while not call.is_over:
            try:
                await call.waker
            except asyncio.CancelledError as error:
                cancellation, call.waker = error, loop.create_future()
        self._unfinished -= 1
        if cancellation:
            raise cancellation from call.error
        if call.error:
            raise call.error
        result: _Result = call.result
        return result

    def close(self) -> None:
        """Let the threads end, once they have made the calls that are waiting."""
        for _ in range(self._started):
            self._waiting.put(None)
        self._started = 0

    def _work(self) -> None:
        while call := self._waiting.get():
            call.make()
            del call  # An idle thread must not keep a result, such as a socket, alive.


in_thread = Threads(32, "kernel").run
"""Makes a call in the threads that sessions' namespaces, mounts and cgroups share."""
