"""Shields running work from cancellation, and runs tasks beside or against each other."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import TypeVar

T = TypeVar("T")


class Uncancellable(asyncio.Future[T]):
    """A task that is cancelled while it awaits this future is told so once the future is done."""

    def cancel(self, msg: object = None) -> bool:
        return False


async def uninterrupted(work: Awaitable[T]) -> T:
    """Finish `work`. A cancellation that comes meanwhile is raised afterwards."""
    task, over = asyncio.ensure_future(work), Uncancellable[None]()
    if not task.done():
        task.add_done_callback(lambda _: over.set_result(None))
        try:
            await over
        except asyncio.CancelledError as cancellation:
            raise cancellation from task.exception()
    return task.result()


@contextlib.asynccontextmanager
async def meanwhile(work: Awaitable[object]) -> AsyncIterator[None]:
    """Do `work` during the block, and wait for its end. If both fail, the block's error is raised.

    It is never cancelled, so a clean-up after the block finds all that either has made.
    """
    task = asyncio.ensure_future(work)
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):
            await uninterrupted(task)
        raise
    await uninterrupted(task)


async def first_of(*works: Awaitable[T]) -> T:
    """Return the outcome of whichever ends first. The others are cancelled, and waited for."""
    tasks = [asyncio.ensure_future(each) for each in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if not task.cancelled()).result()
