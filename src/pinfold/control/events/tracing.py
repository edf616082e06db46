"""A trace ties what happens in the server to the request that caused it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from pinfold.control.events.notices import EventType, Notice


@dataclass(slots=True)
class Trace:
    """A trace holds one request's id and route, and the events that it has caused."""

    request_id: str
    route: str
    """The method and the route's template, never the path, which the caller chooses."""
    caused: dict[EventType, Notice] = field(default_factory=dict)
    """The first event of each type that the request has caused."""
    ended: bool = False


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    previous = _current.set(trace)
    try:
        yield
    finally:
        trace.ended = True
        _current.reset(previous)


def current_trace() -> Trace | None:
    """Return the request's trace, or None in a task that has outlived its request."""
    trace = _current.get()
    return None if trace is None or trace.ended else trace
