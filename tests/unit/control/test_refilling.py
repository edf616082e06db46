"""When the pool boots and drops its blanks, on a machine whose figures the test sets."""

import asyncio
import errno
from collections import Counter
from types import SimpleNamespace

import pytest

from pinfold.control.capacity import pool as pool_module
from pinfold.control.capacity.admission import Admission
from pinfold.control.capacity.pool import Pool
from pinfold.control.capacity.unbound import Recipe
from pinfold.control.concurrency import Background
from pinfold.control.sandboxes.configuration import default_config
from pinfold.control.sessions.teardown import MAX_BACKLOG, Teardown
from pinfold.control.settings import Settings
from pinfold.host.engines.container.instance import Container
from pinfold.host.linux.process import spawn
from pinfold.model.capacity import Load
from pinfold.model.errors import UnavailableError
from pinfold.model.units import GIB, MIB

pytestmark = pytest.mark.anyio

SIZE = default_config(Settings()).resources
CONTAINER, MICROVM = Recipe("container", "image", SIZE), Recipe("microvm", "image", SIZE)


class Machine:
    def __init__(self, monkeypatch):
        self.memory, self.blanks = 0, Counter()
        self.discards_go_on = asyncio.Event()
        self.discards_go_on.set()
        monkeypatch.setattr(pool_module, "UnboundSession", lambda context: UnboundSession(self))
        monkeypatch.setattr(pool_module, "_LULL_S", 0)
        self.background = Background()
        self.teardown = Teardown(self.background)
        self.reclaimer = SimpleNamespace()
        self.host = SimpleNamespace(
            has_idle_cpu=lambda: True,
            envelope=SimpleNamespace(measure=lambda: Load(self.memory, GIB, 0, 9999, GIB, MIB)),
            volumes=SimpleNamespace(room=lambda: SimpleNamespace(level="ok")),
        )

    def start(self, **pool):
        # With this default, nothing is kept that was not asked for.
        self.settings = Settings.model_validate({"engine": {"default": "microvm"}, "pool": pool})
        self.admission = Admission(self, {})
        self.pool = Pool(self, self.admission)
        self.pool.start()

    def creating(self, recipe):
        return self.pool.serving(recipe, has_files=False, has_drives=False)

    def create(self, recipe):
        with self.creating(recipe):
            pass

    async def settled(self):
        for _ in range(3000):
            await asyncio.sleep(0)
        return +self.blanks


class UnboundSession:
    has_died = False

    def __init__(self, machine):
        self._machine = machine

    async def boot(self, recipe):
        self._recipe = recipe
        self._machine.blanks[recipe] += 1

    async def discard(self):
        await self._machine.discards_go_on.wait()
        self._machine.blanks[self._recipe] -= 1


@pytest.fixture
async def machine(monkeypatch):
    yield (machine := Machine(monkeypatch))
    await machine.background.close()


async def test_a_blank_is_booted_only_if_one_of_its_engine_fits(machine):
    machine.memory = 750 * MIB
    machine.start()
    machine.create(CONTAINER)
    machine.create(MICROVM)
    assert await machine.settled() == {CONTAINER: 2}


async def test_blanks_give_way_to_a_shortage_and_hold_up_no_delete(machine):
    machine.start(most=2 * MAX_BACKLOG, spare=MAX_BACKLOG + 1)
    machine.create(CONTAINER)
    assert await machine.settled() == {CONTAINER: MAX_BACKLOG + 1}
    machine.discards_go_on.clear()
    machine.memory = GIB
    machine.admission.occupancy()
    machine.background.start(machine.admission.rehearse("project", default_config(Settings())))
    await machine.settled()
    delete = machine.background.start(machine.teardown.defer(machine.settled))
    await machine.settled()
    assert delete.done()
    machine.discards_go_on.set()
    assert await machine.settled() == {}


async def test_an_image_stays_until_the_blanks_that_were_leaving_it_are_gone(machine):
    machine.start()
    machine.create(CONTAINER)
    await machine.settled()
    machine.discards_go_on.clear()
    machine.admission.on_shortage()
    removal = machine.background.start(machine.reclaimer.before_image_removal("image"))
    assert (await machine.settled(), removal.done()) == ({CONTAINER: 2}, False)
    machine.discards_go_on.set()
    assert (await machine.settled(), removal.done()) == ({}, True)


async def test_it_refills_behind_a_slow_create(machine, monkeypatch):
    monkeypatch.setattr(pool_module, "_SLOW_CREATE_S", 0, raising=False)
    monkeypatch.setattr(pool_module, "_LONGEST_WAIT_FOR_LULL_S", 999)
    machine.start()
    with machine.creating(MICROVM):
        machine.create(CONTAINER)
        assert await machine.settled() == {CONTAINER: 2}


async def test_it_refills_after_the_server_was_out_of_descriptors(machine):
    def fail():
        raise OSError(errno.EMFILE, "Too many open files")

    machine.host.has_idle_cpu = fail
    machine.start()
    await machine.settled()
    machine.host.has_idle_cpu = lambda: True
    machine.create(CONTAINER)
    assert await machine.settled() == {CONTAINER: 2}


@pytest.mark.parametrize("turns", range(3))
async def test_it_closes_just_after_a_create(machine, turns):
    machine.start()
    await machine.settled()
    machine.create(CONTAINER)
    for _ in range(turns):
        await asyncio.sleep(0)
    closing = machine.background.start(machine.pool.close())
    assert (await machine.settled(), closing.done()) == ({}, True)


async def test_a_blank_that_dies_as_it_is_taken_is_not_bound_by_its_pid(tmp_path):
    cgroup = SimpleNamespace(limit=lambda resources: None)
    container = Container(tmp_path / "socket", cgroup, None, Counter({0: 0}))
    async with spawn(["true"], [], {}) as container._init:
        pass
    with pytest.raises(UnavailableError, match="first process is gone"):
        await container.bind("name", SIZE)
