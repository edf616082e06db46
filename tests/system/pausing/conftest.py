import uuid

import pytest

import pinfold
from tests.support.server import TINY, eventually

COUNT = 'n=0; while read -r word; do n=$((n+1)); echo "$n $word"; done'
"""A script whose count exists only in its memory."""


def client_of(server):
    return pinfold.Client(url=server.url, token=server.token)


def counter(sandbox):
    return sandbox.start(COUNT, shell=True, open_stdin=True)


def printed(command):
    return b"".join(chunk.data for chunk in command.output(follow=False)).decode()


def count(command, word):
    """Has a counter count a word, and returns the number that it gave."""
    command.write_stdin(f"{word}\n")
    eventually(lambda: printed(command).endswith(f" {word}\n"))
    return int(printed(command).split()[-2])


@pytest.fixture
def client(server):
    return client_of(server)


@pytest.fixture
def name(client):
    """Makes names for sandboxes and drives, which are deleted after the test."""
    prefix = f"pause-{uuid.uuid4().hex[:8]}"
    yield lambda: f"{prefix}-{uuid.uuid4().hex[:6]}"
    for sandbox in pinfold.Sandbox.list(prefix=prefix, client=client):
        sandbox.delete(snapshots="all")
    for drive in pinfold.Drive.list(prefix=prefix, client=client):
        drive.delete()


@pytest.fixture
def pausable(client, name):
    """Creates a pausable sandbox, by default of the tiny image."""

    def make(**options):
        options = {"image": TINY, "memory": "256M", "timeout": "30m", "pausable": True} | options
        if "idle" in options:
            del options["timeout"]
        return pinfold.Sandbox.create(name(), client=client, **options)

    return make


@pytest.fixture(scope="session")
def criu(server):
    """Fetched from here, since a server in the made-up internet cannot."""
    pinfold.Engines.prepare_pausing(client=client_of(server))
