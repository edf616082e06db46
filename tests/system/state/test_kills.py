"""The server is killed after each step of each operation. Nothing acknowledged is lost or leaks."""

import itertools
from contextlib import closing, suppress

import httpx
import pytest

from tests.support import leftovers
from tests.support.api import DRIVES, EXTRAS, SANDBOXES, SNAPSHOTS, ApiError, Box
from tests.support.fork_server import ForkServer
from tests.support.server import eventually, scaled
from tests.system.state.conftest import clear

MOUNTS = {"/d": {"drive": "d"}, "/k": {"drive": "k", "keepPaths": ["f"]}}
PLACES = ("/tmp/f", "/d/f", "/k/f")
BOOT = "_launch bind attach _commit"
STOP = "destroy seal create keep_paths _commit delete"
COPY = "frozen clone _commit"


class Mortal:
    """A server that dies after whichever step of its work the fuse names."""

    def __init__(self, server):
        self.server = server
        self._fuse = server.home / "fuse"
        self.revive()

    def revive(self):
        self.server.start()
        eventually(self._answers)

    def deaths(self, arrange, act, passes):
        """Yields what `arrange` made, once the server has died in `act` and been started again.

        `passes` names steps that `act` must take.
        """
        steps = []
        for number in itertools.count(step=scaled(1, microvm=3)):
            api = self.server.api
            for drive in "dk":
                api.drive(drive)
            subject = arrange(api)
            # Its deferred deletes would count as steps, and shift the numbers of the real ones.
            leftovers.assert_none(self.server)
            assert self._answers()
            self._fuse.write_text(str(number))
            with suppress(httpx.TransportError):
                act(subject)
            step = self._fuse.read_text()
            self._fuse.unlink()
            if step.isdigit() and self._answers():
                clear(self.server)
                assert len(steps) >= scaled(3, microvm=1), steps
                # A step that the server no longer takes under that name would go untested.
                assert set(scaled(passes.split(), microvm=[])) <= set(steps), steps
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


@pytest.fixture(scope="module")
def mortal_forks():
    with closing(ForkServer("tests.support.mortal")) as made:
        yield made


@pytest.fixture
def mortal(site, mortal_forks):
    site.stop()
    site.fork_server = mortal_forks
    try:
        yield Mortal(site)
    finally:
        site.fork_server = None
        site.restart()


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


def test_create(mortal):
    def create(api):
        api.create(name="box", mounts=MOUNTS)

    for _ in mortal.deaths(lambda api: api, create, f"create take_root {BOOT}"):
        api = mortal.server.api
        assert heads(api) == [0, 0]
        box = find(api) or api.create(name="box", mounts=MOUNTS)
        assert box.sh("touch /d/f; echo works") == "works\n"


def test_resume(mortal):
    for _ in mortal.deaths(stopped, Box.resume, f"clone {BOOT}"):
        assert_work_is_there(mortal.server.api)
        assert heads(mortal.server.api) == [1, 1]


def test_stop_and_commit(mortal):
    for _ in mortal.deaths(working, Box.stop, STOP):
        api = mortal.server.api
        box = find(api)
        assert (box.session["pinfoldStopReason"]["code"], heads(api)) == ("stopped", [1, 1])
        assert_work_is_there(api)


@pytest.mark.parametrize("stop", [True, False])
def test_snapshot(mortal, stop):
    for _ in mortal.deaths(working, lambda box: box.snapshot(stop=stop), STOP if stop else COPY):
        api = mortal.server.api
        assert find(api).session["status"] == ("stopped" if stop else "running")
        assert [s["status"] for s in api.get(SNAPSHOTS)["snapshots"]].count("created") == 1
        assert_work_is_there(api)


@pytest.mark.slow
def test_image_commit(mortal):
    images, home = f"{EXTRAS}/images", mortal.server.home

    def commit(box):
        box.api.post(f"{images}/commit", {"sandbox": box.name}, params={"name": "made"})

    for _ in mortal.deaths(working, commit, f"{COPY} merge derive_image"):
        api = mortal.server.api
        assert_work_is_there(api)
        if "made" in [each["name"] for each in api.get(images)["images"]]:
            copy = api.create(image="made", persistent=False)
            assert copy.read("/tmp/f") == b"work"
            copy.delete()
            api.delete(images, name="made")
        api.post(f"{EXTRAS}/gc", {})
        assert len(list(home.glob("images/sha256/*"))) == 1
        assert list(home.glob("images/sha256/*/drafts/*")) == []
    mortal.server.api.delete(images, name="made")


def test_reader_under_a_writer(mortal):
    def read(box):
        box.api.create(name="reader", mounts={"/d": {"drive": "d", "mode": "snapshot"}})

    for _ in mortal.deaths(working, read, f"{COPY} {BOOT}"):
        assert_work_is_there(mortal.server.api)


def test_delete(mortal):
    for _ in mortal.deaths(working, lambda box: box.delete(deleteOrphanSnapshots=True), STOP):
        api = mortal.server.api
        assert (find(api), heads(api)) == (None, [1, 1])
        assert {each["status"] for each in api.get(SNAPSHOTS)["snapshots"]} == {"deleted"}
        assert api.create(mounts=MOUNTS).sh("cat /d/f /k/f") == "workwork"


def test_a_live_fork_leaves_its_snapshot_only_if_it_exists(mortal):
    def fork(box):
        box.fork(name="fork", live=True)

    for _ in mortal.deaths(lambda api: api.create(name="box"), fork, COPY):
        api = mortal.server.api
        kept = [s for s in api.everything(SNAPSHOTS, "snapshots") if s["status"] != "deleted"]
        assert len(kept) == bool(find(api, "fork"))
