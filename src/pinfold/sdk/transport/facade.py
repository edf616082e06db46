"""Makes a sync class from an async one, keeping its signatures and docstrings.

`waited`, `iterated` and `entered` make a blocking form of a coroutine function, an async generator
and an async context manager. Their `_as` forms also wrap each result, as in a sync class of its
own. `method` and `static` attach the outcome to a class, and `mirrored` passes a property on.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from pinfold.sdk.transport.api import Api
from pinfold.sdk.transport.backends.blocking import BlockingBackend, finish
from pinfold.sdk.transport.client import Client

A = TypeVar("A", covariant=True)
P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


class Facade(Generic[A]):
    """This is the base of every sync class. It holds the async twin, whose backend blocks."""

    def __init__(self, inner: A) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner).replace("Async", "", 1)


def blocking_api(client: Client | None) -> Api:
    return Api(client or Client(), BlockingBackend())


def method(function: Callable[Concatenate[A, P], T]) -> Callable[Concatenate[Facade[A], P], T]:
    """Make a sync class's method from a function whose first argument is the async twin."""

    @wraps(function)
    def call(self: Facade[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return function(self._inner, *args, **kwargs)

    return call


def static(function: Callable[P, T]) -> "staticmethod[P, T]":
    """Make a static method that calls `function` with a blocking `Api` as its `client` option.

    Every handle that the function returns inherits that blocking backend.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        options: dict[str, Any] = kwargs
        options["client"] = blocking_api(options.get("client"))
        return function(*args, **kwargs)

    return staticmethod(call)


def mirrored(source: Any) -> Any:
    """Make a property that reads `source`, a property of the async twin. Annotate it as `Final`.

    Type checkers disagree on what a property is when read from its class, so its type is restated.
    """
    return property(method(source.fget))


def as_facade(wrap: Callable[[T], U], function: Callable[P, T]) -> Callable[P, U]:
    """Wrap the async object that a plain function returns in its sync class."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(function(*args, **kwargs))

    return call


def waited(function: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    return waited_as(lambda result: result, function)


def waited_as(wrap: Callable[[T], U], function: Callable[P, Awaitable[T]]) -> Callable[P, U]:
    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(finish(function(*args, **kwargs)))

    return call


def iterated(
    function: Callable[P, AsyncGenerator[T, None]],
) -> Callable[P, Generator[T, None, None]]:
    return iterated_as(lambda item: item, function)


def iterated_as(
    wrap: Callable[[T], U], function: Callable[P, AsyncGenerator[T, None]]
) -> Callable[P, Generator[U, None, None]]:
    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Generator[U, None, None]:
        items = function(*args, **kwargs)

        async def step() -> T:
            return await anext(items)

        try:
            while True:
                yield wrap(finish(step()))
        except StopAsyncIteration:
            return
        finally:
            finish(items.aclose())

    return call


def entered(
    function: Callable[P, AbstractAsyncContextManager[T]],
) -> Callable[P, AbstractContextManager[T]]:
    return entered_as(lambda value: value, function)


def entered_as(
    wrap: Callable[[T], U], function: Callable[P, AbstractAsyncContextManager[T]]
) -> Callable[P, AbstractContextManager[U]]:
    @contextmanager
    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Iterator[U]:
        manager = function(*args, **kwargs)
        value = finish(manager.__aenter__())
        try:
            yield wrap(value)
        except BaseException as error:
            if not finish(manager.__aexit__(type(error), error, error.__traceback__)):
                raise
        else:
            finish(manager.__aexit__(None, None, None))

    return call
