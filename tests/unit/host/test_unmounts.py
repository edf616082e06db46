"""Roots are closed in groups. A pipe's write end stands for a root, since its closing shows."""

import asyncio
import os

import pytest

from pinfold.host.engines.container import unmounts
from pinfold.host.engines.container.unmounts import GROUP, Unmounts

pytestmark = pytest.mark.anyio


@pytest.fixture
def closing(monkeypatch):
    """Starts to close a new root, and returns the task and a check of whether it is closed."""
    monkeypatch.setattr(unmounts, "PAUSE_S", 3600)
    shared, ends = Unmounts(), []

    def start():
        ours, root = os.pipe2(os.O_NONBLOCK)
        ends.append(ours)

        def is_closed():
            try:
                return os.read(ours, 1) == b""
            except BlockingIOError:
                return False

        return asyncio.create_task(shared.close(root)), is_closed

    yield start
    for each in ends:
        os.close(each)


async def test_the_first_root_goes_at_once_and_the_next_wait_for_a_full_group(closing):
    first, is_closed = closing()
    await first
    assert is_closed()
    group = [closing() for _ in range(GROUP - 1)]
    await asyncio.sleep(0.05)
    assert not any(is_closed() for _, is_closed in group)
    group.append(closing())
    await asyncio.gather(*(task for task, _ in group))
    assert all(is_closed() for _, is_closed in group)


async def test_a_group_that_never_fills_goes_after_the_pause(closing, monkeypatch):
    monkeypatch.setattr(unmounts, "PAUSE_S", 0.01)
    roots = [closing() for _ in range(3)]
    await asyncio.gather(*(task for task, _ in roots))
    assert all(is_closed() for _, is_closed in roots)


async def test_a_cancelled_wait_still_closes_its_root(closing):
    await closing()[0]
    task, is_closed = closing()
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert is_closed()
