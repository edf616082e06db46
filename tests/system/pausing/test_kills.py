"""The server is killed after each step of a pause, a resume and a fork. No file is lost."""

import pytest

from tests.support.api import EXTRAS, Box, text_of
from tests.support.server import Server, eventually, running
from tests.system.pausing.conftest import COUNT
from tests.system.state.conftest import clear
from tests.system.state.test_kills import find
from tests.system.state.test_kills import mortal as mortal
from tests.system.state.test_kills import mortal_forks as mortal_forks

DUMP = "settle_output _commit"


@pytest.fixture
def site():
    with running(Server()) as private:
        yield private
        clear(private)


def working(api, **options):
    box = api.create(name="box", pausable=True, resources={"memory": 256}, **options)
    box.write("/tmp/f", b"work")
    box.counter = box.start("sh", "-c", COUNT, attachStdin=True)
    assert counts(box, box.counter) == 1
    return box


def writing(api):
    box = working(api, mounts={"/d": {"drive": "d"}})
    box.write("/d/f", b"work")
    return box


def pause(box):
    box.api.post(f"{EXTRAS}/sessions/{box.session['id']}/pause")
    return box


def counts(box, path):
    """Has a counter count once more, and returns its number. `path` may be another sandbox's."""
    command = f"{box.session_path}/cmd/{path.rpartition('/')[2]}"

    def lines():
        return text_of(box.logs(command, follow=False), "stdout").splitlines()

    before = len(lines())
    box.feed(command, b"word\n")
    return int(eventually(lambda: lines()[before:])[0].split()[0])


def test_pause(mortal):
    outcomes = set()
    for old in mortal.deaths(writing, pause, f"{DUMP} store_dump pause_commands destroy seal"):
        box = find(mortal.server.api)
        has_processes = box.sandbox["status"] == "running" or box.sandbox["pinfoldPaused"]
        outcomes.add((box.sandbox["status"], has_processes))
        box.resume()
        assert box.read("/tmp/f") == box.read("/d/f") == b"work"
        if has_processes:
            assert counts(box, old.counter) == 2
    assert ("running", True) in outcomes


@pytest.mark.slow
def test_resume(mortal):
    def paused(api):
        return pause(writing(api))

    for old in mortal.deaths(paused, Box.resume, "clone restore _commit"):
        box = find(mortal.server.api, resume=True)
        assert box.read("/tmp/f") == box.read("/d/f") == b"work"
        assert counts(box, old.counter) == 2


@pytest.mark.slow
def test_fork(mortal):
    def fork(box):
        box.fork(name="fork", withMemory=True)

    for old in mortal.deaths(working, fork, f"{DUMP} frozen clone restore"):
        for box in filter(None, (find(mortal.server.api), find(mortal.server.api, "fork"))):
            assert box.read("/tmp/f") == b"work"
            assert counts(box, old.counter) == 2
