import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import oci
from tests.support.api import EXTRAS, SANDBOXES, SNAPSHOTS, ApiError, refusal
from tests.support.server import eventually, scaled

DAY = 86_400_000


def from_snapshot(api, snapshot, **body):
    return api.create(source={"type": "snapshot", "snapshotId": snapshot["id"]}, **body)


def statuses(api, box):
    listed = api.everything(SNAPSHOTS, "snapshots", name=box.name, sortOrder="asc")
    return [each["status"] for each in listed]


@pytest.mark.slow
def test_three_rounds_of_write_stop_and_resume_keep_every_write(api):
    box = api.create()
    for number in range(3):
        box.sh(f"echo {number} >> log; echo {number} >> /tmp/log")
        stopped = box.stop()
        assert stopped["sandbox"]["currentSnapshotId"] == stopped["snapshot"]["id"]
        assert box.resume().full["resumed"] is True
        assert box.session["sourceSnapshotId"] == stopped["snapshot"]["id"]
    assert box.sh("cat log /tmp/log") == "0\n1\n2\n" * 2
    assert box.resume().full["resumed"] is False


@pytest.mark.slow
def test_a_write_just_before_the_deadline_is_kept(api):
    box = api.create(timeout=scaled(1500, microvm=8000))
    ran = box.run(
        "sh", "-c", "i=0; while :; do i=$((i+1)); echo $i >> log; echo $i; usleep 5000; done"
    )
    api.patch(box.path, {"timeout": 60_000})
    assert box.resume().read("log").decode().startswith(ran.stdout)
    assert ran.stdout


def test_racing_resumes_share_one_session(api):
    box = api.create()
    with ThreadPoolExecutor(9) as pool:
        box.stop()
        answers = list(pool.map(lambda _: api.get(box.path, resume=True), range(8)))
    assert len({each["session"]["id"] for each in answers}) == 1
    assert sum(each["resumed"] for each in answers) == 1


def test_a_manual_snapshot_stops_even_a_sandbox_that_is_not_persistent_and_lets_it_resume(api):
    box = api.create(persistent=False)
    box.write("f", b"saved")
    answer = api.post(f"{box.session_path}/snapshot")
    assert (answer["session"]["status"], answer["snapshot"]["status"]) == ("stopped", "created")
    assert "expiresAt" not in answer["snapshot"]
    box.resume().write("f", b"not saved")
    box.stop()
    assert box.resume().read("f") == b"saved"


def test_a_running_sandbox_is_snapshotted_and_forked_without_stopping(api):
    box = api.create(env={"A": "1"}, tags={"t": "1"})
    running = box.start("cat", attachStdin=True)
    box.write("f", b"one")
    snapshot = box.snapshot(stop=False)
    box.write("f", b"two")
    cold, hot = box.fork(tags={"t": "2"}), box.fork(live=True, name="hot")
    assert [each.read("f") for each in (from_snapshot(api, snapshot), cold, hot)] == [
        b"one",
        b"one",
        b"two",
    ]
    assert (cold.sh("echo $A"), cold.sandbox["tags"], hot.sh("hostname")) == (
        "1\n",
        {"t": "2"},
        "hot\n",
    )
    hot.write("f", b"three")
    box.feed(running, b"never stopped", close=True)
    assert (box.finish(running).stdout, box.read("f")) == ("never stopped", b"two")


def test_a_fork_without_a_snapshot_starts_from_the_image_and_without_mounts(api):
    api.drive("d")
    box = api.create(mounts={"/d": {"drive": "d"}})
    box.write("f", b"live only")
    fork = box.fork()
    assert (fork.sh("ls"), fork.sandbox["mounts"]) == ("", {})


def test_rolling_back_keeps_the_abandoned_state_as_a_snapshot(api):
    box = api.create()
    box.write("f", b"good")
    good = box.snapshot(stop=False)
    box.write("f", b"bad")
    box.snapshot(stop=False)
    api.patch(box.path, {"currentSnapshotId": good["id"], "keepLastSnapshots": {"count": 1}})
    abandoned = box.stop()["snapshot"]
    assert box.resume().read("f") == b"good"
    assert from_snapshot(api, abandoned).read("f") == b"bad"
    assert refusal(api.patch, box.path, {"currentSnapshotId": "snap_none"}).status == 404


def test_keep_last_evicts_the_oldest_that_nothing_uses(api):
    box = api.create(keepLastSnapshots={"count": 2, "expiration": 2 * DAY})
    assert box.sandbox["keepLastSnapshots"]["deleteEvicted"] is True
    first = box.snapshot(stop=False)
    assert first["expiresAt"] == first["lastUsedAt"] + 2 * DAY
    from_snapshot(api, first, persistent=False)
    for _ in range(3):
        box.snapshot(stop=False)
    assert statuses(api, box) == ["created", "deleted", "created", "created"]


def test_evicted_snapshots_can_be_left_to_expire_instead(api):
    keep = {"count": 1, "expiration": 0, "deleteEvicted": False}
    box = api.create(keepLastSnapshots=keep, snapshotExpiration=DAY)
    first, second = box.snapshot(stop=False), box.snapshot(stop=False)
    first = api.get(f"{SNAPSHOTS}/{first['id']}")["snapshot"]
    assert (first["expiresAt"] - first["lastUsedAt"], "expiresAt" in second) == (DAY, False)


def test_snapshots_outlive_their_sandbox_unless_they_are_orphans_and_that_is_asked(api):
    kept, tidy = api.create(), api.create()
    snapshot = kept.snapshot()
    kept.delete()
    assert from_snapshot(api, snapshot).session["status"] == "running"
    tidy.snapshot(stop=False)
    tidy.fork(live=True)
    tidy.delete(deleteOrphanSnapshots=True)
    assert statuses(api, tidy) == ["deleted", "created"]


def test_a_deleted_snapshot_stays_listed_and_harms_no_session_that_started_from_it(api):
    box = api.create()
    box.write("f", b"x")
    snapshot = box.snapshot()
    child = from_snapshot(api, snapshot)
    assert api.delete(f"{SNAPSHOTS}/{snapshot['id']}")["snapshot"]["status"] == "deleted"
    for error in (refusal(box.resume), refusal(from_snapshot, api, snapshot)):
        assert (error.status, error.code) == (410, "snapshot_not_found")
    child.stop()
    assert child.resume().read("f") == b"x"


def test_the_tree_walks_ancestors_and_descendants(api):
    box = api.create()
    line = [box.snapshot(stop=False)["id"] for _ in range(4)]
    sibling = from_snapshot(api, {"id": line[0]}).snapshot()["id"]
    page = api.get(f"{SNAPSHOTS}/tree", snapshotId=line[3], limit=2)
    assert page["anchor"]["snapshot"]["id"] == line[3]
    assert [node["snapshot"]["id"] for node in page["snapshots"]] == [line[2], line[1]]
    assert (page["snapshots"][1]["count"], page["snapshots"][1]["siblings"][0]["id"]) == (
        "2",
        sibling,
    )
    rest = api.get(f"{SNAPSHOTS}/tree", snapshotId=page["pagination"]["next"])
    assert ([n["snapshot"]["id"] for n in rest["snapshots"]], rest["pagination"]["next"]) == (
        line[:1],
        None,
    )
    down = api.get(f"{SNAPSHOTS}/tree", snapshotId=line[1], sortOrder="asc")
    assert [node["snapshot"]["id"] for node in down["snapshots"]] == line[2:]


def test_replacing_or_removing_an_image_never_changes_a_snapshot(site, api):
    def add(content):
        archive = oci.busybox_archive(files=[oci.file("version", content)])
        api.post(f"{EXTRAS}/images/import", params={"name": "moving"}, content=archive)

    add(b"1")
    box = api.create(image="moving")
    snapshot = box.snapshot()
    box.delete()
    add(b"2")
    assert api.create(image="moving", persistent=False).delete()
    api.delete(f"{EXTRAS}/images", name="moving")
    api.post(f"{EXTRAS}/gc")
    restored = from_snapshot(api, snapshot)
    assert restored.read("/version") == b"1"
    restored.delete()
    api.delete(f"{SNAPSHOTS}/{snapshot['id']}")
    api.post(f"{EXTRAS}/gc")
    assert len(list(site.home.glob("images/sha256/*"))) == 1


def test_gc_removes_what_has_expired_and_a_dry_run_only_says_so(api, commit):
    box = api.create()
    brief, lasting = box.snapshot(stop=False, expiration=1), box.snapshot(stop=False, expiration=0)
    for name, body in (("idle", {"idleExpiration": 1}), ("busy", {"idleExpiration": 1}), ("d", {})):
        api.drive(name, **body)
        commit("touch f", name)
    api.create(mounts={"/d": {"drive": "busy", "mode": "snapshot"}})
    time.sleep(0.01)
    expected = [("snapshot", brief["id"]), ("drive", "idle")]
    for dry_run, found in ((True, expected), (False, expected), (False, [])):
        removed = api.post(f"{EXTRAS}/gc", {"dryRun": dry_run})["removed"]
        assert [
            (each["kind"], each["name"]) for each in removed if each["kind"] != "image"
        ] == found
    assert api.get(f"{SNAPSHOTS}/{lasting['id']}")["snapshot"]["status"] == "created"


def test_gc_removes_only_sandboxes_that_cannot_resume(start_server):
    api = start_server('[retention]\nunresumable_sandboxes = "1ms"\nhistory = "1ms"').api
    for name, persistent in (("gone", False), ("kept", True)):
        api.create(name=name, persistent=persistent).stop()
    api.post(
        f"{SANDBOXES}/sessions/{api.get(f'{SANDBOXES}/kept', resume=True)['session']['id']}/stop"
    )
    api.create(name="running", persistent=False)
    api.post(f"{EXTRAS}/gc")
    assert [each["name"] for each in api.get(SANDBOXES)["sandboxes"]] == ["running", "kept"]
    assert len(api.get(f"{SANDBOXES}/sessions", name="kept")["sessions"]) == 1


def test_a_sandboxs_own_disk_has_a_limit_and_works_again_after_a_delete(api, driver):
    box = api.create(resources={"diskBytes": 32 << 20})
    ran = box.run("sh", "-c", "dd if=/dev/urandom of=big bs=1M count=100 && sleep 60")
    # A microVM's filesystem is its limit, with either driver.
    if scaled(driver == "btrfs", microvm=True):
        assert scaled("quota", microvm="No space") in ran.stderr
        assert refusal(box.write, "more", bytes(5 << 20)).code == "storage_full"
    else:
        eventually(lambda: box.refresh().session["status"] == "stopped")
        assert box.session["pinfoldStopReason"]["code"] == "disk_limit"
    box.stop()
    box.resume().sh("rm big")
    assert eventually(lambda: box.run("sh", "-c", "head -c 10000000 /dev/urandom > new").code == 0)


@pytest.mark.parametrize("delay_ms", scaled([0, 10, 30, 60], microvm=[60]))
def test_delete_during_create_leaves_nothing(api, delay_ms):
    api.drive("d")

    def delete():
        time.sleep(delay_ms / 1000)
        try:
            return api.delete(f"{SANDBOXES}/brief")
        except ApiError as error:  # It came before the create.
            return error.status != 404

    with ThreadPoolExecutor() as pool:
        created = pool.submit(api.create, name="brief", mounts={"/d": {"drive": "d"}})
        eventually(delete)
        # Only a create that is waiting for something is cut short.
        assert not (error := created.exception()) or error.code == "sandbox_deleted"
    assert refusal(api.get, f"{SANDBOXES}/brief").status == 404
    assert "currentSessionId" not in api.drive("d")


@pytest.mark.parametrize("fork_meanwhile", [False, True])
def test_rolling_back_to_the_latest_snapshot_holds(api, fork_meanwhile):
    box = api.create()
    box.write("f", b"good")
    good = box.snapshot(stop=False)
    box.write("f", b"bad")
    api.patch(box.path, {"currentSnapshotId": good["id"]})
    if fork_meanwhile:
        assert box.fork(live=True).read("f") == b"bad"
    box.stop()
    assert box.resume().read("f") == b"good"


def test_a_longer_expiration_covers_the_current_snapshot(api):
    box = api.create(snapshotExpiration=1)
    box.stop()
    api.patch(box.path, {"snapshotExpiration": 0})
    api.post(f"{EXTRAS}/gc")
    assert box.resume().full["resumed"]


def test_a_snapshot_is_not_evicted_under_a_fork_that_is_starting(api):
    box = api.create(keepLastSnapshots={"count": 1})
    with ThreadPoolExecutor(4) as pool:
        forks = list(pool.map(lambda _: box.fork(live=True, persistent=False), range(4)))
    for fork in forks:
        fork.stop()
        assert fork.resume().full["resumed"]


def test_a_sandbox_that_wrecks_its_accounts_resumes_and_can_be_mended(api):
    api.drive("d")
    box = api.create(mounts={"/d": {"drive": "d"}})
    box.sh("cd /etc; mv passwd saved; rm group hosts; mkfifo passwd group hosts", sudo=True)
    box.stop()
    assert "user" in refusal(box.resume().run, "true").message
    box.sh("mv /etc/saved /etc/passwd", sudo=True)
    assert box.sh("echo $USER") == "app\n"
