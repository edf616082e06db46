import contextlib
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.api import SANDBOXES
from tests.support.browser import chromium
from tests.support.online import online_server
from tests.system.dashboard.visitor import OTHER_SITE, Visitor

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def _site():
    """The browser is inside the made-up internet too, where the server's loopback is."""
    with online_server() as server, server.internet.host.entered():
        loopback = urlsplit(server.url).hostname.partition(".")[0]
        with chromium(f"{loopback}.*", mapped=[OTHER_SITE]) as browser:
            yield server, browser


@pytest.fixture
def site(_site):
    return _site[0]


@pytest.fixture
def visit(_site):
    """Opens a new browser profile. No page may run an alert, break its policy or throw."""
    server, browser = _site
    visitors = []
    with contextlib.ExitStack() as stack:

        def make():
            visitors.append(Visitor(server, stack.enter_context(browser.new_context())))
            return visitors[-1]

        yield make
    assert [fault for each in visitors for fault in each.faults] == []


@pytest.fixture
def project(site):
    """The API of a project that has no sandboxes yet, with a token that is no operator's."""
    api = site.api_for("default")
    yield api
    for each in api.everything(SANDBOXES, "sandboxes"):
        api.delete(f"{SANDBOXES}/{each['name']}", deleteOrphanSnapshots=True)


@pytest.fixture
def ui(visit, project):
    return visit().sign_in(project)
