"""What the rest of the SDK may ask of a backend."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import NamedTuple, Protocol, TypeVar

from pinfold.sdk.transport.backends.origin import Origin

T = TypeVar("T")

CONNECT_TIMEOUT_SECONDS = 10.0
TICK_SECONDS = 1.0
MAX_IDLE_CONNECTIONS = 16
MAX_IDLE_SECONDS = 2.0
"""Well under any server's keep-alive, so that a request never races with the server's close."""


class LinkError(Exception):
    """The connection failed. The server may have acted on the request."""


class ConnectError(LinkError):
    """No connection was made, so the server saw nothing."""


class SilenceError(LinkError):
    """The server sent nothing for as long as the request allowed."""


class UnresponsiveError(SilenceError):
    """The server answers nothing at all. The text is a whole message for the user."""


class Watch(Protocol):
    """Is told how a request fares, and ends one whose server has stopped answering."""

    def note_progress(self, *, answered: bool) -> None: ...

    def tick(self) -> None:
        """After each TICK_SECONDS of waiting. May raise `UnresponsiveError`."""


class Request(NamedTuple):
    method: str
    target: str
    headers: Mapping[str, str]
    body: bytes | Iterator[bytes] | None
    """An iterator may block on the disk. What it raises reaches the caller unchanged."""
    timeout: float | None
    """The longest silence, in seconds."""
    watch: Watch | None = None


class Response(Protocol):
    status: int

    def header(self, name: str) -> str | None: ...

    async def receive_some(self) -> bytes:
        """The next bytes of the body, and `b""` at its end. A cut body raises `LinkError`."""

    async def close(self) -> None:
        """Safe to repeat, and in a cancelled task."""


class Backend(Protocol):
    async def send(self, origin: Origin, request: Request) -> Response:
        """Send the request once, and return when the response's headers have arrived."""

    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, work: Callable[[], T]) -> T:
        """Call `work`, which may block. A cancelled caller does not wait for it."""

    async def consume(self, response: Response, work: Callable[[Callable[[], bytes]], T]) -> T:
        """Call `work`, which may block, with a blocking form of `response.receive_some`."""

    async def next_of(self, source: AsyncIterator[T]) -> T | None:
        """The next item of a caller's async iterator, or None at its end."""

    def alongside(self, work: Callable[[], Awaitable[None]]) -> AbstractAsyncContextManager[None]:
        """Run `work`, which must not raise, during the block. It is abandoned at the end."""

    def shielded(self) -> AbstractContextManager[object]:
        """A block for clean-up, which runs even if the caller has been cancelled."""
