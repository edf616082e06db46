import contextlib
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold.host.engines.container.staging import STAGING
from pinfold.host.linux.syscalls import visiting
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
def test_a_launch_that_fails_leaves_nothing(start_server, missing):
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


def test_a_launch_under_way_ends_with_its_server(start_server):
    server = start_server()
    staged = Path(f"/proc/{server.pid}/root{STAGING}/launcher")
    staged.rename(staged.with_suffix(".real"))
    os.mkfifo(fifo := server.home / "stall")
    # After its first step, the launcher waits for a reader that never comes.
    staged.write_text(f'#!/bin/sh\nexec {STAGING}/launcher.real "$1" "$2" write {fifo} x\n')
    staged.chmod(0o700)

    def launchers():
        return subprocess.run(["pgrep", "-f", f"real .* {fifo}"], capture_output=True).stdout

    with ThreadPoolExecutor(1) as thread:
        thread.submit(server.api.create)
        eventually(launchers)
        server.stop(signal.SIGKILL)
    eventually(lambda: not launchers(), within=20)
    leftovers.assert_none(server.start())


def test_sandboxes_start_within_their_shared_limits_after_the_roots_were_removed(start_server):
    """On cgroup v1, systemd removes empty cgroups whenever it reloads."""
    server = start_server("[capacity]\nprocesses = 5000")
    roots = json.loads((server.home / "run/cgroups.json").read_text())[-1]
    for root in set(roots.values()):
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(root)
    assert server.api.create().sh("echo ran") == "ran\n"
    assert Path(roots.get("pids") or roots[""], "pids.max").read_text() == "5000\n"


def test_a_thread_returns_from_a_containers_namespaces_even_after_an_error(server, create):
    def own():
        return [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in kinds], os.listdir("/")

    def visit():
        before = own()
        for kind in kinds:
            with (
                open(f"/proc/{pid}/ns/{kind}", "rb") as theirs,
                pytest.raises(KeyError),
                visiting(theirs.fileno(), kind),
            ):
                raise KeyError
            with (
                open(f"/proc/thread-self/ns/{kind}", "rb") as ours,
                pytest.raises(OSError, match="own"),
            ):
                visiting(ours.fileno(), kind).__enter__()
        return before == own()

    session = create().session["id"]
    kinds, pids = ("mnt", "net", "uts"), leftovers.processes(server)
    pid = next(each for each in pids if session in Path(f"/proc/{each}/cgroup").read_text())
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(visit).result()
