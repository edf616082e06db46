"""The server is killed after each step of each operation. Nothing acknowledged is lost or leaks."""

import itertools
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from tests.support import leftovers
from tests.support.api import DRIVES, SANDBOXES, SNAPSHOTS, ApiError, Box
from tests.support.server import eventually, scaled
from tests.system.state.conftest import clear

MOUNTS = {"/d": {"drive": "d"}, "/k": {"drive": "k", "keepPaths": ["f"]}}
PLACES = ("/tmp/f", "/d/f", "/k/f")


class Mortal:
    def __init__(self, server, process):
        self.server, self._process = server, process
        self._fuse = server.home / "fuse"
        self.revive()

    def revive(self):
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        self.server.connect()
        eventually(self._answers)

    def deaths(self, arrange, act):
        """Yields what `arrange` made, once the server has died in `act` and been started again."""
        steps = []
        for number in itertools.count(step=scaled(1, microvm=3)):
            api = self.server.api
            for drive in "dk":
                api.drive(drive)
            subject = arrange(api)
            self._fuse.write_text(str(number))
            with suppress(httpx.TransportError):
                act(subject)
            step = self._fuse.read_text()
            self._fuse.unlink()
            if step.isdigit() and self._answers():
                clear(self.server)
                assert len(steps) >= scaled(3, microvm=1), steps
                return
            steps.append(step)
            self.server.kill()
            self.revive()
            leftovers.assert_none(self.server)
            yield subject
            clear(self.server)

    def _answers(self):
        with suppress(httpx.TransportError):
            return self.server.api.get("/health")
        return None


@pytest.fixture
def mortal(site):
    site.stop()
    command = [sys.executable, "-m", "tests.system.state.mortal"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=site.env) as process:
        try:
            yield Mortal(site, process)
        finally:
            site.stop()
    site.start()


def working(api):
    box = api.create(name="box", mounts=MOUNTS, keepLastSnapshots={"count": 1})
    box.snapshot(stop=False)
    for place in PLACES:
        box.write(place, b"work")
    return box


def stopped(api):
    box = working(api)
    box.stop()
    return box


def find(api, name="box", **params):
    with suppress(ApiError):
        return Box(api, api.get(f"{SANDBOXES}/{name}", **params))
    return None


def assert_work_is_there(api):
    box = find(api, resume=True)
    assert [box.read(place) for place in PLACES] == [b"work"] * 3


def heads(api):
    return [api.get(f"{DRIVES}/{name}")["drive"]["version"] for name in "dk"]


@pytest.mark.slow
def test_create(mortal):
    for _ in mortal.deaths(lambda api: api, lambda api: api.create(name="box", mounts=MOUNTS)):
        api = mortal.server.api
        assert heads(api) == [0, 0]
        box = find(api) or api.create(name="box", mounts=MOUNTS)
        assert box.sh("touch /d/f; echo works") == "works\n"


@pytest.mark.slow
def test_resume(mortal):
    for _ in mortal.deaths(stopped, Box.resume):
        assert_work_is_there(mortal.server.api)
        assert heads(mortal.server.api) == [1, 1]


def test_stop_and_commit(mortal):
    for _ in mortal.deaths(working, Box.stop):
        api = mortal.server.api
        box = find(api)
        assert (box.session["pinfoldStopReason"]["code"], heads(api)) == ("stopped", [1, 1])
        assert_work_is_there(api)


@pytest.mark.parametrize("stop", [True, False])
@pytest.mark.slow
def test_snapshot(mortal, stop):
    for _ in mortal.deaths(working, lambda box: box.snapshot(stop=stop)):
        api = mortal.server.api
        assert find(api).session["status"] == ("stopped" if stop else "running")
        assert [s["status"] for s in api.get(SNAPSHOTS)["snapshots"]].count("created") == 1
        assert_work_is_there(api)


@pytest.mark.slow
def test_reader_under_a_writer(mortal):
    def read(box):
        box.api.create(name="reader", mounts={"/d": {"drive": "d", "mode": "snapshot"}})

    for _ in mortal.deaths(working, read):
        assert_work_is_there(mortal.server.api)


@pytest.mark.slow
def test_delete(mortal):
    for _ in mortal.deaths(working, lambda box: box.delete(deleteOrphanSnapshots=True)):
        api = mortal.server.api
        assert (find(api), heads(api)) == (None, [1, 1])
        assert {each["status"] for each in api.get(SNAPSHOTS)["snapshots"]} == {"deleted"}
        assert api.create(mounts=MOUNTS).sh("cat /d/f /k/f") == "workwork"
