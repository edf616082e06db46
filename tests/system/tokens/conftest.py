import contextlib

import pytest

from tests.support.server import Server, running
from tests.system.tokens.issuer import Issuer

MAIN_BRANCH = """
project = "ci-{repository}"
claims = { repository = "acme/*", ref = ["refs/heads/main", "refs/tags/*"] }
"""
OTHER_BRANCHES = """
project = "default"
claims = { repository = "acme/web" }
read_only = true
"""
DEPLOYMENTS = """
project = "deploy"
claims = { groups = "deployers" }
exchange_for = "2h"
"""


@pytest.fixture(scope="session")
def issuers():
    """A test that changes an issuer, or counts its fetches, has one to itself."""
    with contextlib.ExitStack() as stack:
        names = ("steady", "rotating", "flooded", "silent", "impostor")
        yield {name: stack.enter_context(Issuer()) for name in names}


@pytest.fixture(scope="session")
def guarded(issuers):
    """A server with the tiny image, which lists those issuers."""
    rules = [each.rule(MAIN_BRANCH) for each in issuers.values()]
    rules += [issuers["steady"].rule(each) for each in (OTHER_BRANCHES, DEPLOYMENTS)]
    with running(Server("".join(rules))) as private:
        yield private


@pytest.fixture
def box(guarded):
    made = guarded.api.create()
    yield made
    guarded.api.http.delete(made.path)
