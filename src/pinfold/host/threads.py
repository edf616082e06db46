"""This module makes blocking calls to the kernel in threads, off the event loop.

It does not use `asyncio.to_thread`, for two reasons. A cancelled caller must wait for its call, or
its clean-up could overtake the call. And each session makes several calls, for which an executor's
futures and locks would cost the loop three times as much.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

from pinfold.host.cancellation import Uncancellable

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


_Call = tuple[Uncancellable[Any], Callable[..., Any], tuple[Any, ...]]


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
        self._waiting.put((outcome := Uncancellable[_Result](), function, arguments))
        self._unfinished += 1
        try:
            return await outcome
        finally:
            self._unfinished -= 1

    def close(self) -> None:
        """Let the threads end, once they have made the calls that are waiting."""
        for _ in range(self._started):
            self._waiting.put(None)
        self._started = 0

    def _work(self) -> None:
        while call := self._waiting.get():
            _make(*call)
            del call  # An idle thread must not keep a result, such as a socket, alive.


def _make(outcome: Uncancellable[Any], function: Callable[..., Any], arguments: Any) -> None:
    try:
        settle = functools.partial(outcome.set_result, function(*arguments))
    except BaseException as error:
        settle = functools.partial(outcome.set_exception, error)
    with contextlib.suppress(RuntimeError):  # The loop may have closed.
        outcome.get_loop().call_soon_threadsafe(settle)


in_thread = Threads(32, "kernel").run
"""Makes a call in the threads that all work but storage's shares."""
