"""The order in which floods and requests get the event loop."""

import asyncio
import time

import pytest

from pinfold.control.commands import fairness as module
from pinfold.control.commands.fairness import Fairness, Pace
from pinfold.model.units import MIB

pytestmark = pytest.mark.anyio


@pytest.fixture
def fairness(monkeypatch):
    """Requests stay new for as long as a test takes, however busy the machine is."""
    monkeypatch.setattr(module, "_NEW_FOR_S", 60)
    return Fairness()


async def is_held(pace, size):
    task = asyncio.create_task(pace.after_chunk(size))
    for _ in range(20):
        await asyncio.sleep(0)
    return not task.done(), task


async def test_a_flood_stands_aside_until_anothers_request_is_served(fairness):
    with fairness.serving("/sessions/sbx_other/cmd"):
        held, task = await is_held(Pace(fairness, "sbx_loud"), MIB)
        assert held
        assert not (await is_held(Pace(fairness, "sbx_modest"), 100_000))[0]
    await task


async def test_it_does_not_stand_aside_for_its_own_session(fairness):
    with fairness.serving("/sessions/sbx_loud/cmd"):
        assert not (await is_held(Pace(fairness, "sbx_loud"), MIB))[0]


async def test_requests_without_a_pause_cannot_stop_a_flood():
    fairness, chunks = Fairness(), 0

    async def flood():
        nonlocal chunks
        pace = Pace(fairness, "sbx_loud")
        while True:
            await pace.after_chunk(MIB)
            chunks += 1

    task, deadline = asyncio.create_task(flood()), time.monotonic() + 30
    while chunks < 20:
        assert time.monotonic() < deadline
        with fairness.serving("/next"):
            await asyncio.sleep(0.001)
    task.cancel()
