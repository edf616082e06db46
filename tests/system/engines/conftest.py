import contextlib
import fcntl
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

import pinfold
from pinfold.control.settings import Settings
from pinfold.host.linux.files import closing_fd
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


@pytest.fixture
def own_cache(microvm):
    """The machine's, as hard links: replace a file to change it."""
    shared = Settings().images.cache
    with tempfile.TemporaryDirectory(dir=shared) as cache:
        (own := Path(cache, "microvm")).mkdir()
        with closing_fd(os.open(shared / "microvm", os.O_RDONLY)) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            subprocess.run(["cp", "-al", *shared.glob("microvm/*"), own], check=True)
        yield own
