"""Hogs die alone. Each is bounded, so that it would harm nothing if its limit were missing."""

import json
from pathlib import Path

import pytest

from pinfold.model.units import MIB
from tests.support.api import refusal, text_of
from tests.support.server import eventually, scaled

EAT_300_MB = "dd if=/dev/zero of=/dev/null bs=300M count=1"


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096


def test_a_memory_hog_dies_alone_with_its_cause_named(create):
    box = create(resources={"memory": 64})
    bystander = box.start("sleep", "99")
    ran = box.run("sh", "-c", EAT_300_MB)
    assert (ran.code, ran.reason) == (137, "out_of_memory")
    assert "64M" in ran.command["exitReason"]["message"]
    assert "out of memory" in ran.stderr
    box.write("after", b"works")
    assert box.read("after") == b"works"
    assert box.api.get(bystander)["command"]["exitCode"] is None


def test_an_ordinary_kill_is_not_blamed_on_memory(create):
    box = create(resources={"memory": 64})
    box.run("sh", "-c", EAT_300_MB)
    ran = box.run("sh", "-c", "kill -9 $$")
    assert (ran.code, ran.reason) == (137, None)


def test_shared_memory_cannot_take_all_of_it(create):
    box = create(resources={"memory": 64})
    assert "No space" in box.run("sh", "-c", "dd if=/dev/zero of=/dev/shm/x bs=1M count=100").stderr
    assert box.sh("rm /dev/shm/x; echo fine") == "fine\n"


def test_a_fork_loop_dies_alone_with_its_cause_named(create):
    box = create(resources={"processes": 64})
    bystander = box.start("cat", attachStdin=True)
    ran = box.run("sh", "-c", "for i in $(seq 300); do sleep 20 & done; wait")
    assert ran.reason == "process_limit"
    assert "64 processes" in ran.stderr
    assert "sleep" not in box.sh("ps -o comm | cat")
    box.feed(bystander, b"alive", close=True)
    assert box.finish(bystander).stdout == "alive"


def test_a_fork_bomb_that_leaves_its_command_behind_is_killed_too(create):
    box = create(image="default", resources={"processes": 64})
    bomb = "b() { [ $1 = 0 ] || { b $(($1 - 1)) & b $(($1 - 1)) & }; sleep 20; }; b 8 &"
    command = box.start("bash", "-c", bomb)
    reason = eventually(lambda: box.api.get(command)["command"].get("exitReason"))
    assert reason["code"] == "process_limit"
    assert box.run("ps", "-eo", "comm=").stdout.split() == ["pinfold-guest", "ps"]


@pytest.mark.container_only("a microVM has no more processors than that")
def test_vcpus_limit_processor_time_even_when_affinity_is_widened(create):
    box = create(resources={"vcpus": 1})
    assert box.sh("nproc") == "1\n"
    quota = "cat /sys/fs/cgroup/cpu.max 2>/dev/null || cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us"
    assert box.sh(quota).split()[0] == "100000"


def test_a_flood_keeps_its_start_and_its_end_and_says_what_went(server, create):
    box, before = create(), resident_bytes(server.pid)
    size = scaled(200_000_000, microvm=90_000_000)
    command = box.start("sh", "-c", f"echo first; yes 1234567 | head -c {size}; echo last")
    box.api.get(command, wait=True)
    assert resident_bytes(server.pid) - before < 40 * MIB
    kept = sum(path.stat().st_size for path in server.home.glob(f"output/*/{command[-33:]}/*"))
    assert 50 * MIB < kept < 75 * MIB
    ran = box.finish(command)
    assert (ran.stdout[:6], ran.stdout[-5:]) == ("first\n", "last\n")
    assert "no longer kept" in ran.stderr


def test_a_slow_reader_holds_the_command_and_loses_nothing(server, create):
    box, before = create(), resident_bytes(server.pid)
    size = scaled(150_000_000, microvm=90_000_000)
    script = f"yes 1234567 | head -c {size}; touch finished"
    body = {"command": "sh", "args": ["-c", script], "wait": True, "logs": True}
    with box.api.http.stream("POST", f"{box.session_path}/cmd", json=body) as response:
        lines = response.iter_lines()
        spool = f"output/*/{json.loads(next(lines))['command']['id']}/*"
        eventually(lambda: len(list(server.home.glob(spool))) == 8)
        assert box.sh("sleep 1; ls") == ""
        assert resident_bytes(server.pid) - before < 40 * MIB
        total = sum(len(text_of([json.loads(line)], "stdout")) for line in lines)
    assert total == size


def test_a_later_failure_is_not_blamed_on_an_earlier_hog(create):
    box = create(resources={"memory": 64})
    bystander = box.start("sh", "-c", "read line; sleep 3; exit 3", attachStdin=True)
    box.run("sh", "-c", EAT_300_MB)
    box.feed(bystander, b"\n")
    assert (box.finish(bystander).code, box.finish(bystander).reason) == (3, None)


def test_a_reader_that_finished_does_not_hold_the_command(server, box):
    command = box.start("sh", "-c", "read line; head -c 100000000 /dev/zero", attachStdin=True)
    box.logs(command, follow=False)
    box.feed(command, b"\n")

    def polled_to_its_end():
        box.logs(command, follow=False, cursor=2**40)
        return box.api.get(command)["command"]["exitCode"] == 0

    assert eventually(polled_to_its_end)


def test_a_listing_is_bounded_by_its_size_too(box):
    box.sh("t=$(printf %04000d 0); mkdir d; cd d; for i in $(seq 2200); do ln -s $t $i; done")
    assert refusal(box.fs, "list", "d").status == 413
