"""Sends requests to a server, with authentication, safe retries, errors and paging."""

import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from typing import Any, NamedTuple
from urllib.parse import urlencode

from pinfold.model.errors import CapacityError, PinfoldError, UnavailableError, error_from_body
from pinfold.model.io.heap import keep_freed_buffers
from pinfold.model.units import KIB, MIB
from pinfold.sdk.transport.backends.contract import (
    Backend,
    ConnectError,
    ReadTimeoutError,
    Request,
    Response,
    TransportError,
    UnresponsiveError,
    Watch,
)
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.watchdog import Watchdog
from pinfold.sdk.values import Json, present

ANSWER_TIMEOUT_SECONDS = 300.0
MAX_JSON_BYTES = 64 * MIB
_MAX_ERROR_BYTES = 64 * KIB
PAGE_SIZE = 100
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0

CONNECTION_LOST = "connection_lost"
NO_ANSWER = "no_answer"


class Upload(NamedTuple):
    """An upload is a request body that is not JSON."""

    content_type: str
    open: Callable[[], bytes | Iterator[bytes]]
    """Gives the body, the same each time, so that a refused request can be sent again."""


class Call(NamedTuple):
    """Describes one call of the API, which `Api` may send more than once."""

    method: str
    path: str
    query: Json | None = None
    body: Json | Upload | None = None
    accept: str = "*/*"
    idempotent: bool = False
    """Whether a retry is safe even if the server has already acted. A GET is always safe."""
    timeout: float | None = ANSWER_TIMEOUT_SECONDS
    """How many seconds the server may stay silent, or None for no limit."""


class Backoff:
    """Paces the retries of one operation, and gives up a fixed time after the first failure."""

    def __init__(self, backend: Backend, seconds: float) -> None:
        self._backend = backend
        self._seconds = seconds
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE_SECONDS

    async def wait_or_raise(self, error: PinfoldError) -> None:
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._seconds
        pause = max(self._pause, error.details.get("retryAfter", 0))
        if now + pause > self._deadline:
            raise error
        self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)
        await self._backend.sleep(pause)

    def note_progress(self) -> None:
        self._deadline = None
        self._pause = _FIRST_PAUSE_SECONDS


class Api:
    """Calls one client's server, through the backend that makes the calls sync or async."""

    def __init__(self, client: Client, backend: Backend) -> None:
        self.client = client
        self.backend = backend
        keep_freed_buffers()

    @classmethod
    def of(cls, client: "Client | Api | None") -> "Api":
        """Return the `Api` for a `client` option, which from a sync class is a blocking `Api`."""
        if isinstance(client, Api):
            return client
        from pinfold.sdk.transport.backends.asynchronous import AsyncBackend

        return cls(client or Client(), AsyncBackend())

    def backoff(self) -> Backoff:
        return Backoff(self.backend, self.client._retry_seconds)

    async def open(self, call: Call) -> Response:
        """Send `call`, and return a successful response, whose body the caller reads and closes."""
        backoff = self.backoff()
        while True:
            outcome = await self._attempt(call)
            if not isinstance(outcome, PinfoldError):
                return outcome
            if isinstance(outcome, CapacityError):
                self.client._on_busy(outcome)
            try:
                await backoff.wait_or_raise(outcome)
            except UnavailableError:
                self.client._has_answered = False  # Later calls, as in clean-up, then fail fast.
                raise

    async def json(self, call: Call) -> Json:
        """Send `call`, and return its answer as a JSON object."""
        backoff = self.backoff()
        while True:
            response = await self.open(call)
            try:
                return _parse(await _read(response, MAX_JSON_BYTES))
            except TransportError as error:
                if not _repeatable(call):
                    raise connection_lost(error) from error
                await backoff.wait_or_raise(connection_lost(error))

    async def records(self, call: Call) -> AsyncGenerator[Json, None]:
        """Yield the records of an ndjson response. An error among them is raised."""
        async with aclosing(read_records(await self.open(call), MAX_JSON_BYTES)) as records:
            async for record in records:
                if "error" in record:
                    raise error_from_record(record["error"])
                yield record

    async def save(self, response: Response, write: Callable[[Callable[[], bytes]], None]) -> None:
        """Call `write`, which may block, with a reader of the body. Then close `response`."""
        try:
            await self.backend.consume(response, write)
        except TransportError as error:
            raise connection_lost(error) from error
        finally:
            await response.close()

    async def outcome(self, call: Call, key: str, progress: Callable[[str], object] | None) -> Any:
        """Follow a stream that reports its progress, and return what is under `key` at its end."""
        async with aclosing(self.records(call)) as records:
            async for record in records:
                if key in record:
                    return record[key]
                if progress and "progress" in record:
                    progress(record["progress"])
        raise connection_lost(TransportError("the stream ended early"))

    async def pages(self, path: str, key: str, query: Json) -> AsyncGenerator[Json, None]:
        """Yield every item under `key` of a paged list."""
        cursor = None
        while True:
            page = await self.json(
                Call("GET", path, {**query, "limit": PAGE_SIZE, "cursor": cursor})
            )
            for item in page[key]:
                yield item
            if (cursor := page.get("pagination", {}).get("next")) is None:
                return

    async def _attempt(self, call: Call) -> Response | PinfoldError:
        """Send `call` once. Return its response or an error that is safe to retry; raise others."""
        try:
            origin, token = self.client._endpoint()
        except UnavailableError as error:
            return self._if_restarting(error)
        watchdog = Watchdog(origin, self.client._home, patience=self.client._retry_seconds)
        try:
            response = await self.backend.send(origin, _request(call, token, watchdog))
            self.client._has_answered = True
            if response.status < 300:
                return response
            body = await _read(response, _MAX_ERROR_BYTES)
        except ConnectError as error:
            return self._if_restarting(UnavailableError(f"Cannot reach {origin}: {error}."))
        except UnresponsiveError as error:
            doubt = "" if _repeatable(call) else " The call may still take effect."
            raise UnavailableError(f"{error}{doubt}", code=NO_ANSWER) from error
        except ReadTimeoutError as error:
            raise UnavailableError(f"{origin} did not answer in time.", code=NO_ANSWER) from error
        except TransportError as error:
            if _repeatable(call):
                return self._if_restarting(connection_lost(error))
            raise connection_lost(error) from error
        refused = error_from_response(response.status, body, response.header("Retry-After"))
        if isinstance(refused, CapacityError):
            return refused
        if isinstance(refused, UnavailableError) and _repeatable(call):
            return refused
        raise refused

    def _if_restarting(self, error: PinfoldError) -> PinfoldError:
        """Return `error` for a retry, or raise it if the server never answered (a wrong URL)."""
        if not self.client._has_answered:
            raise error
        return error


async def read_body(response: Response) -> AsyncGenerator[bytes, None]:
    """Stream the body of `response`, and close it."""
    try:
        while chunk := await response.receive_some():
            yield chunk
    except TransportError as error:
        raise connection_lost(error) from error
    finally:
        await response.close()


async def read_records(response: Response, limit: int) -> AsyncGenerator[Json, None]:
    """Stream an ndjson body, none of whose lines may pass `limit` bytes, and close it."""
    partial = b""
    async with aclosing(read_body(response)) as chunks:
        async for chunk in chunks:
            *lines, partial = (partial + chunk).split(b"\n")
            if len(partial) > limit:
                raise bad_response()
            for line in filter(None, lines):
                yield _parse(line)


def connection_lost(error: TransportError) -> UnavailableError:
    if isinstance(error, UnresponsiveError):
        return UnavailableError(f"{error} The call may have taken effect.", code=CONNECTION_LOST)
    return UnavailableError(
        f"Lost the connection to the server ({error}). The call may have taken effect.",
        code=CONNECTION_LOST,
    )


def bad_response() -> PinfoldError:
    return PinfoldError(
        "The answer is not one that a Pinfold server gives. Check PINFOLD_URL.", code="bad_response"
    )


def error_from_record(body: Json) -> PinfoldError:
    """Make the exception for an error that arrived inside a stream, after the status line."""
    fields = dict(body)
    return error_from_body(fields.pop("status", 500), fields)


def _repeatable(call: Call) -> bool:
    return call.idempotent or call.method == "GET"


def _request(call: Call, token: str, watch: Watch) -> Request:
    headers = {"Authorization": f"Bearer {token}", "Accept": call.accept, "User-Agent": "pinfold"}
    body: bytes | Iterator[bytes] | None = None
    if isinstance(call.body, Upload):
        headers["Content-Type"], body = call.body.content_type, call.body.open()
    elif call.body is not None:
        headers["Content-Type"], body = "application/json", json.dumps(call.body).encode()
    query = {
        name: json.dumps(value) if isinstance(value, bool) else value
        for name, value in present(**call.query or {}).items()
    }
    encoded = urlencode(query, doseq=True, errors="surrogateescape")
    target = f"{call.path}?{encoded}" if encoded else call.path
    return Request(call.method, target, headers, body, call.timeout, watch)


async def _read(response: Response, limit: int) -> bytearray:
    """Read and close the body. It is cut just over `limit` bytes, so that it fails to parse."""
    body = bytearray()
    try:
        while len(body) <= limit and (chunk := await response.receive_some()):
            body += chunk
    finally:
        await response.close()
    return body


def _parse(text: bytes | bytearray) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except ValueError:
        raise bad_response() from None
    if not isinstance(document, dict):
        raise bad_response()
    return document


def error_from_response(
    status: int, body: bytes | bytearray, retry_after: str | None = None
) -> PinfoldError:
    """Make the exception for a response whose status is an error."""
    try:
        error = error_from_body(status, _parse(body)["error"])
    except (PinfoldError, KeyError, TypeError, ValueError):
        # The answer is not Pinfold's, so a 404 must not pass for a missing sandbox or file.
        kinds = {429: CapacityError, **dict.fromkeys((502, 503, 504), UnavailableError)}
        error = kinds.get(status, PinfoldError)(
            f"Got HTTP status {status} from something other than Pinfold's API. "
            "Check PINFOLD_URL and any proxy.",
            code="bad_response",
        )
    if retry_after and retry_after.isdecimal():
        error.details["retryAfter"] = int(retry_after)
    return error
