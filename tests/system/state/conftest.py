from pathlib import Path

import pytest

from tests.support import leftovers
from tests.support.api import DRIVES, SANDBOXES, SNAPSHOTS
from tests.support.server import Server, eventually


@pytest.fixture(scope="package", params=["btrfs", "directory"])
def driver(request):
    return request.param


@pytest.fixture(scope="package")
def _driver_server(driver):
    private = Server(f'[storage]\ndriver = "{driver}"')
    try:
        yield private.start().add_tiny_image()
    finally:
        log = private.remove()
    assert "Traceback" not in log, log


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


_SLOW_WITHOUT_BTRFS = ("test_kills", "test_recovery", "test_model", "hostile_trees", "hundred")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """By default, only btrfs gets the longest tests."""
    for item in items:
        ours = item.path.parent == Path(__file__).parent and "directory" in item.name
        if ours and any(word in item.nodeid for word in _SLOW_WITHOUT_BTRFS):
            item.add_marker(pytest.mark.slow)
