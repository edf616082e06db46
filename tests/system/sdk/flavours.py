"""Lets one async test body drive both clients. The sync one then runs inside a live event loop."""

from collections.abc import Generator
from contextlib import AbstractContextManager
from types import SimpleNamespace

import pinfold

_HANDLES = (
    pinfold.Command,
    pinfold.Files,
    pinfold.Watch,
    pinfold.Network,
    pinfold.Drive,
    pinfold.Snapshot,
    Generator,
    AbstractContextManager,
)


def _adapt(value):
    return _AsAsync(value) if isinstance(value, _HANDLES) else value


def _plain(value):
    return value._target if isinstance(value, _AsAsync) else value


class _AsAsync:
    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        value = getattr(self._target, name)
        if callable(value):
            return lambda *args, **kwargs: _AsAsync(
                value(*map(_plain, args), **{key: _plain(each) for key, each in kwargs.items()})
            )
        return _adapt(value)

    def __await__(self):
        yield from ()
        return _adapt(self._target)

    def __aiter__(self):
        return self

    async def __anext__(self):
        try:
            return _adapt(next(self._target))
        except StopIteration:
            raise StopAsyncIteration from None

    async def __aenter__(self):
        return _adapt(self._target.__enter__())

    async def __aexit__(self, *exception):
        return self._target.__exit__(*exception)


_ROOTS = ("Sandbox", "Images", "Drive", "Snapshot", "Storage", "Network")
SYNC = SimpleNamespace(**{name: _AsAsync(getattr(pinfold, name)) for name in _ROOTS})
ASYNC = SimpleNamespace(**{name: getattr(pinfold, f"Async{name}") for name in _ROOTS})
