"""A step of the clock costs a busy session nothing, between whichever two readings it falls."""

import asyncio
import contextlib
import itertools
import time
from types import SimpleNamespace

import pytest

from pinfold.control.catalog import Catalog
from pinfold.control.events.feed import Events
from pinfold.control.sandboxes.supervisor import Supervisor
from pinfold.control.sessions.clock import Clock
from pinfold.control.sessions.keep_alive import KeepAlive, Need
from pinfold.control.settings import Settings
from pinfold.control.vault import Vault
from pinfold.model.egress.policy import Policy
from pinfold.model.machine.execution import Resources
from pinfold.model.records import Session
from pinfold.model.units import DAY_MS, MINUTE_MS, now_ms

pytestmark = pytest.mark.anyio


def session_with_a_minute_left():
    names = dict.fromkeys(("id", "project", "sandbox_id", "sandbox_name", "region", "volume"), "a")
    names |= dict.fromkeys(("image_name", "image_digest", "cwd"), "a")
    times = dict.fromkeys(("requested_at", "created_at", "updated_at"), now_ms())
    rest = {"resources": Resources(1, 1, 1, 1), "env": {}, "network": Policy("deny-all")}
    return Session(**names, **times, **rest, status="running", timeout_ms=MINUTE_MS)


@pytest.mark.parametrize("readings_before_step", range(10))
async def test_it_is_extended_only_by_what_it_needs(tmp_path, monkeypatch, readings_before_step):
    never = asyncio.get_running_loop().create_future()
    live = SimpleNamespace(record=session_with_a_minute_left(), closed=never, killed=never)
    live.keep_alive = KeepAlive(Settings(), lambda: live.record)
    extensions = []

    async def extend(project, session_id, more_ms):
        extensions.append(more_ms)

    catalog = Catalog(tmp_path / "catalog", Vault(tmp_path), Settings(), Events())
    with contextlib.closing(catalog), live.keep_alive.held(lambda: Need(120)):
        await catalog.write(lambda tables: tables.sessions.insert(live.record))
        clock = Clock(tmp_path / "clock.json", catalog, {live.record.id: live})
        supervisor = Supervisor(*[None] * 5, clock, None, SimpleNamespace(extend=extend))
        real, readings = time.time_ns, itertools.count()
        step_ns = 2 * DAY_MS * 1_000_000
        monkeypatch.setattr(
            time, "time_ns", lambda: real() + step_ns * (next(readings) >= readings_before_step)
        )
        for _ in range(2):
            await supervisor._enforce_deadline(live)
    assert extensions
    assert all(MINUTE_MS <= each < 2 * MINUTE_MS for each in extensions)
