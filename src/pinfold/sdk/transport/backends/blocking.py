"""Implements the sync client's backend, whose coroutines block and never suspend.

So there is no event loop and no hand-over to a thread: calls work inside someone else's running
loop, and Ctrl-C interrupts them like any other blocking call. It does without httpx, because
importing that takes longer than all the rest of `pinfold exec`.
"""

import atexit
import os
import select
import socket
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, nullcontext
from typing import Any, TypeVar, cast
from urllib.parse import SplitResult, unquote

from pinfold.model.units import KIB
from pinfold.sdk.transport.backends.contract import (
    CONNECT_TIMEOUT_SECONDS,
    MAX_IDLE_CONNECTIONS,
    MAX_IDLE_SECONDS,
    ConnectError,
    ReadTimeoutError,
    Request,
    Response,
    TransportError,
)
from pinfold.sdk.transport.backends.http1 import (
    BadResponseError,
    IncomingResponse,
    WatchedSocket,
    send_request,
)
from pinfold.sdk.transport.backends.origin import (
    SOCKET_OPTIONS,
    Origin,
    connect_failure,
    tls_context,
)

T = TypeVar("T")

_RECEIVE_BYTES = 256 * KIB


def finish(work: Awaitable[T]) -> T:
    """Run `work` to its end, and return its result. It must await nothing but this backend."""
    # Clear the hooks, or a loop in this thread would adopt our async generators and close them.
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, None)
    try:
        work.__await__().send(None)
    except StopIteration as done:
        return cast(T, done.value)
    finally:
        sys.set_asyncgen_hooks(*hooks)
    raise RuntimeError("A sync call awaited something other than its backend.")


class BlockingBackend:
    """This `Backend` uses blocking sockets. All threads share its idle connections."""

    async def send(self, origin: Origin, request: Request) -> Response:
        proxy = origin.proxy()
        connection = _take_idle(origin) or _connect(origin, proxy)
        target, headers = request.target, {"Host": origin.authority, **request.headers}
        if proxy and origin.scheme == "http":
            target, headers = f"{origin}{target}", headers | _proxy_headers(proxy)
        try:
            response = _exchange(connection, request._replace(target=target, headers=headers))
        except BaseException:
            connection.close()
            raise
        return _Response(origin, connection, response)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def consume(self, response: Response, work: Callable[[Callable[[], bytes]], T]) -> T:
        return work(lambda: finish(response.receive_some()))

    async def next_of(self, source: AsyncIterator[T]) -> T | None:
        raise TypeError("An async iterable needs AsyncSandbox.")

    @asynccontextmanager
    async def in_background(self, work: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        threading.Thread(target=lambda: finish(work()), name="pinfold", daemon=True).start()
        yield

    def shielded(self) -> AbstractContextManager[object]:
        return nullcontext()


class _Response:
    """Wraps a response, and returns its connection to the pool if it was read to the end."""

    def __init__(
        self, origin: Origin, connection: socket.socket, response: IncomingResponse
    ) -> None:
        self.status = response.status
        self._origin = origin
        self._connection: socket.socket | None = connection
        self._response = response
        self._complete = False

    def header(self, name: str) -> str | None:
        return self._response.headers.get(name.lower())

    async def receive_some(self) -> bytes:
        try:
            data = self._response.read_some(_RECEIVE_BYTES)
        except (OSError, BadResponseError) as error:
            raise _transport_error(error) from error
        self._complete = not data
        return data

    async def close(self) -> None:
        self._release()

    def __del__(self) -> None:
        self._release()

    def _release(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        self._response.close()
        reusable = self._complete and self._response.keeps_alive
        if reusable and len(_idle[self._origin]) < MAX_IDLE_CONNECTIONS:
            _idle[self._origin].append((connection, time.monotonic()))
        else:
            connection.close()


def _exchange(connection: socket.socket, request: Request) -> IncomingResponse:
    watched = WatchedSocket(connection, request.timeout, request.watch)
    body = _tag_errors(request.body) if isinstance(request.body, Iterator) else request.body
    try:
        try:
            send_request(watched, request.method, request.target, request.headers, body)
        except OSError as error:
            # A server that refuses a request may close mid-upload after answering, so read on.
            # Any OSError may mean that, since TLS reports a close with errors of its own.
            if isinstance(error, TimeoutError):
                raise
        return IncomingResponse(watched)
    except (OSError, BadResponseError) as error:
        raise _transport_error(error) from error
    except _BodyError as tagged:
        raise tagged.error from None


class _BodyError(Exception):
    """Wraps an error in reading a local file, so that it is not handled as a socket error."""

    def __init__(self, error: OSError) -> None:
        self.error = error


def _tag_errors(body: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from body
    except OSError as error:
        raise _BodyError(error) from None


def _transport_error(error: Exception) -> TransportError:
    if isinstance(error, TimeoutError) and error.errno is None:
        return ReadTimeoutError("timed out")
    return TransportError(getattr(error, "strerror", None) or "the response was cut short")


def _connect(origin: Origin, proxy: SplitResult | None) -> socket.socket:
    # Given text, `getaddrinfo` loads the IDNA codec. An origin's host is already encoded.
    direct: Any = origin.host.encode(), origin.port
    address = (proxy.hostname, proxy.port or 80) if proxy else direct
    try:
        with ExitStack() as undo:
            connection = socket.create_connection(address, CONNECT_TIMEOUT_SECONDS)
            undo.enter_context(connection)
            for option in SOCKET_OPTIONS:
                connection.setsockopt(*option)
            if origin.scheme == "https":
                if proxy:
                    _open_tunnel(connection, origin, proxy)
                connection = tls_context().wrap_socket(connection, server_hostname=origin.host)
            undo.pop_all()
    except OSError as error:
        raise ConnectError(connect_failure(error)) from error
    return connection


def _open_tunnel(connection: socket.socket, origin: Origin, proxy: SplitResult) -> None:
    target = f"{origin.bracketed_host}:{origin.port}"
    watched = WatchedSocket(connection, CONNECT_TIMEOUT_SECONDS, None)
    send_request(watched, "CONNECT", target, {"Host": target, **_proxy_headers(proxy)}, None)
    try:
        response = IncomingResponse(watched)
    except BadResponseError:
        raise ConnectError("the proxy's answer is not HTTP") from None
    response.close()
    connection.settimeout(CONNECT_TIMEOUT_SECONDS)
    if response.status >= 300:
        raise ConnectError(f"the proxy answered with status {response.status}")


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    import base64

    login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


# Shared by all threads without a lock, which a signal or a fork could leave held.
_idle: defaultdict[Origin, deque[tuple[socket.socket, float]]] = defaultdict(deque)


def _take_idle(origin: Origin) -> socket.socket | None:
    while True:
        try:
            connection, since = _idle[origin].pop()
        except IndexError:
            return None
        if time.monotonic() - since < MAX_IDLE_SECONDS and not _hung_up(connection):
            return connection
        connection.close()


def _hung_up(idle: socket.socket) -> bool:
    if sys.platform == "win32":
        return bool(select.select([idle], [], [], 0)[0])
    poller = select.poll()  # select() refuses descriptors past 1023.
    poller.register(idle, select.POLLIN)
    return bool(poller.poll(0))


@atexit.register
def _close_idle() -> None:
    while _idle:
        for connection, _ in list(_idle.popitem()[1]):
            connection.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_idle)
