"""Unit tests run without root, so none of them may have a server."""

import pytest

from tests.support.server import Server


def _refuse(*_arguments, **_options):
    pytest.fail("A unit test may not use a server. Move it to tests/system.", pytrace=False)


@pytest.fixture(scope="session")
def server():
    """Hides the shared server, and with it every fixture that is built on it."""
    _refuse()


@pytest.fixture(scope="module", autouse=True)
def _no_private_server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Server, "__init__", _refuse)
        yield
