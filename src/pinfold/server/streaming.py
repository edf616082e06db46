"""Responses that go on for as long as the client stays."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

T = TypeVar("T")

NDJSON = "application/x-ndjson"


class Stream(Response):
    """Unlike Starlette's, this closes its source, and calls `on_end` however it ends."""

    def __init__(
        self,
        chunks: AsyncGenerator[bytes],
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
        """A failure before the first chunk is raised here, while it can still set the status."""
        return cls(chunks, media_type, first=await anext(chunks, b""))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(ClientDisconnect):
                await while_connected(receive, self._send_all(send))
        finally:
            self._on_end()
            await self._chunks.aclose()

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if self._first:
            await send({"type": "http.response.body", "body": self._first, "more_body": True})
        async for chunk in self._chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels `work`, and raises ClientDisconnect, if the client leaves first."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not finished:
            limit.reschedule(0)

    finished = False
    try:
        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(watch())
            try:
                return await work
            finally:
                finished = True
                watcher.cancel()
    except TimeoutError:
        if limit.expired():
            raise ClientDisconnect from None
        raise
