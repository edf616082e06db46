import asyncio
from types import SimpleNamespace

from pinfold.sdk.transport.backends import asynchronous


def test_the_watchdog_goes_on_ticking_under_plain_asyncio(monkeypatch):
    monkeypatch.setattr(asynchronous, "TICK_SECONDS", 0.001)

    async def wait_for_three_ticks():
        ticks = asyncio.Queue()
        watch = SimpleNamespace(tick=lambda: ticks.put_nowait(1), note_progress=lambda **_: None)

        async def answer():
            return [await ticks.get() for _ in range(3)]

        return await asyncio.wait_for(asynchronous.WatchedTask(watch).wait_for(answer()), 30)

    assert asyncio.run(wait_for_three_ticks()) == [1, 1, 1]
