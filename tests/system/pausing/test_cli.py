"""The commands that pause and copy processes, and what the others show of that."""

import json

import pytest

from tests.support.server import TINY

pytestmark = pytest.mark.container_only("doctor proves CRIU")


def test_pause_snapshot_and_fork(server, name):
    box, fork, drive, cli = name(), name(), name(), server.cli
    cli("create", box, "--pausable", "--image", TINY)
    command = cli("exec", box, "--detach", "--", "sleep", "1000").stdout.strip()
    cli("snapshot", "create", box, "--with-memory")
    assert "with memory" in cli("snapshot", "ls", box).stdout
    cli("pause", box)
    assert cli("ls", "--prefix", box).stdout.splitlines()[1].split()[:2] == [box, "paused"]
    assert "paused. It was paused on request." in cli("show", box).stdout
    cli("fork", box, fork, "--with-memory")
    assert command in cli("ps", fork).stdout

    cli("drive", "create", drive)
    cli("update", box, "--mount", f"{drive}:/d")
    [said] = cli("exec", box, "--", "true").stderr.splitlines()
    assert said.startswith(f"pinfold: Sandbox {box}: Its saved processes could not be restored")

    checks = json.loads(cli("doctor", "--json", check=False).stdout)
    [proof] = [each["finding"] for each in checks if each["name"] == "pausing"]
    assert proof == "CRIU saved and restored a container"
