from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import leftovers
from tests.support.api import DRIVES, EXTRAS, ApiError, refusal
from tests.support.server import eventually, scaled

D = f"{DRIVES}/d"
X = f"{EXTRAS}/drives/d"
WRITER = {"/d": {"drive": "d"}}
READER = {"/d": {"drive": "d", "mode": "snapshot"}}


@pytest.fixture(autouse=True)
def _drive(api):
    api.drive("d")


def versions(api, path=X):
    found = api.everything(f"{path}/versions", "versions", sortOrder="asc", limit=2)
    return [(each["version"], each["origin"]) for each in found]


def test_creating_is_201_once_and_a_drive_is_found_by_name_or_id(api):
    codes = [api.request("POST", f"{DRIVES}/new", {}).status_code for _ in range(2)]
    drive = api.get(f"{DRIVES}/new")["drive"]
    assert (codes, drive["maxSizeBytes"], drive["version"]) == ([201, 200], 1 << 40, 0)
    assert api.get(f"{DRIVES}/{drive['id']}")["drive"] == drive
    assert [each["name"] for each in api.get(DRIVES, namePrefix="n")["drives"]] == ["new"]


def test_a_drive_outlives_its_sandboxes_and_stays_out_of_their_snapshots(api, look):
    box = api.create(mounts={"/home/app/.cache/deep": {"drive": "d"}})
    box.write(".cache/deep/f", b"kept")
    box.sh("touch .cache/the-parent-is-the-users")
    source = {"type": "snapshot", "snapshotId": box.snapshot()["id"]}
    box.delete()
    assert look() == "kept"
    assert api.create(source=source).sh("ls .cache/deep") == ""


def test_a_second_writer_is_told_who_holds_it(api):
    holder = api.create(name="holder", mounts=WRITER)
    drive = api.get(D)["drive"]
    assert (drive["currentSessionId"], drive["currentSandboxName"]) == (holder.id, "holder")
    for error in (
        refusal(api.create, name="second", mounts=WRITER),
        refusal(api.delete, D),
        refusal(api.post, f"{X}/restore", {"version": 1}),
    ):
        assert (error.status, error.code, error.error["holder"]) == (
            409,
            "drive_attached",
            "holder",
        )
    holder.stop()
    assert api.create(name="second", mounts=WRITER).session["status"] == "running"


def test_a_resume_whose_drive_is_held_or_missing_is_a_409(api):
    first = api.create(mounts=WRITER)
    first.stop()
    second = api.create(mounts=WRITER)
    assert (refusal(first.resume).status, first.refresh().sandbox["status"]) == (409, "stopped")
    second.delete()
    api.patch(first.path, {"mounts": {"/d": {"drive": "misspelt"}}})
    assert (refusal(first.resume).status, refusal(first.resume).code) == (409, "drive_missing")
    api.patch(first.path, {"mounts": {}})
    assert first.resume().full["resumed"]


def test_of_twenty_racing_writers_exactly_one_wins(api):
    def attempt(_):
        try:
            return api.create(mounts=WRITER).name
        except ApiError as error:
            return error.error["holder"], error.status

    with ThreadPoolExecutor(20) as pool:
        outcomes = list(pool.map(attempt, range(20)))
    (winner,) = [each for each in outcomes if isinstance(each, str)]
    assert outcomes.count((winner, 409)) == 19


def test_the_lease_is_freed_and_the_work_kept_when_its_holder_dies(site, api, look):
    box = api.create(mounts=WRITER)
    # A microVM's own files are in its memory at first.
    box.sh("echo work > /d/f; echo own > f" + scaled("", microvm="; sync"))
    leftovers.kill_sandboxes(site)
    eventually(lambda: box.refresh().session["status"] == "failed")
    assert (box.session["pinfoldStopReason"]["code"], look()) == ("crashed", "work\n")
    assert box.resume().read("f") == b"own\n"


def test_a_reader_sees_a_live_writers_files_frozen_and_cannot_write(api):
    assert refusal(api.create, mounts=READER).code == "drive_not_initialized"
    writer = api.create(mounts=WRITER)
    writer.sh("echo before > /d/f")
    reader = api.create(mounts=READER, persistent=False)
    writer.sh("echo after > /d/f")
    writer.delete()
    committed = api.create(mounts=READER, persistent=False)
    assert api.get(D)["drive"]["readers"] == 2
    api.delete(D)
    for box, content in ((reader, b"before\n"), (committed, b"after\n")):
        # A microVM's root may change its own mounts, and gains nothing by it.
        mounting = scaled(
            ["mount -o remount,rw /d", "umount /d"], microvm=["mount -o remount,rw /d; rm /d/f"]
        )
        for script in ("echo x > /d/f", "rm /d/f", "chmod 0 /d", *mounting):
            assert box.run("sh", "-c", script, sudo=True).code, script
        assert refusal(box.write, "/d/f", b"x", sudo=True).error["errno"] == "EROFS"
        assert box.read("/d/f") == content


@pytest.mark.slow
def test_of_a_hundred_readers_under_a_busy_writer_none_sees_a_torn_state(api):
    # At any instant the numbers fall by at most one, once, from the first file to the last.
    writer = api.create(mounts=WRITER, resources={"vcpus": 1})
    loop = "for f in a b c d e f g h; do printf %09d $i 1<> $f; done"
    writer.sh(f"i=0; {loop}", cwd="/d")
    writer.start("sh", "-c", f"i=0; while i=$((i+1)); do {loop}; done", cwd="/d")

    def read(_):
        reader = api.create(mounts=READER, persistent=False)
        numbers = reader.sh("for f in *; do cat $f; echo; done", cwd="/d").split()
        reader.delete()
        return [int(each) for each in numbers]

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(read, range(scaled(100, microvm=5))))
    torn = [n for n in seen if n != sorted(n, reverse=True) or n[0] - n[7] > 1]
    assert (torn, len({numbers[0] for numbers in seen}) > len(seen) // 5) == ([], True)


def test_history_can_be_listed_compared_mounted_and_restored(api, commit, look):
    commit("echo 1 > same; echo 1 > changed; echo 1 > removed")
    commit(
        "cp -p changed /tmp/t; echo 2 > changed; touch -r /tmp/t changed; rm removed; mkdir added"
    )
    diff = api.get(f"{X}/diff")
    assert (diff["base"], diff["version"], diff["truncated"]) == (1, 2, False)
    assert [(c["path"], c["kind"]) for c in diff["changes"]] == [
        (k, k) for k in ("added", "changed", "removed")
    ]
    assert api.get(f"{X}/diff", base=0, version=1, limit=2)["truncated"] is True
    assert (look("cat changed", version=1), look("cat changed")) == ("1\n", "2\n")
    assert api.post(f"{X}/restore", {"version": 1})["drive"]["version"] == 3
    assert look("ls") == "changed\nremoved\nsame\n"
    assert commit("ls -d added", version=2) == "added\n"
    assert versions(api) == [(1, "session"), (2, "session"), (3, "restore"), (4, "session")]
    assert refusal(look, version=9).status == 404


def test_only_the_latest_versions_are_kept_and_readers_outlast_theirs(api, commit):
    api.patch(X, {"keepVersions": 2})
    commit("echo 1 > f")
    reader = api.create(mounts=READER)
    for number in (2, 3, 4):
        commit(f"echo {number} > f")
    assert ([number for number, _ in versions(api)], reader.read("/d/f")) == ([3, 4], b"1\n")


def test_a_fork_is_independent_of_its_parent(api, commit, look):
    assert refusal(api.post, f"{D}/fork", {"name": "copy"}).code == "drive_not_initialized"
    commit("echo 1 > f")
    parent, fork = api.get(D)["drive"], api.post(f"{D}/fork", {"name": "copy"})["drive"]
    assert (fork["parentDriveId"], fork["rootDriveId"]) == (parent["id"], parent["id"])
    assert refusal(api.post, f"{D}/fork", {"name": "copy"}).code == "conflict"
    commit("echo 2 > f")
    api.delete(D)
    assert look(drive="copy") == "1\n"


def test_a_writer_that_discards_is_never_seen(api, commit, look):
    commit("echo clean > f")
    writer = api.create(mounts={"/d": {"drive": "d", "discard": True}})
    writer.sh("echo poison > /d/f")
    assert look() == "clean\n"
    writer.stop()
    assert (look(), len(versions(api))) == ("clean\n", 1)


def test_a_writer_may_keep_only_chosen_paths(api, commit, look):
    commit("mkdir cache src; echo old > cache/gone; echo clean > src/f")
    writer = api.create(mounts={"/d": {"drive": "d", "keepPaths": ["cache", "link/f"]}})
    script = "rm cache/gone; echo new > cache/f; echo poison > src/f; touch other; ln -s src link"
    writer.sh(script, cwd="/d")
    assert look("ls cache") == "gone\n"
    writer.stop()
    assert look("find . -not -type d | sort; cat */f") == "./cache/f\n./src/f\nnew\nclean\n"


def test_the_size_limit_holds_and_a_full_drive_works_again_after_a_delete(api, driver, commit):
    api.patch(X, {"maxSizeBytes": 32 << 20})
    commit("head -c 20000000 /dev/urandom > inherited")
    box = api.create(mounts=WRITER)
    ran = box.run("sh", "-c", "dd if=/dev/urandom of=/d/big bs=1M count=24 && sleep 60")
    if driver == "btrfs":
        assert "quota" in ran.stderr
    else:
        eventually(lambda: box.refresh().session["status"] == "stopped")
        reason = box.session["pinfoldStopReason"]
        assert (reason["code"], "'d'" in reason["message"]) == ("drive_limit", True)
    box.resume().sh("rm /d/big /d/inherited")
    assert eventually(
        lambda: box.run("sh", "-c", "head -c 25000000 /dev/urandom > /d/new").code == 0
    )


def test_a_mount_point_behind_a_symlink_is_refused_and_nothing_is_held(api):
    box = api.create()
    box.sh("ln -s /etc link")
    error = refusal(box.fork, live=True, mounts={"/home/app/link": {"drive": "d"}})
    assert (error.status, error.message[:7]) == (400, "mounts:")
    assert ("currentSessionId" in api.drive("d"), versions(api)) == (False, [])


def test_hostile_trees_are_committed_compared_and_deleted(api, commit, look):
    commit("touch f")
    deep = "p=$(printf 'd/%.0s' $(seq 500)); mkdir t"
    deep += "; for i in $(seq 20); do mkdir -p n/$p; mv t n/$p; mv n t; done"
    commit(rf"ln -s / root; mkfifo pipe; touch $(printf 'bad\377'); {deep}", sudo=True)
    paths = [each["path"] for each in api.get(f"{X}/diff", limit=100)["changes"]]
    assert (len(paths), look("ls | wc -l")) == (100, "5\n")
    commit("echo x > f", keepPaths=["t", "f"])


def test_usage_is_shown_by_drive_snapshot_and_project(api, driver, commit):
    commit("head -c 3000000 /dev/urandom > f")
    box = api.create(name="box")
    box.sh("head -c 5000000 /dev/urandom > f")
    snapshot = box.snapshot()
    usage = api.get(f"{EXTRAS}/storage")
    megabytes = {each["name"]: round(each["sizeBytes"] / 1e6) for each in usage["items"]}
    assert (usage["storage"]["driver"], megabytes["d"]) == (driver, 3)
    # A microVM's disk holds its filesystem's own tables too.
    assert (saved := megabytes[snapshot["id"]]) in scaled([5], microvm=[5, 6, 7])
    (project,) = usage["projects"]
    assert [round(project[key] / 1e6) for key in ("drivesBytes", "snapshotsBytes")] == [3, saved]


def test_a_writer_starts_from_its_version_only_once(api, commit):
    commit("touch one")
    commit("touch two")
    box = api.create(mounts={"/d": {"drive": "d", "version": 1}})
    box.sh("touch /d/work")
    box.stop()
    assert box.resume().sh("ls /d") == "one\nwork\n"


def test_kept_paths_cannot_take_a_drive_past_its_limit(api, commit, look):
    api.patch(X, {"maxSizeBytes": 16 << 20})
    commit("head -c 12000000 /dev/urandom > old")
    box = api.create(mounts={"/d": {"drive": "d", "keepPaths": ["new"]}})
    box.sh("rm /d/old")
    eventually(lambda: box.run("sh", "-c", "head -c 12000000 /dev/urandom > /d/new").code == 0)
    assert box.stop()["session"]["pinfoldStopReason"]["code"] == "drive_not_committed"
    assert look("ls") == "old\n"


def test_a_resume_that_cannot_place_its_mount_is_not_a_404(api):
    box = api.create(mounts={"/x/y/d": {"drive": "d"}})
    box.sh("mv /x /moved; ln -s /nowhere /x", sudo=True)
    box.stop()
    assert refusal(box.resume).status == 409
