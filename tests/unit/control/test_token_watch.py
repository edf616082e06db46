"""A token's watch ends a request's waits, and keeps nothing of them."""

import asyncio
import gc
import weakref

import pytest

from pinfold.control.auth.revocation import TokenWatch
from pinfold.model.tokens import Caller

pytestmark = pytest.mark.anyio


async def waiting():
    watch = TokenWatch(Caller(project="p", subject="", expires_at=0))
    task = asyncio.create_task(watch.unless_ended(asyncio.Event().wait))
    await asyncio.sleep(0)
    return watch, task


async def test_a_wait_ends_with_its_token():
    watch, task = await waiting()
    watch.end()
    assert await task is None


async def test_a_cancelled_wait_is_freed_without_the_garbage_collector():
    _, task = await waiting()
    task.cancel()
    task = weakref.ref(task)
    gc.disable()
    try:
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        assert task() is None
    finally:
        gc.enable()
