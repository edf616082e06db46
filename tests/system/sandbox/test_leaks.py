import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold.host.engines.container.staging import STAGING
from tests.support import leftovers
from tests.support.api import Api, refusal
from tests.support.server import eventually, scaled


def held(server):
    """What the server has, apart from its clients' connections and its growing logs."""
    proc = Path(f"/proc/{server.pid}")
    descriptors = []
    for fd in (proc / "fd").iterdir():
        descriptors.append(os.path.realpath(fd, strict=False).rpartition("/")[2].split(":[")[0])
    return {
        "descriptors": sorted(descriptors),
        "children": "".join(path.read_text() for path in proc.glob("task/*/children")).split(),
        "mounts": (proc / "mounts").read_text(),
        "files": sorted(
            p for p in Path(f"{proc}/root{server.home}").rglob("*") if "images" not in p.parts
        ),
    }


def cycles(server, count):
    api = Api(server.url, server.token)

    def cycle(number):
        box = api.create()
        box.write("f", b"%d" % number)
        assert box.sh("cat f; sleep 99 &") == str(number)
        box.start("sleep", "99")
        box.delete()

    with api.http, ThreadPoolExecutor(2) as pool:
        list(pool.map(cycle, range(count)))


@pytest.mark.slow
def test_two_hundred_lifecycles_leave_nothing(start_server):
    server = start_server()
    server.api.http.close()
    cycles(server, 4)
    leftovers.assert_none(server)
    before = eventually(lambda: (now := held(server)) == held(server) and now)
    cycles(server, scaled(200, microvm=16))
    leftovers.assert_none(server)
    assert (leftovers.processes(server), leftovers.cgroups(server.home)) == ([], [])
    assert eventually(lambda: len(held(server)["descriptors"]) <= len(before["descriptors"]))
    # btrfs lets go of a deleted volume's quota group a little later.
    assert eventually(lambda: set(held(server)["files"]) <= set(before["files"]), within=90)
    after = held(server)
    assert (after["mounts"], after["children"]) == (before["mounts"], before["children"])
    tables = ("sandboxes", "sessions", "commands", "snapshots", "mounts")
    assert [
        row for each in tables for row in leftovers.rows(server.home, f"SELECT * FROM {each}")
    ] == []


@pytest.mark.parametrize("missing", ["launcher", "empty/proc", "filter"])
def test_a_create_that_fails_at_any_stage_of_its_launch_leaves_nothing(start_server, missing):
    server = start_server()
    staged = Path(f"/proc/{server.pid}/root{STAGING}", missing)
    staged.rename(staged.with_suffix(".gone"))
    if missing == "launcher":
        # Its first steps make the socket and the cgroup, and then it is stuck with a short spec.
        staged.write_text(f'#!/bin/bash\nexec {STAGING}/launcher.gone "${{@:1:30}}"\n')
        staged.chmod(0o700)
    before = held(server)["children"]
    error = refusal(server.api.create, name="doomed")
    assert (error.status, "pinfold doctor" in error.message) == (503, True)
    assert (leftovers.of_sessions(server), leftovers.volumes(server)) == ({}, [])
    assert held(server)["children"] == before
    assert refusal(server.api.get, "/v2/sandboxes/doomed").status == 404
