"""Read-only membership in sandboxes that an earlier release made, and may still be running."""

import subprocess

import pytest

import pinfold
from tests.support.server import TINY, Server
from tests.support.users import assert_only_reads, work_together
from tests.upgrade import releases


@pytest.mark.slow
def test_a_member_only_reads_whenever_it_was_made_read_only(release, monkeypatch):
    with releases.installed(release) as (_, python):
        server = Server()
        monkeypatch.setenv("PINFOLD_HOME", str(server.home))
        try:
            start = [python, "-m", "pinfold", "server", "start"]
            subprocess.run(start, env=server.env, cwd="/", check=True)
            server.connect().add_tiny_image()
            options = {"image": TINY, "persistent": True, "timeout": "20m"}
            stopped, running, later = (pinfold.Sandbox.create(**options) for _ in range(3))
            [team] = {work_together(each) for each in (stopped, running, later)}
            for sandbox in (stopped, running):
                sandbox.groups.add_member("team", "rev", read_only=True)
            stopped.stop()
            writing = later.as_user("rev").start(["sleep", "200"], cwd=team)

            server.restart()
            later.groups.add_member("team", "rev", read_only=True)
            assert writing.wait() == 137
            for sandbox in (stopped, running, later):
                assert_only_reads(sandbox, team)
        finally:
            log = server.remove()
    assert "Traceback" not in log, log
