"""A trace ties what happens in the server to the request that caused it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from pinfold.control.monitoring.notices import EventType, Notice


@dataclass(slots=True)
class Trace:
    """This is one request's id and route, and the events that it has caused."""

    request_id: str
    route: str
    """The method and the template, never the path, which is the caller's to choose."""
    caused: dict[EventType, Notice] = field(default_factory=dict)
    """The first event of each type."""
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
