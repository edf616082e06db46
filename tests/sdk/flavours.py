"""Lets one async test body drive both clients. The sync one then runs inside a live event loop."""

from collections.abc import Generator
from contextlib import AbstractContextManager
from types import SimpleNamespace

import pinfold

_HANDLES = (pinfold.Command, pinfold.Files, Generator, AbstractContextManager)


def _adapt(value):
    return _AsAsync(value) if isinstance(value, _HANDLES) else value


class _AsAsync:
    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        value = getattr(self._target, name)
        if callable(value):
            return lambda *args, **kwargs: _AsAsync(value(*args, **kwargs))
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


SYNC = SimpleNamespace(Sandbox=_AsAsync(pinfold.Sandbox), Images=_AsAsync(pinfold.Images))
ASYNC = SimpleNamespace(Sandbox=pinfold.AsyncSandbox, Images=pinfold.AsyncImages)
