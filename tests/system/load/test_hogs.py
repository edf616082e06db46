"""When what all sandboxes share runs out, the one that uses the most pays. Each hog is bounded."""

import json
import os
import signal
import time

import pytest

from tests.support import leftovers
from tests.support.api import SANDBOXES
from tests.support.server import Server, eventually

pytestmark = pytest.mark.container_only("a microVM is one process, whose size is fixed")

HOLD = "dd if=/dev/zero bs={}M count=1 2>/dev/null"
"""Keeps that much for as long as nobody reads it."""
SHARED = "that all sandboxes share ran out, and this sandbox used the most"


@pytest.fixture(scope="module")
def _shared():
    server = Server('[capacity]\nmemory = "1G"\nprocesses = 1000')
    try:
        yield server.start().add_tiny_image()
    finally:
        assert "Traceback" not in (log := server.remove()), log


@pytest.fixture
def shared(_shared):
    yield _shared
    for box in _shared.api.everything(SANDBOXES, "sandboxes"):
        _shared.api.delete(f"{SANDBOXES}/{box['name']}", deleteOrphanSnapshots=True)
    eventually(lambda: not leftovers.cgroups(_shared.home))


def hold(box, megabytes):
    """Returns a function that tells whether the process which holds that much still does."""
    box.start("sh", "-c", HOLD.format(megabytes) + " | { head -c 1 > held; sleep 300; }")
    box.sh("until [ -s held ]; do usleep 10000; done")
    return lambda: box.run("pidof", "dd").code == 0


def swarm(count, megabytes, *, before=""):
    """Ends with 137 once one of its processes has been killed, and the rest have grown."""
    one = f"{{ {HOLD.format(megabytes)}; echo >> lost; }} | {{ head -c 1 >> done; sleep 300; }}"
    grown = f"[ -s lost ] && [ $(cat done lost | wc -c) -ge {count} ]"
    wait = f"for i in $(seq 300); do {grown} && exit 137; usleep 100000; done"
    return f"{before}\nfor i in $(seq {count}); do {one} & done 2>/dev/null; {wait}"


@pytest.mark.parametrize(
    "script",
    [
        swarm(14, 80),
        swarm(14, 80, before="echo 0 > /proc/self/oom_score_adj"),
        swarm(140, 8),
    ],
    ids=["plain", "oom_score_adj", "small processes"],
)
def test_the_sandbox_with_the_most_memory_pays_and_is_told_why(shared, script):
    modest, hog = shared.api.create(), shared.api.create()
    still_holds = hold(modest, 150)
    ran = hog.run("sh", "-c", script, sudo=True)
    assert still_holds()
    assert ran.reason == "out_of_memory"
    assert SHARED in ran.stderr
    assert "give it more" not in ran.stderr


def test_it_pays_also_when_the_other_is_the_one_that_grows(shared):
    modest, hog = shared.api.create(), shared.api.create()
    each = f"{HOLD.format(80)} | {{ head -c 1 >> done; sleep 300; }}"
    command = hog.start("sh", "-c", f"for i in $(seq 11); do {each} & done")
    hog.sh("until [ $(cat done | wc -c) = 11 ]; do usleep 10000; done")
    assert hold(modest, 200)()
    assert len(hog.sh("pidof dd").split()) in range(5, 11)
    # That command has long ended, and it was what it left behind that died.
    assert (
        SHARED in eventually(lambda: hog.api.get(command)["command"].get("exitReason"))["message"]
    )


def test_a_hog_that_outruns_the_server_waits_for_it(shared):
    modest, hog = shared.api.create(), shared.api.create()
    still_holds = hold(modest, 150)
    command = hog.start("sh", "-c", swarm(14, 80, before="sleep 1"))
    os.kill(shared.pid, signal.SIGSTOP)
    try:
        time.sleep(4)
    finally:
        os.kill(shared.pid, signal.SIGCONT)
    code = hog.finish(command).code
    assert still_holds()
    assert code


def test_memory_in_files_that_no_process_has_is_no_escape(shared):
    modest, hog = shared.api.create(), shared.api.create()
    hog.sh("dd if=/dev/zero of=/dev/shm/hoard bs=1M count=900")
    modest.start("sh", "-c", f"{HOLD.format(200)} | {{ head -c 1 > held; sleep 300; }}")
    eventually(lambda: hog.refresh().session["status"] == "stopped")
    assert "/dev/shm" in json.dumps(hog.session)
    assert modest.sh("until [ -s held ]; do usleep 10000; done; pidof dd")


def test_nobody_pays_for_cached_files_or_for_memory_that_was_given_back(shared):
    modest, busy = shared.api.create(), shared.api.create()
    still_holds = hold(modest, 600)
    churn = "dd if=/dev/zero of=/dev/null bs=250M count=1 && dd if=/dev/zero of=f bs=1M count=400"
    busy.sh(f"{churn} && {churn}")
    assert still_holds()


def test_the_sandbox_with_the_most_processes_pays_for_them(shared):
    modest, hog = shared.api.create(), shared.api.create()
    bystander = modest.start("sh", "-c", "for i in $(seq 100); do sleep 300 & done; wait")
    ran = hog.run("sh", "-c", "for i in $(seq 870); do sleep 20 & done; wait")
    assert ran.reason == "process_limit"
    assert SHARED in ran.stderr
    assert modest.sh("for i in $(seq 100); do sleep 1 & done; wait; echo forks") == "forks\n"
    assert modest.api.get(bystander)["command"]["exitCode"] is None


def test_with_no_server_nobody_is_left_waiting_for_memory(shared):
    hog = shared.api.create()
    hog.start("sh", "-c", "sleep 2; dd if=/dev/zero of=/dev/null bs=1200M count=1")
    shared.stop()
    try:
        eventually(lambda: len(leftovers.processes(shared)) == 1, within=120)
    finally:
        shared.start()
