"""The worker process: what comes back from it, and what happens when it or its caller goes."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from pinfold.host.linux.process import Process
from pinfold.host.worker import Worker, shared
from pinfold.model.errors import UnavailableError

pytestmark = pytest.mark.anyio

_BUSY_SERVER = """
import asyncio, os, time
from pinfold.host.worker import Worker

async def main():
    worker = Worker(["os"])
    pid = await worker.call(os.getpid)
    calls = [asyncio.create_task(worker.call(time.sleep, 60)) for _ in range(100)]
    await asyncio.sleep(0)
    print(pid, flush=True)
    await asyncio.wait(calls)

asyncio.run(main())
"""


@pytest.fixture
async def worker():
    yield (worker := Worker(["os"]))
    await worker.close()


def connected_pair():
    return list(socket.socketpair())


class ParticularError(Exception):
    """Pickling it works, but unpickling does not."""

    def __init__(self, one, other):
        super().__init__(f"{one} {other}")


def raise_particular():
    raise ParticularError("quite", "particular")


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


async def test_a_call_after_its_close_starts_no_other(worker):
    await worker.close()
    with pytest.raises(UnavailableError, match="stopping"):
        await worker.call(os.getpid)


async def test_it_ends_with_its_server_though_every_thread_is_busy():
    pipe = asyncio.subprocess.PIPE
    server = await asyncio.create_subprocess_exec(sys.executable, "-c", _BUSY_SERVER, stdout=pipe)
    async with Process(int(await server.stdout.readline())) as orphan, asyncio.timeout(20):
        server.kill()
        await server.wait()
        await orphan.wait()


async def test_an_answer_that_cannot_be_read_fails_only_its_call(worker):
    pid = await worker.call(os.getpid)
    call = asyncio.create_task(worker.call(raise_particular))
    await asyncio.wait([call], timeout=20)
    with pytest.raises(TypeError, match="ParticularError"):
        call.result()
    assert await worker.call(os.getpid) == pid


async def test_a_function_that_it_lacks_fails_only_that_call(worker, monkeypatch):
    """A worker that is replaced after an upgrade has other code than its server."""
    pid = await worker.call(os.getpid)
    monkeypatch.setattr(connected_pair, "__qualname__", "renamed")
    monkeypatch.setitem(globals(), "renamed", connected_pair)
    with pytest.raises(UnavailableError, match="pinfold server restart"):
        await worker.call(connected_pair)
    assert await worker.call(os.getpid) == pid
