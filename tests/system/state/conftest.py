from pathlib import Path

import pytest

from tests.support import leftovers
from tests.support.api import DRIVES, SANDBOXES, SNAPSHOTS
from tests.support.server import Server, eventually, running


@pytest.fixture(scope="package", params=["btrfs", "directory"])
def driver(request):
    return request.param


@pytest.fixture(scope="package")
def _driver_server(driver):
    with running(Server(f'[storage]\ndriver = "{driver}"')) as private:
        yield private


def clear(server):
    """Delete everything through the API, and check that nothing is left of it."""
    api = server.api
    for path, key, label in (
        (SANDBOXES, "sandboxes", "name"),
        (SNAPSHOTS, "snapshots", "id"),
        (DRIVES, "drives", "name"),
    ):
        for each in api.everything(path, key, limit=100):
            if each.get("status") != "deleted":
                api.delete(f"{path}/{each[label]}")
    leftovers.assert_none(server)
    assert eventually(lambda: not leftovers.volumes(server))


@pytest.fixture
def site(_driver_server):
    """A server with each driver in turn. It starts empty, and must end so."""
    yield _driver_server
    clear(_driver_server)


@pytest.fixture
def api(site):
    return site.api


@pytest.fixture
def commit(api):
    """Runs a script as the writer of a drive, at /d, and ends."""

    def run(script, drive="d", sudo=False, **mount):
        box = api.create(persistent=False, mounts={"/d": {"drive": drive, **mount}})
        output = box.sh(script, cwd="/d", sudo=sudo)
        box.delete()
        return output

    return run


@pytest.fixture
def look(commit):
    """The output of a script that reads a drive."""
    return lambda script="cat *", drive="d", **mount: commit(
        script, drive, mode="snapshot", **mount
    )


_LONGEST = ("test_kills", "test_recovery", "test_model", "hostile_trees", "hundred")
_DECIDED_BY_THE_CATALOG = (
    *("test_creating_is_201", "test_a_second_writer", "test_of_twenty_racing", "test_racing_"),
    *("test_a_resume_whose", "test_a_resume_that", "test_keep_last", "test_evicted_"),
    *("test_the_tree_walks", "test_a_longer_expiration", "test_rolling_back_to_the_latest"),
    *("test_stops_leave_a_bounded", "test_a_sandbox_that_asks", "test_snapshots_that_a_delete"),
    *("test_a_restore_pushes", "test_what_a_stopped_sandbox", "test_a_snapshot_that_is_given"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The directory driver's turn is slow where it is long, or where the driver has no say."""
    for item in items:
        ours = item.path.parent == Path(__file__).parent and "directory" in item.name
        if ours and any(word in item.nodeid for word in _LONGEST + _DECIDED_BY_THE_CATALOG):
            item.add_marker(pytest.mark.slow)
