import contextlib

import pytest

import pinfold
from tests.support.fixtures.engines import client as client
from tests.support.fixtures.engines import engine as engine
from tests.support.fixtures.engines import microvm as microvm
from tests.support.server import TINY
from tests.system.cli.conftest import cli as cli


@pytest.fixture
def make(client, microvm):
    """Creates microVMs of the tiny image, all of one size, so that they share a template."""
    with contextlib.ExitStack() as stack:

        def create(**options):
            usual = {"engine": "microvm", "client": client}
            usual |= {} if "snapshot" in options else {"image": TINY}
            return stack.enter_context(pinfold.Sandbox.create(**usual | options))

        yield create
