"""The warm pool: what it keeps, and that a session from it is as good as new."""

import contextlib
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold.control.sessions.forecast import MAX_KINDS, Demand, share_out
from tests.support import leftovers, oci
from tests.support.api import SANDBOXES
from tests.support.online import online_server
from tests.support.server import TINY, Server, eventually

IMAGES = "/pinfold/v1/images"
CA = "/usr/local/share/ca-certificates/vercel-proxy-ca.crt"
containers = pytest.mark.container_only("it looks at the pool's containers")


@pytest.fixture(scope="module")
def _pooled():
    server = Server('[pool]\nmost = 6\nwindow = "1m"')
    try:
        yield server.start().add_tiny_image()
    finally:
        log = server.remove()
    assert "Traceback" not in log, log


@pytest.fixture
def pooled(_pooled):
    yield _pooled
    for each in _pooled.api.everything(SANDBOXES, "sandboxes"):
        _pooled.api.delete(f"{SANDBOXES}/{each['name']}", deleteOrphanSnapshots=True)


def has_files(pid):
    return Path(f"/proc/{pid}/root/etc").exists()


def waiting(server, *, with_files):
    found = leftovers.pooled_sessions(server)
    return {name: pid for name, pid in found.items() if has_files(pid) == with_files}


def copies(server):
    """What /tmp/f holds in each pooled session that has one, which only a snapshot's can."""
    found = {}
    for name, pid in waiting(server, with_files=True).items():
        with contextlib.suppress(OSError):
            found[name] = Path(f"/proc/{pid}/root/tmp/f").read_text()
    return found


def warmed(server, api=None, **body):
    """Two blanks of the image, by name."""
    (api or server.api).create(**body).delete()
    eventually(lambda: len(waiting(server, with_files=True)) >= 2)
    eventually(lambda: not leftovers.of_sessions(server))
    return waiting(server, with_files=True)


@containers
def test_a_pooled_session_carries_nothing_of_another_sandbox_or_project(pooled):
    theirs, ours = pooled.api_for("theirs"), pooled.api_for("ours")
    archive = oci.busybox_archive()
    for api in (theirs, ours):
        api.post(f"{IMAGES}/import", params={"name": TINY}, content=archive)
    warmed(pooled, theirs)
    used = theirs.create(name="marked", env={"MARKED": "1"})
    used.sh("for d in /tmp /etc /dev /dev/shm; do echo x > $d/marked; done", sudo=True)
    used.start("sleep", "99")
    their_ca = used.sh("cat /usr/local/share/ca-certificates/vercel-proxy-ca.crt")
    used.delete()

    # Every one of them was booted because of the other project's creates.
    blanks = eventually(lambda: len(found := waiting(pooled, with_files=True)) >= 2 and found)
    assert used.session["id"] not in blanks
    boxes = [ours.create() for _ in range(2)]
    assert len({box.session["id"] for box in boxes} & blanks.keys()) >= 1
    everything = "find /tmp /etc /dev /usr; cat /etc/host*; hostname; env; ps"
    authorities = {their_ca}
    for box in boxes:
        seen = box.run("sh", "-c", everything, sudo=True).stdout.lower()
        assert ["marked" in seen, "sleep 99" in seen, "/etc/hosts" in seen] == [False, False, True]
        assert their_ca not in box.sh("cat $SSL_CERT_FILE")
        authorities.add(box.sh("cat /usr/local/share/ca-certificates/vercel-proxy-ca.crt"))
        box.delete()
    assert len(authorities) == 3


@containers
def test_an_unbound_session_is_confined_and_resized(pooled):
    blanks = warmed(pooled)
    eventually(
        lambda: {*leftovers.processes(pooled)} == {*leftovers.pooled_sessions(pooled).values()}
    )
    for pid in blanks.values():
        status = Path(f"/proc/{pid}/status").read_text()
        assert not int(re.search(r"CapBnd:\s*(\w+)", status)[1], 16) >> 21 & 1  # CAP_SYS_ADMIN
        (limit,) = Path(f"/proc/{pid}/root/sys/fs/cgroup").glob("**/work/pids.max")
        assert limit.read_text().strip().isdigit()

    box = pooled.api.create(
        name="bound", resources={"vcpus": 1, "memory": 256, "processes": 50, "diskBytes": 64 << 20}
    )
    assert box.session["id"] in blanks
    script = """
        hostname; nproc; cd /sys/fs/cgroup
        cat work/pids.max pids/work/pids.max work/memory.max memory/work/memory.limit_in_bytes 2>&-
        df -k /dev/shm | awk 'END { print $2 }'
    """
    seen = box.run("sh", "-c", script).stdout.split()
    assert seen == ["bound", "1", "50", str(256 << 20), str(128 << 10)]
    assert box.run("dd", "if=/dev/urandom", "of=/tmp/f", "bs=1M", "count=100", "conv=fsync").code


@containers
def test_an_unbound_session_can_grow_too(pooled):
    blanks = warmed(pooled)
    box = pooled.api.create(resources={"vcpus": 4})
    assert box.session["id"] in blanks
    limit = box.sh("cd /sys/fs/cgroup; cat work/memory.max memory/work/memory.limit_in_bytes || :")
    assert int(limit) == 8 << 30


@containers
@pytest.mark.slow
def test_a_pooled_session_has_its_own_policy_from_its_first_command():
    with online_server("[pool]") as server, server.internet.host.entered():
        for name in ("first.test", "second.test"):
            server.internet.dns.add(name)
        script = "wget -qO- first.test/first; wget -qO- second.test/second"
        for own, other in (("first", "second"), ("second", "first")):
            blanks = warmed(server, networkPolicy={"allow": [f"{other}.test"]})
            box = server.api.create(networkPolicy={"allow": [f"{own}.test"]})
            assert box.session["id"] in blanks
            fetched = box.run("sh", "-c", script).stdout
            assert (f'"/{own}"' in fetched, f'"/{other}"' in fetched) == (True, False)


@containers
def test_the_latest_stops_resume_from_a_copy_and_others_from_an_empty_container(pooled):
    boxes = [pooled.api.create(persistent=True) for _ in range(3)]
    trusted = [box.sh(f"hostname > /tmp/f; cat {CA}") for box in boxes]
    for box in boxes:
        box.stop()
    latest = {f"{box.name}\n" for box in boxes[1:]}
    eventually(lambda: {*copies(pooled).values()} == latest and waiting(pooled, with_files=False))
    empty, ready = waiting(pooled, with_files=False), copies(pooled)

    oldest, resumed, fork = boxes[0].resume(), boxes[1].resume(), boxes[2].fork()
    assert oldest.session["id"] in empty
    assert {resumed.session["id"], fork.session["id"]} == ready.keys()
    for started, box, ca in zip((oldest, resumed, fork), boxes, trusted, strict=True):
        assert started.sh("cat /tmp/f") == f"{box.name}\n"
        assert (ca in started.sh("cat $SSL_CERT_FILE")) == (started is not fork)
    eventually(lambda: not copies(pooled))


@containers
def test_a_snapshot_that_many_start_from_is_pooled_until_it_is_deleted(pooled):
    parent = pooled.api.create(name="parent", persistent=True)
    parent.sh("echo kept > /tmp/f")
    trusted = [parent.sh(f"cat {CA}")]
    parent.stop()
    for _ in range(2):
        assert len(copies(pooled)) <= 1
        parent.fork().sh("echo changed > /tmp/f")
    ready = eventually(lambda: len(found := copies(pooled)) >= 2 and found)
    for _ in range(2):
        fork = parent.fork()
        assert (fork.session["id"] in ready, fork.sh("cat /tmp/f")) == (True, "kept\n")
        bundle, own = fork.sh("cat $SSL_CERT_FILE"), fork.sh(f"cat {CA}")
        assert (own in bundle, [each for each in trusted if each in bundle]) == (True, [])
        trusted.append(own)

    # The parent keeps its own CA, though the copy that it takes has been given another.
    ready = eventually(lambda: copies(pooled))
    resumed = parent.resume()
    assert (resumed.session["id"] in ready, resumed.sh(f"cat {CA}")) == (True, trusted[0])
    eventually(lambda: copies(pooled))
    for each in pooled.api.everything(SANDBOXES, "sandboxes"):
        pooled.api.delete(f"{SANDBOXES}/{each['name']}", deleteOrphanSnapshots=True)
    eventually(lambda: not copies(pooled))
    leftovers.assert_none(pooled)


@containers
@pytest.mark.slow
def test_it_grows_with_a_burst_up_to_its_limit_and_shrinks_afterwards(start_server):
    server = start_server('[pool]\nmost = 8\nwindow = "15s"')
    with ThreadPoolExecutor(12) as threads:
        for box in list(threads.map(lambda _: server.api.create(), range(12))):
            box.delete()
    eventually(lambda: len(leftovers.pooled_sessions(server)) == 8)
    time.sleep(0.3)
    assert len(leftovers.pooled_sessions(server)) <= 8
    eventually(lambda: not waiting(server, with_files=True))
    leftovers.assert_none(server)
    assert len(leftovers.pooled_sessions(server)) == 2


@containers
def test_a_blank_that_died_is_passed_over(pooled):
    blanks = warmed(pooled)
    for pid in blanks.values():
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in blanks.values()))
    box = pooled.api.create()
    assert (box.sh("echo fine"), box.session["id"] in blanks) == ("fine\n", False)
    leftovers.assert_none(pooled)


@containers
def test_blanks_do_not_keep_a_removed_image(pooled):
    def on_the_image():
        pids = leftovers.pooled_sessions(pooled).values()
        return [pid for pid in pids if Path(f"/proc/{pid}/root/brief").exists()]

    images = set((pooled.home / "images/sha256").iterdir())
    archive = oci.busybox_archive(files=[oci.file("brief", b"")])
    pooled.api.post(f"{IMAGES}/import", params={"name": "brief"}, content=archive)
    pooled.api.create(image="brief").delete()
    eventually(on_the_image)
    pooled.api.delete(IMAGES, name="brief")
    assert set((pooled.home / "images/sha256").iterdir()) <= images
    assert not on_the_image()


@pytest.mark.slow
@containers
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_blanks_end_with_their_server(start_server, number):
    server = start_server("[pool]")
    warmed(server)
    server.stop(number)
    eventually(lambda: not leftovers.processes(server))
    if number == signal.SIGTERM:
        assert leftovers.cgroups(server.home) == []
    leftovers.assert_none(server.start())


def test_demand_is_the_busiest_two_seconds_that_are_remembered():
    demand = Demand(60)
    for at in (10.1, 10.9, 11.5, 12.0, 40.0):
        demand.note("busy", at)
    demand.note("rare", 41)
    assert demand.peaks(42) == {"busy": 3, "rare": 1}
    assert demand.peaks(80) == {"busy": 1, "rare": 1}
    assert demand.peaks(200) == {}
    for kind in range(2 * MAX_KINDS):
        demand.note(kind, 200)
    assert [*demand.peaks(200)] == [*range(MAX_KINDS, 2 * MAX_KINDS)][::-1]


def test_a_burst_of_one_kind_leaves_the_others_their_share():
    assert share_out({"burst": 100, "a": 2, "b": 1}, 10) == {"burst": 7, "a": 2, "b": 1}
    assert share_out({"a": 2, "b": 2}, 1) == {"a": 1}
    assert share_out({"a": 2}, 10) == {"a": 2}
