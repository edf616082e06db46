"""Implements the async client's backend with httpx on anyio, for asyncio and Trio."""

import asyncio
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from importlib import import_module
from typing import TypeVar

import anyio
import anyio.from_thread
import anyio.to_thread
import httpx
from anyio.lowlevel import RunVar

from pinfold.sdk.transport.backends.contract import (
    CONNECT_TIMEOUT_SECONDS,
    MAX_IDLE_CONNECTIONS,
    MAX_IDLE_SECONDS,
    TICK_SECONDS,
    ConnectError,
    ReadTimeoutError,
    Request,
    Response,
    TransportError,
    UnresponsiveError,
    Watch,
)
from pinfold.sdk.transport.backends.origin import (
    SOCKET_OPTIONS,
    Origin,
    connect_failure,
    tls_context,
)

T = TypeVar("T")

_NETWORK_ERRORS = (httpx.TransportError, ssl.SSLError)


class WatchedTask:
    """Ticks for the watchdog of one request while a task waits, under asyncio or Trio.

    It uses one timer, which stops when no task is waiting. httpx cannot resume a read after a
    timeout, and a helper task for each read would slow downloads.
    """

    def __init__(self, watch: Watch | None) -> None:
        self._watch = watch
        self._waiting: anyio.CancelScope | None = None
        self._is_armed = False
        self._verdict: UnresponsiveError | None = None

    async def wait_for(self, answer: Awaitable[T]) -> T:
        """Await `answer`, and cancel it if the watchdog gives up."""
        try:
            with anyio.CancelScope() as self._waiting:
                self._arm()
                result = await answer
                self.note_progress(answered=True)
                return result
        finally:
            self._waiting = None
        assert self._verdict
        raise self._verdict

    def note_progress(self, *, answered: bool) -> None:
        if self._watch:
            self._watch.note_progress(answered=answered)

    def _arm(self) -> None:
        if self._watch and not self._is_armed:
            self._is_armed = True
            _call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._is_armed = False
        if self._watch and self._waiting:
            try:
                self._watch.tick()
            except UnresponsiveError as verdict:
                self._verdict = verdict
                self._waiting.cancel()
            else:
                self._arm()


def _call_later(seconds: float, callback: Callable[[], None]) -> None:
    # anyio cannot be asked which library runs, since it knows only inside a task.
    with suppress(RuntimeError):
        asyncio.get_running_loop().call_later(seconds, callback)
        return

    async def later() -> None:
        await anyio.sleep(seconds)
        callback()

    import_module("trio").lowlevel.spawn_system_task(later)


class AsyncBackend:
    """This `Backend` suspends while it waits. Each event loop has its own pool of connections."""

    async def send(self, origin: Origin, request: Request) -> Response:
        timeout = httpx.Timeout(request.timeout, connect=CONNECT_TIMEOUT_SECONDS)
        body, watched = request.body, WatchedTask(request.watch)
        outgoing = httpx.Request(
            request.method,
            f"{origin}{request.target}",
            headers=request.headers,
            content=self._read_in_thread(body, watched) if isinstance(body, Iterator) else body,
            extensions={"timeout": timeout.as_dict()},
        )
        transport = await _transport(origin)
        try:
            response = await watched.wait_for(transport.handle_async_request(outgoing))
            return _Response(response, watched)
        except _NETWORK_ERRORS as error:
            raise _transport_error(error) from error

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        # Use a limiter of our own, so that idle pipes do not use up the application's threads.
        return await anyio.to_thread.run_sync(
            work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )

    async def consume(self, response: Response, work: Callable[[Callable[[], bytes]], T]) -> T:
        return await anyio.to_thread.run_sync(
            work, lambda: anyio.from_thread.run(response.receive_some)
        )

    async def next_of(self, source: AsyncIterator[T]) -> T | None:
        return await anext(source, None)

    @asynccontextmanager
    async def in_background(self, work: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        async def run() -> None:
            await work()

        failure: BaseException | None = None
        async with anyio.create_task_group() as group:
            group.start_soon(run)
            try:
                yield
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                failure = error  # Raised below, or the group would wrap it in an ExceptionGroup.
            group.cancel_scope.cancel()
        if failure is not None:
            raise failure

    def shielded(self) -> AbstractContextManager[object]:
        return anyio.CancelScope(shield=True)

    async def _read_in_thread(
        self, body: Iterator[bytes], watched: WatchedTask
    ) -> AsyncIterator[bytes]:
        while (chunk := await self.offload(lambda: next(body, None))) is not None:
            yield chunk
            watched.note_progress(answered=False)


class _Response:
    """Wraps an httpx response, to watch its reads and turn its errors into `TransportError`."""

    def __init__(self, response: httpx.Response, watched: WatchedTask) -> None:
        self._watched = watched
        self.status = response.status_code
        self._response = response
        self._chunks = response.aiter_raw()

    def header(self, name: str) -> str | None:
        value: str | None = self._response.headers.get(name)
        return value

    async def receive_some(self) -> bytes:
        try:
            return await self._watched.wait_for(anext(self._chunks, b""))
        except _NETWORK_ERRORS as error:
            raise _transport_error(error) from error

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._response.aclose()


def _transport_error(error: Exception) -> TransportError:
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
        return ConnectError(connect_failure(error))
    if isinstance(error, httpx.TimeoutException):
        return ReadTimeoutError("timed out")
    return TransportError(str(error) or "the response was cut short")


_Pool = tuple[httpx.AsyncHTTPTransport, AsyncGenerator[None, None]]
_pools = RunVar[dict[Origin, _Pool]]("pinfold_pools")


async def _transport(origin: Origin) -> httpx.AsyncHTTPTransport:
    """Return the running event loop's pool of connections to `origin`."""
    pools = _pools.get(None)
    if pools is None:
        _pools.set(pools := {})
    if origin not in pools:
        proxy = origin.proxy()
        transport = httpx.AsyncHTTPTransport(
            # An empty context trusts nobody and loads nothing.
            verify=tls_context()
            if origin.scheme == "https"
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            proxy=proxy.geturl() if proxy else None,
            # With a cap, waits for long commands would starve the calls that end them.
            limits=httpx.Limits(
                max_connections=None,
                max_keepalive_connections=MAX_IDLE_CONNECTIONS,
                keepalive_expiry=MAX_IDLE_SECONDS,
            ),
            socket_options=SOCKET_OPTIONS,
        )
        pools[origin] = transport, _close_with_loop(pools, origin)
        await anext(pools[origin][1])
    return pools[origin][0]


async def _close_with_loop(
    pools: dict[Origin, _Pool], origin: Origin
) -> AsyncGenerator[None, None]:
    """Close a pool when the loop closes its async generators, so that users close nothing."""
    try:
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await pools.pop(origin)[0].aclose()
