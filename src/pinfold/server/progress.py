"""Long work as a stream of ndjson: its steps, then its result or its failure."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from pinfold.model.errors import error_body
from pinfold.model.images import Progress
from pinfold.server.middleware.failures import as_pinfold_error
from pinfold.server.present import Json, encode
from pinfold.server.streaming import NDJSON, Stream

Work = Callable[[Progress], Coroutine[Any, Any, Json]]


def with_progress(work: Work) -> Stream:
    """The work is cancelled if the client leaves."""
    return Stream(_records(work), NDJSON)


async def _records(work: Work) -> AsyncGenerator[bytes]:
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
