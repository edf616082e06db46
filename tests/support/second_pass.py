"""`pytest --engine microvm`: the same tests, on servers whose sandboxes are microVMs by default."""

import inspect
import re
from fnmatch import fnmatchcase
from functools import cache

import pytest

from tests.support.api import Api
from tests.support.server import Server, scaled

CONTAINER_ONLY = {
    "tests/system/api/test_fuzzing.py::*": "its server allows containers alone",
    "tests/system/panes/test_real_agents.py::*": "emulation is too slow for them",
    "tests/system/vercel/test_examples.py::test_chromium*": "emulated, it overruns its timeout",
    # These are variants of tests that the pass has anyway, and differ in nothing that a VM sees.
    "tests/system/sdk/*[[]async*": "the async client sends what the sync one does",
    "tests/system/sdk/*[[]ASYNC*": "the async client sends what the sync one does",
    "tests/system/state/test_[kmr]*[[]directory*": "kills, the model and recovery have btrfs",
    "tests/system/transfer/test_round_trip.py::*[[][123]?]": "ten seeds are enough",
}
"""Like the marker, by a pattern of the test's id."""

_NAMES_ITS_ENGINES = ("tests/system/engines/", "tests/contract/engines/")
_TIMEOUT_S = 1200


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        choices=("container", "microvm"),
        default="container",
        help="the test servers' default. microvm leaves out the tests that it would not change",
    )


def pytest_configure(config):
    Server.engine = config.getoption("engine")
    Api.patience_s = scaled(Api.patience_s, microvm=_TIMEOUT_S)


def pytest_collection_modifyitems(config, items):
    if Server.engine == "container":
        return
    kept = {item for item in items if _depends_on_the_default(item) and not _container_only(item)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
    for item in items:
        item.add_marker(pytest.mark.timeout(_TIMEOUT_S))


@pytest.fixture(scope="session", autouse=True)
def _toolchain(request):
    """Installed from here, since servers in the made-up internet cannot."""
    if Server.engine == "microvm":
        server = request.getfixturevalue("server")
        engines = server.api.get("/pinfold/v1/engines")["engines"]
        assert [each["name"] for each in engines if each["default"]] == ["microvm"], server.home
        server.cli("setup", "--engine", "microvm")


def _container_only(item):
    listed = any(fnmatchcase(item.nodeid, pattern) for pattern in CONTAINER_ONLY)
    return listed or item.get_closest_marker("container_only")


def _depends_on_the_default(item):
    fixtures = [
        each.func for found in item._fixtureinfo.name2fixturedefs.values() for each in found
    ]
    return not item.nodeid.startswith(_NAMES_ITS_ENGINES) and any(
        map(_makes_a_server, [item.function, *fixtures])
    )


@cache
def _makes_a_server(function):
    return re.search(r"\b(Server|online_server)\(", inspect.getsource(function))
