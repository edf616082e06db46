"""The worker process: what comes back from it, and what happens when it or its caller goes."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from pathlib import Path

import pytest

from pinfold.host.worker import Worker, shared
from pinfold.model.errors import UnavailableError

pytestmark = pytest.mark.anyio


@pytest.fixture
async def worker():
    yield (worker := Worker(["os"]))
    await worker.close()


def connected_pair():
    return list(socket.socketpair())


async def test_results_errors_and_sockets_come_back(worker):
    assert await worker.call(os.getppid) == os.getpid()
    with pytest.raises(FileNotFoundError, match="missing"):
        await worker.call(os.stat, "/missing")
    near, far = await worker.call(connected_pair)
    with near:
        assert not near.get_inheritable()
        far.close()
        assert near.recv(1) == b""  # So the worker has kept no copy.


async def test_it_can_open_a_descriptor_of_ours(worker, tmp_path):
    with (tmp_path / "file").open("w+") as file:
        print("text", file=file, flush=True)
        assert await worker.call(Path(shared(file.fileno())).read_text) == "text\n"


async def test_more_calls_than_threads_each_get_their_own_answer(worker):
    assert await asyncio.gather(*(worker.call(abs, -n) for n in range(200))) == [*range(200)]


async def test_a_cancelled_caller_waits_for_its_call(worker, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    caller = asyncio.create_task(worker.call(fifo.read_text))
    await worker.call(os.getpid)
    caller.cancel()
    await worker.call(os.getpid)
    assert not caller.done()
    await worker.call(fifo.write_text, "go on")
    await asyncio.wait([caller])
    assert caller.cancelled()


async def test_its_death_fails_the_calls_under_way_and_the_next_call_replaces_it(worker):
    first = await worker.call(os.getpid)
    sleeping = asyncio.create_task(worker.call(time.sleep, 60))
    await worker.call(os.getpid)
    os.kill(first, signal.SIGKILL)
    with pytest.raises(UnavailableError, match="worker died"):
        await sleeping
    second = await worker.call(os.getpid)
    await worker.close()
    assert second != first
    with contextlib.suppress(ProcessLookupError):
        os.kill(second, 0)
        pytest.fail("the worker outlived its close")
