"""A long wait can be cancelled by whoever it is for: a client that leaves, or a delete."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

Outcome = TypeVar("Outcome")
Canceller = Callable[[Awaitable[Any]], Awaitable[Any]]
"""It awaits what it is given, but cancels that and raises if the outcome is no longer wanted."""
_canceller: ContextVar[Canceller] = ContextVar("canceller", default=lambda wait: wait)


@contextlib.contextmanager
def attended_by(canceller: Canceller) -> Iterator[None]:
    """Let `canceller` end the `cancellable` waits within the block.

    Nothing else is cancelled, so a boot that has begun is seen through.
    """
    outer = _canceller.get()
    token = _canceller.set(lambda wait: outer(canceller(wait)))
    try:
        yield
    finally:
        _canceller.reset(token)


async def cancellable(wait: Awaitable[Outcome]) -> Outcome:
    """Await something that is safe to cancel, for as long as its outcome is still wanted."""
    outcome: Outcome = await _canceller.get()(wait)
    return outcome
