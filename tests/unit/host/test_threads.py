"""Blocking calls in threads: their outcomes, their number, and cancellation."""

import asyncio
import threading

import pytest

from pinfold.host.threads import Threads

pytestmark = pytest.mark.anyio


@pytest.fixture
def threads():
    yield (threads := Threads(2, "test"))
    threads.close()


async def test_a_call_gives_its_result_or_its_error_and_one_thread_serves_calls_in_turn(threads):
    assert await threads.run(divmod, 7, 2) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        await threads.run(divmod, 7, 0)
    used = {await threads.run(threading.get_ident) for _ in range(5)}
    assert len(used - {threading.get_ident()}) == 1


async def test_calls_overlap_up_to_the_limit(threads):
    pair = threading.Barrier(2, timeout=30)

    def meet():
        pair.wait()
        return threading.get_ident()

    assert len(set(await asyncio.gather(*(threads.run(meet) for _ in range(6))))) == 2


async def test_a_cancelled_caller_waits_for_its_call(threads):
    go_on = threading.Event()
    caller = asyncio.create_task(threads.run(go_on.wait, 30))
    for _ in range(3):
        await asyncio.sleep(0.01)
        caller.cancel()
    await asyncio.sleep(0.01)
    assert not caller.done()
    go_on.set()
    await asyncio.wait([caller])
    assert caller.cancelled()
