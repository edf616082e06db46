"""These responses go on for as long as the client stays, and their work ends when it leaves."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pinfold.model.errors import error_body
from pinfold.model.machine.images import Progress
from pinfold.server.routing.answers import Json, encode
from pinfold.server.routing.bulk import Parts, send_parts
from pinfold.server.routing.errors import as_pinfold_error
from pinfold.server.routing.routes import NDJSON

T = TypeVar("T")

_WATCHED_AFTER_S = 0.02
"""Most work is over by then, and never needs the task that watches its client."""


class Stream(Response):
    """A stream sends chunks. Unlike Starlette's, it always closes its source and calls `on_end`."""

    def __init__(
        self,
        chunks: AsyncGenerator[bytes | Parts],
        media_type: str,
        *,
        first: bytes = b"",
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.raw_headers = [
            (b"content-type", media_type.encode()),
            (b"x-content-type-options", b"nosniff"),
            (b"x-accel-buffering", b"no"),
        ]
        self._chunks = chunks
        self._first = first
        self._on_end = on_end

    @classmethod
    async def once_started(cls, chunks: AsyncGenerator[bytes], media_type: str) -> "Stream":
        """Wait for the first chunk, so that a failure before it can still set the status."""
        return cls(chunks, media_type, first=await anext(chunks, b""))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(ClientDisconnect):
                await while_connected(receive, self._send_all(scope, send))
        finally:
            self._on_end()
            await self._chunks.aclose()

    async def _send_all(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if self._first:
            await send({"type": "http.response.body", "body": self._first, "more_body": True})
        async for chunk in self._chunks:
            await send_parts(scope, send, chunk if isinstance(chunk, list) else [chunk])
        await send({"type": "http.response.body"})


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Await `work`. If the client leaves first, cancel it and raise ClientDisconnect."""
    watcher: asyncio.TimerHandle | asyncio.Task[None]

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not finished:
            limit.reschedule(0)

    def start_watching() -> None:
        nonlocal watcher
        watcher = asyncio.create_task(watch())

    finished, loop = False, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(None) as limit:
            watcher = loop.call_later(_WATCHED_AFTER_S, start_watching)
            try:
                return await work
            finally:
                finished = True
                watcher.cancel()
    except TimeoutError:
        if limit.expired():
            raise ClientDisconnect from None
        raise


async def first_of(*works: Awaitable[T]) -> T:
    """Return the result of whichever work ends first, and cancel the others."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    # If several ended at once, a failure of any of them is raised.
    return [task.result() for task in done].pop()


def with_progress(work: Callable[[Progress], Coroutine[Any, Any, Json]]) -> Stream:
    """Stream long work as ndjson: its steps, then its result or its failure."""

    async def records() -> AsyncGenerator[bytes]:
        steps: asyncio.Queue[str | None] = asyncio.Queue()
        task = asyncio.create_task(work(steps.put_nowait))
        task.add_done_callback(lambda _: steps.put_nowait(None))
        try:
            while (step := await steps.get()) is not None:
                yield encode({"progress": step}) + b"\n"
        finally:
            task.cancel()
        try:
            last = task.result()
        except Exception as error:
            failure = as_pinfold_error(error)
            last = {"error": {"status": failure.status, **error_body(failure)}}
        yield encode(last) + b"\n"

    return Stream(records(), NDJSON)
