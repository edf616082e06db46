"""What a wall clock that steps, or a month that passes, does to stored work."""

import json

import pytest

from pinfold.model.units import MINUTE_MS
from tests.support.api import DRIVES, EXTRAS, SANDBOXES, SNAPSHOTS
from tests.support.clock import DAY, HOUR, clocked_server
from tests.support.server import eventually
from tests.system.state.conftest import clear


@pytest.fixture(scope="module")
def _clocked(tmp_path_factory):
    with clocked_server(tmp_path_factory.mktemp("clock")) as server:
        yield server


@pytest.fixture
def site(_clocked):
    yield _clocked
    clear(_clocked)


def kept(api):
    found = api.everything(SNAPSHOTS, "snapshots", sortOrder="asc")
    return [each["id"] for each in found if each["status"] == "created"]


def collected(api):
    removed = api.post(f"{EXTRAS}/gc")["removed"]
    return sorted(each["name"] for each in removed if each["kind"] not in ("image", "volume"))


def let_the_gap_stand(server):
    """As when the server has run for three days since the clock jumped."""
    server.stop()
    if (path := server.home / "clock.json").exists():
        state = json.loads(path.read_text())
        path.write_text(json.dumps(state | {"gaps": []}))
    server.start()


def test_after_a_month_a_stopped_sandbox_and_a_taken_snapshot_are_still_there(site):
    box = site.api.create()
    superseded = box.stop()["snapshot"]["id"]
    taken = box.resume().snapshot(stop=False)["id"]
    box.write("f", b"my only copy")
    current = box.stop()["snapshot"]["id"]
    site.step_clock(31 * DAY)
    assert collected(site.api) == []
    let_the_gap_stand(site)
    assert (collected(site.api), kept(site.api)) == ([superseded], [taken, current])
    assert box.resume().read("f") == b"my only copy"


@pytest.mark.parametrize("while_down", [False, True])
def test_a_jump_ahead_warns_and_deletes_and_stops_nothing_at_once(site, while_down):
    api = site.api
    brief = api.create(name="brief", snapshotExpiration=10 * DAY)
    snapshot = brief.stop()["snapshot"]["id"]
    api.create(name="spent", persistent=False).stop()
    api.drive("idle", idleExpiration=10 * DAY)
    running = api.create(persistent=False, timeout=HOUR)
    assert "stopped (files expire in " in site.cli("ls").stdout

    if while_down:
        site.kill()
    site.step_clock(400 * DAY)
    if while_down:
        site.start()
    assert collected(api) == []
    events = api.request("GET", f"{EXTRAS}/events", params={"after": 0, "follow": False}).text
    told = [each for each in map(json.loads, events.splitlines()) if "expiring" in str(each)]
    assert [(each["type"], each.get("snapshotId"), each.get("drive")) for each in told[-2:]] == [
        ("snapshot.expiring", snapshot, None),
        ("drive.expiring", None, "idle"),
    ]
    # What is made after the jump ages as usual.
    fleeting = running.snapshot(stop=False, expiration=1)["id"]
    assert eventually(lambda: collected(api)) == [fleeting]
    session = running.refresh().session
    left = session["expiresAt"] - session["updatedAt"]
    assert (session["status"], HOUR - 5 * MINUTE_MS < left <= HOUR) == ("running", True)

    let_the_gap_stand(site)
    assert collected(api) == sorted([snapshot, "brief", "idle", "spent"])
    assert api.everything(DRIVES, "drives") == []


def test_an_expiry_that_was_asked_for_is_announced_once_and_well_before(site):
    def announcements():
        site.api.post(f"{EXTRAS}/gc")
        query = {"after": 0, "follow": False}
        lines = site.api.request("GET", f"{EXTRAS}/events", params=query).text.splitlines()
        return [line for line in lines if "snapshot.expiring" in line and snapshot in line]

    snapshot = site.api.create().snapshot(expiration=30 * DAY)["id"]
    site.step_clock(22 * DAY)
    assert announcements() == []
    site.step_clock(2 * DAY)
    (told,) = announcements()
    assert ("expires in 5d" in told, announcements()) == (True, [told])


@pytest.mark.parametrize("restart", [False, True])
def test_a_step_back_upsets_no_order(site, restart):
    api = site.api
    box = api.create(name="first", keepLastSnapshots={"count": 2})
    box.run("echo", "older")
    taken = [box.snapshot(stop=False)["id"] for _ in range(2)]
    site.step_clock(-HOUR)
    if restart:
        site.restart()
    box.run("echo", "latest")
    assert site.cli("logs", "first").stdout == "latest\n"
    taken += [box.snapshot(stop=False)["id"] for _ in range(2)]
    assert kept(api) == taken[2:]

    earlier = box.id
    box.stop()
    later = box.resume().id
    api.create(name="second")
    sessions = api.everything(f"{SANDBOXES}/sessions", "sessions", name="first", limit=1)
    names = [each["name"] for each in api.everything(SANDBOXES, "sandboxes", limit=1)]
    assert ([each["id"] for each in sessions], names) == ([later, earlier], ["second", "first"])


def test_a_step_back_does_not_put_off_a_deadline(site):
    box = site.api.create(timeout=3000)
    site.step_clock(-HOUR)
    eventually(lambda: box.refresh().session["status"] == "stopped")
