"""The microVM engine saves and restores machines. dump_trials.py has the steps of each test."""

import subprocess
import sys

import pytest

from tests.support import leftovers

pytestmark = [pytest.mark.container_only("it names its engine"), pytest.mark.timeout(600)]


@pytest.fixture
def run(start_server, microvm, request):
    server = start_server()
    server.stop()

    def run(trial):
        command = [sys.executable, "-m", "tests.system.engines.dump_trials", server.home, trial]
        subprocess.run(command, check=True, cwd=request.config.rootpath)

    yield run
    left = leftovers.processes(server)
    server.start()
    assert not left


def test_forks_share_a_dump_and_diverge(run):
    run("forks_share_a_dump_and_diverge")


def test_drives_and_inner_connections_are_saved_too(run):
    run("drives_and_inner_connections_are_saved_too")


def test_a_machine_runs_on_however_a_dump_is_cut_short(run):
    run("a_full_tmpfs_fails_a_dump_and_then_the_server_dies_in_one")
    run("the_next_server_dies_after_a_dump")
    run("the_last_server_finds_it_running")
