"""When the pool boots and drops unbound sessions, on a machine whose figures the test sets."""

import asyncio
import errno
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pinfold.control.capacity.admission import Admission
from pinfold.control.capacity.quotas import Quotas
from pinfold.control.catalog import schema
from pinfold.control.concurrency import Background
from pinfold.control.sandboxes.configuration import default_config
from pinfold.control.sessions import pool as pool_module
from pinfold.control.sessions.pool import Pool
from pinfold.control.sessions.unbound import Recipe
from pinfold.control.settings import Settings
from pinfold.control.storage.reclaim import MAX_BACKLOG, Reclaimer
from pinfold.host.engines.container.affinity import Affinities
from pinfold.host.engines.container.instance import Container
from pinfold.host.linux.process import spawn
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.capacity import Load
from pinfold.model.records import BaseImage
from pinfold.model.units import GIB, MIB

pytestmark = pytest.mark.anyio

SIZE = default_config(Settings()).resources
IMAGE = BaseImage("name", "image")
CONTAINER, MICROVM = Recipe("container", IMAGE, SIZE), Recipe("microvm", IMAGE, SIZE)


class Machine:
    def __init__(self, monkeypatch):
        self.memory, self.unbound = 0, Counter()
        self.discards_go_on = asyncio.Event()
        self.discards_go_on.set()
        monkeypatch.setattr(pool_module, "UnboundSession", lambda *_: UnboundSession(self))
        monkeypatch.setattr(pool_module, "_LULL_S", 0)
        self.background = Background()
        self.shortage = asyncio.Event()
        catalog = Mock()
        for rows in (
            "sessions",
            "mounts",
            "snapshots",
            "versions",
            "memory_volumes",
            "build_cache",
        ):
            getattr(catalog.read, rows).c = schema.sessions.c
        self.reclaimer = Reclaimer(catalog, None, self.background)
        self.host = SimpleNamespace(
            has_idle_cpu=lambda: True,
            envelope=SimpleNamespace(measure=lambda: Load(self.memory, GIB, 0, 9999, GIB, MIB)),
            volumes=SimpleNamespace(
                room=lambda: SimpleNamespace(level="ok"), clones_share_data=True
            ),
        )

    def start(self, **pool):
        # With this default, nothing is kept that was not asked for.
        self.settings = Settings.model_validate({"engine": {"default": "microvm"}, "pool": pool})
        quotas = Quotas(self.settings, Mock(), None)
        self.admission = Admission(self.settings, self.host.envelope, quotas, self.shortage)
        self.pool = Pool(
            self.settings,
            SIZE,
            Mock(),
            self.host,
            self.reclaimer,
            self.admission,
            None,
            self.background,
        )
        self.pool.start(self.shortage)

    def creating(self, recipe):
        return self.pool.take(recipe, has_drives=False)

    async def create(self, recipe):
        async with self.creating(recipe):
            pass

    async def settled(self):
        for _ in range(3000):
            await asyncio.sleep(0)
        return +self.unbound


class UnboundSession:
    has_died = False

    def __init__(self, machine):
        self._machine = machine

    async def boot(self, recipe):
        self._recipe = recipe
        self._machine.unbound[recipe] += 1
        self._machine.pinned_in_boot = {*self._machine.reclaimer._pins}

    async def write_etc_files(self, base):
        pass

    async def discard(self):
        await self._machine.discards_go_on.wait()
        self._machine.unbound[self._recipe] -= 1


@pytest.fixture
async def machine(monkeypatch):
    yield (machine := Machine(monkeypatch))
    await machine.background.close()


async def test_an_unbound_session_is_booted_only_if_one_of_its_engine_fits(machine):
    machine.memory = 750 * MIB
    machine.start()
    await machine.create(CONTAINER)
    await machine.create(MICROVM)
    assert await machine.settled() == {CONTAINER: 2}


async def test_unbound_give_way_to_a_shortage_and_hold_up_no_delete(machine):
    machine.start(most=2 * MAX_BACKLOG, spare=MAX_BACKLOG + 1)
    await machine.create(CONTAINER)
    assert await machine.settled() == {CONTAINER: MAX_BACKLOG + 1}
    machine.discards_go_on.clear()
    machine.memory = GIB
    machine.admission.occupancy()
    machine.background.start(machine.admission.rehearse("project", default_config(Settings())))
    await machine.settled()
    delete = machine.background.start(machine.reclaimer.defer(machine.settled))
    await machine.settled()
    assert delete.done()
    machine.discards_go_on.set()
    assert await machine.settled() == {}


async def test_an_image_stays_until_the_unbound_that_were_leaving_it_are_gone(machine):
    machine.start()
    await machine.create(CONTAINER)
    await machine.settled()
    machine.discards_go_on.clear()
    machine.shortage.set()
    await machine.settled()
    removal = machine.background.start(machine.pool.give_up_image("image"))
    assert (await machine.settled(), removal.done()) == ({CONTAINER: 2}, False)
    machine.discards_go_on.set()
    assert (await machine.settled(), removal.done()) == ({}, True)


async def test_a_guess_pins_a_snapshots_files_but_does_not_make_it_needed(machine):
    machine.start()
    machine.pool.expect(saved := Recipe("container", IMAGE, SIZE, "vol_saved"))
    assert await machine.settled() == {saved: 1}
    assert machine.pinned_in_boot == {"vol_saved"}


async def test_a_throwaway_session_is_admitted_on_a_full_server(machine):
    machine.start(most=0)
    limits = {"limits": {"sessions": 1}, "capacity": {"wait": "0s"}}
    quotas, settings = machine.admission.quotas, Settings.model_validate(limits)
    admission = Admission(settings, machine.host.envelope, quotas, machine.shortage)
    async with admission.admitted("project", default_config(settings)):
        pass
    machine.memory = GIB
    async with admission.admitted_briefly("container"):
        assert admission.occupancy().sessions == 1
    assert admission.occupancy().sessions == 1


async def test_it_refills_behind_a_slow_create(machine, monkeypatch):
    monkeypatch.setattr(pool_module, "_SLOW_CREATE_S", 0, raising=False)
    monkeypatch.setattr(pool_module, "_LONGEST_WAIT_FOR_LULL_S", 999)
    machine.start()
    async with machine.creating(MICROVM):
        await machine.create(CONTAINER)
        assert await machine.settled() == {CONTAINER: 2}


async def test_it_refills_after_the_server_was_out_of_descriptors(machine):
    def fail():
        raise OSError(errno.EMFILE, "Too many open files")

    machine.host.has_idle_cpu = fail
    machine.start()
    await machine.settled()
    machine.host.has_idle_cpu = lambda: True
    await machine.create(CONTAINER)
    assert await machine.settled() == {CONTAINER: 2}


@pytest.mark.parametrize("turns", range(3))
async def test_it_closes_just_after_a_create(machine, turns):
    machine.start()
    await machine.settled()
    await machine.create(CONTAINER)
    for _ in range(turns):
        await asyncio.sleep(0)
    closing = machine.background.start(machine.pool.close())
    assert (await machine.settled(), closing.done()) == ({}, True)


async def test_an_unbound_session_that_dies_as_it_is_taken_is_not_bound_by_its_pid(tmp_path):
    cgroup = SimpleNamespace(limit=lambda resources: None)
    container = Container(tmp_path / "socket", cgroup, None, Affinities(), None, None)
    async with spawn(["true"], [], {}) as container._init:
        pass
    with pytest.raises(UnavailableError, match="first process is gone"):
        container.bind("name", SIZE)
