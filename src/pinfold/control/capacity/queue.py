"""The queue for room on the machine. Projects take turns, and each one's requests go in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

MAX_WAITING = 1024
MAX_WAITING_OF_PROJECT = 256
_RECHECK_S = 0.05
"""Nothing announces that a command has freed its memory."""

T = TypeVar("T")
Attendance = Callable[[Awaitable[Any]], Awaitable[Any]]
"""Awaits what it is given, but cancels that and raises if it is no longer wanted."""
_attendance: ContextVar[Attendance] = ContextVar("attendance", default=lambda wait: wait)


@contextlib.contextmanager
def attended_by(attendance: Attendance) -> Iterator[None]:
    """Add someone for whom the waits within the block are abandoned.

    Only what is passed to `attended` can be: a boot that has begun is seen through.
    """
    outer = _attendance.get()
    token = _attendance.set(lambda wait: outer(attendance(wait)))
    try:
        yield
    finally:
        _attendance.reset(token)


async def attended(wait: Awaitable[T]) -> T:
    """Await something that is safe to cancel, for as long as its outcome is still wanted."""
    outcome: T = await _attendance.get()(wait)
    return outcome


class _Waiter(NamedTuple):
    take: Callable[[], bool]
    served: asyncio.Future[None]


class WaitingLine:
    def __init__(self) -> None:
        self._lines: dict[str, deque[_Waiter]] = {}
        """By project, in the order of their turns."""
        self._length = 0
        self._recheck: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return self._length

    async def wait(self, project: str, take: Callable[[], bool], patience_s: float) -> None:
        """Until `take`, which is tried in its turn, succeeds; or time is up; or not at all, if the
        line is full. However this ends, only `take` knows whether it succeeded."""
        if (
            self._length >= MAX_WAITING
            or len(self._lines.get(project, ())) >= MAX_WAITING_OF_PROJECT
        ):
            return
        waiter = _Waiter(take, asyncio.get_running_loop().create_future())
        self._lines.setdefault(project, deque()).append(waiter)
        self._length += 1
        try:
            self._recheck_soon()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    await attended(asyncio.shield(waiter.served))
        finally:
            if not waiter.served.done():
                self._remove(project, waiter)

    def advance(self) -> None:
        """Nobody passes one who does not fit, or a large request would never be served."""
        while self._lines:
            project, line = next(iter(self._lines.items()))
            if not line[0].take():
                self._recheck_soon()
                return
            line[0].served.set_result(None)
            self._lines[project] = self._lines.pop(project)
            self._remove(project, line[0])

    def _remove(self, project: str, waiter: _Waiter) -> None:
        self._lines[project].remove(waiter)
        self._length -= 1
        if not self._lines[project]:
            del self._lines[project]

    def _recheck_soon(self) -> None:
        def recheck() -> None:
            self._recheck = None
            self.advance()

        self._recheck = self._recheck or asyncio.get_running_loop().call_later(_RECHECK_S, recheck)
