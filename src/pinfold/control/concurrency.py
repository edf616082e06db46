"""This module has control's locks and background tasks, and gives the order of the locks.

No rule in control may count on a catalog read not yielding to the event loop. The one exception is
`OutputBudget._load`, which reads the catalog without yielding. Everywhere else, a check and the act
that follows it share a transaction, a reservation or one of these locks, taken in this order:

1. A sandbox's, by project and name, for every change to it or to its session. A fork takes the new
   name's and then its parent's.
2. A preset's, while an image is asked for its registries.
3. A drive's, by project and name, for every change to it and for every mount. Hold one at a time.
4. The image sweep's, and then the pool's.
5. A project's, to count its sandboxes; or the pin lock, to look up and pin or to decide on a
   deletion. Only catalog reads happen under these.

The locks of tokens, terminals, commands' keys and the clock are never held while one of those is
taken. Garbage collection and a commit hold their own before all of them, and a build holds those of
a step and then of an image.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import sqlalchemy as sa

from pinfold.model.errors import PinfoldError

log = logging.getLogger(__name__)
T = TypeVar("T")

_EXPECTED = (OSError, PinfoldError, sa.exc.DatabaseError)
"""The errors of a full or failing machine, which are logged without a traceback."""


class KeyedLocks:
    """Keeps a lock for each key, which exists only while someone holds or wants it."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, asyncio.Lock] = {}
        self._users: Counter[Hashable] = Counter()

    @contextlib.asynccontextmanager
    async def hold(self, *key: Hashable) -> AsyncIterator[None]:
        self._users[key] += 1
        try:
            async with self._locks.setdefault(key, asyncio.Lock()):
                yield
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._locks[key]


class Background:
    """Owns tasks that nobody waits for: logs their failures, and cancels them at shutdown."""

    def __init__(self, parent: "Background | None" = None) -> None:
        self._parent = parent
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False

    def group(self) -> "Background":
        """Return a subset of these tasks, which can be waited for apart from the others."""
        return Background(self)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._parent.start(work) if self._parent else asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard if self._parent else self._finished)
        if self._closed:
            task.cancel()
        return task

    def repeat(
        self, step: Callable[[], Awaitable[object]], every_s: float, *, at_once: bool = False
    ) -> None:
        """Run `step` periodically in the background. A repeated failure is logged only once."""

        async def loop() -> None:
            failure = None
            await asyncio.sleep(0 if at_once else every_s)
            while True:
                try:
                    await step()
                    failure = None
                except Exception as error:
                    if failure is not type(error):
                        is_fault = not isinstance(error, _EXPECTED)
                        name = getattr(step, "__qualname__", step)
                        log.error("%s failed: %s", name, error, exc_info=is_fault)
                    failure = type(error)
                await asyncio.sleep(every_s)

        self.start(loop())

    async def wait(self) -> None:
        """Wait for the tasks that have been started so far."""
        if self._tasks:
            await asyncio.wait([*self._tasks])

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("background work failed", exc_info=error)


Canceller = Callable[[Awaitable[Any]], Awaitable[Any]]
"""A canceller awaits what it is given, but cancels it and raises once it is no longer wanted."""
_canceller: ContextVar[Canceller] = ContextVar("canceller", default=lambda wait: wait)


@contextlib.contextmanager
def cancelled_by(canceller: Canceller) -> Iterator[None]:
    """Let `canceller` end the `cancellable` waits within the block.

    Nothing else is cancelled, so a boot that has begun runs to completion.
    """
    outer = _canceller.get()
    token = _canceller.set(lambda wait: outer(canceller(wait)))
    try:
        yield
    finally:
        _canceller.reset(token)


async def cancellable(wait: Awaitable[T]) -> T:
    """Await `wait`, letting any enclosing `cancelled_by` block cancel it and raise."""
    outcome: T = await _canceller.get()(wait)
    return outcome
