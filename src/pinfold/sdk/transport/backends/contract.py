"""Defines the interface of a backend, which is all that the rest of the SDK may ask of one."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import NamedTuple, Protocol, TypeVar

from pinfold.sdk.transport.backends.origin import Origin

T = TypeVar("T")

CONNECT_TIMEOUT_SECONDS = 10.0
TICK_SECONDS = 1.0
MAX_IDLE_CONNECTIONS = 16
MAX_IDLE_SECONDS = 2.0
"""How long idle connections are kept: well under any server's keep-alive, to avoid a race."""


class TransportError(Exception):
    """The connection failed. The server may have acted on the request."""


class ConnectError(TransportError):
    """No connection was made, so the server saw nothing."""


class ReadTimeoutError(TransportError):
    """The server sent nothing for as long as the request allowed."""


class UnresponsiveError(ReadTimeoutError):
    """The server answers nothing at all. The text is a whole message for the user."""


class Watch(Protocol):
    """A backend reports a request's progress to this watchdog interface, which may abort it."""

    def note_progress(self, *, answered: bool) -> None: ...

    def tick(self) -> None:
        """Note that TICK_SECONDS passed in waiting. This may raise `UnresponsiveError`."""


class Request(NamedTuple):
    """Holds one HTTP request that is ready to be sent."""

    method: str
    target: str
    headers: Mapping[str, str]
    body: bytes | Iterator[bytes] | None
    """The body. An iterator may block on the disk, and its errors reach the caller unchanged."""
    timeout: float | None
    """How many seconds the server may stay silent, or None for no limit."""
    watch: Watch | None = None


class Response(Protocol):
    """Represents an HTTP response whose headers have arrived, and whose body is still unread."""

    status: int

    def header(self, name: str) -> str | None: ...

    async def receive_some(self) -> bytes:
        """Read the next bytes of the body, or `b""` at its end. A cut raises `TransportError`."""

    async def close(self) -> None:
        """Release the connection. This is safe to repeat, and in a cancelled task."""


class Backend(Protocol):
    """Does the SDK's I/O and waiting, either by blocking or on an event loop."""

    async def send(self, origin: Origin, request: Request) -> Response:
        """Send the request once, and return when the response's headers have arrived."""

    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, work: Callable[[], T]) -> T:
        """Call `work`, which may block. A cancelled caller does not wait for it."""

    async def consume(self, response: Response, work: Callable[[Callable[[], bytes]], T]) -> T:
        """Call `work`, which may block, with a blocking form of `response.receive_some`."""

    async def next_of(self, source: AsyncIterator[T]) -> T | None:
        """Return the next item of a caller's async iterator, or None at its end."""

    def in_background(
        self, work: Callable[[], Awaitable[None]]
    ) -> AbstractAsyncContextManager[None]:
        """Run `work`, which must not raise, during the block. It is abandoned at the end."""

    def shielded(self) -> AbstractContextManager[object]:
        """Give a block for clean-up, which runs even if the caller has been cancelled."""
