import contextlib
import os

import pytest

import pinfold
from tests.support.cli import Cli
from tests.support.server import TINY


@pytest.fixture
def cli_of():
    """Gives the `pinfold` executable for a server, and kills what was spawned through it."""
    made = []

    def make(server):
        made.append(Cli(server.env))
        return made[-1]

    yield make
    for process in (process for cli in made for process in cli.spawned):
        with process:
            process.kill()


def sandbox_on(server, **options):
    client = pinfold.Client(url=server.url, token=server.token)
    return pinfold.Sandbox.create(image=TINY, client=client, **options)


def output_on_disk(server, sandbox):
    """The bytes below `output/` of a sandbox that has run something."""
    ids = {
        command.id
        for each in sandbox.sessions()
        for command in sandbox.commands(session_id=each.id)
    }
    total = 0
    for directory, _, names in os.walk(server.home / "output"):
        for name in names if os.path.basename(directory) in ids else ():
            with contextlib.suppress(FileNotFoundError):
                total += os.path.getsize(f"{directory}/{name}")
    return total


def zeroes(mebibytes):
    return f"head -c {mebibytes << 20} /dev/zero"


def count_bytes(pipe):
    return sum(map(len, iter(lambda: pipe.read(1 << 20), b"")))
