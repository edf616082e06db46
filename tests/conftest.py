import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.api import SANDBOXES, ApiError
from tests.support.online import online_server
from tests.support.server import Server

pytest_plugins = [
    "tests.support.no_kvm",
    "tests.support.order",
    "tests.support.restored_pass",
    "tests.support.second_pass",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def _remove(server):
    log = server.remove()
    assert "Traceback" not in log, log


def _set_up(server):
    # tests/vm has no network to build the images with.
    server.cli(*(["server", "start"] if "PINFOLD_TEST_NO_BUILTINS" in os.environ else ["setup"]))
    return server.connect().add_tiny_image()


def _reused(home):
    """For work on one test: the images stay from run to run, and the server has today's code."""
    home.mkdir(exist_ok=True)
    shared = Server("[pool]", home=home)
    yield _set_up(shared)
    shared.cli("server", "stop", "--sandboxes")


@pytest.fixture(scope="session")
def server():
    """One server for most tests, with the built-in images, the tiny one and a warm pool."""
    if kept := os.environ.get("PINFOLD_TEST_REUSE"):
        yield from _reused(Path(kept))
        return
    shared = Server("[pool]")
    try:
        yield _set_up(shared)
    finally:
        _remove(shared)


@pytest.fixture
def start_server():
    """Starts private servers, which have the tiny image alone. `config` joins config.toml."""
    with contextlib.ExitStack() as stack:

        def start(config="", *, home=None, image=True):
            private = Server(config, home=home)
            stack.callback(_remove, private)
            private.start()
            return private.add_tiny_image() if image else private

        yield start


@pytest.fixture
def create(server):
    """Creates sandboxes on the shared server, and deletes them after the test."""
    boxes = []

    def make(**body):
        boxes.append(server.api.create(**body))
        return boxes[-1]

    yield make
    for box in boxes:
        with contextlib.suppress(ApiError):
            box.delete(deleteOrphanSnapshots=True)


@pytest.fixture
def box(create):
    return create()


@pytest.fixture(scope="session")
def _online_server(server):
    # `server` has filled the cache of layers, so the built-in images need no network here.
    with online_server() as private:
        with private.internet.host.entered():
            private.api.request("POST", "/pinfold/v1/images/build")
        yield private


@pytest.fixture
def online(_online_server):
    """A server in the made-up internet at `.internet`. The test's own thread is inside too."""
    api = _online_server.api
    _online_server.internet.forget()
    with _online_server.internet.host.entered():
        yield _online_server
        for each in api.everything(SANDBOXES, "sandboxes"):
            api.delete(f"{SANDBOXES}/{each['name']}", deleteOrphanSnapshots=True)
