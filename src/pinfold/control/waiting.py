"""The queue for room on the machine. Projects take turns, and each one's requests go in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

MAX_WAITING = 1024
MAX_WAITING_OF_PROJECT = 256
_RECHECK_S = 0.05
"""Nothing announces that a command has freed its memory."""

Attendance = Callable[[Awaitable[None]], Awaitable[None]]
"""Awaits what it is given, but cancels that and raises if the client leaves."""
_attendance: ContextVar[Attendance] = ContextVar("attendance", default=lambda wait: wait)


@contextlib.contextmanager
def attended_by(attendance: Attendance) -> Iterator[None]:
    """Only the wait can be abandoned like this: a boot that has begun is seen through."""
    token = _attendance.set(attendance)
    try:
        yield
    finally:
        _attendance.reset(token)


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
                    await _attendance.get()(asyncio.shield(waiter.served))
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
