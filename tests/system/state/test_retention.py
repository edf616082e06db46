"""What is kept and what goes when nobody has said."""

import pytest

from pinfold import Client, Sandbox
from tests.support import leftovers
from tests.support.api import DRIVES, EXTRAS, SNAPSHOTS, refusal
from tests.support.server import eventually, scaled

D = f"{DRIVES}/d"
X = f"{EXTRAS}/drives/d"


@pytest.fixture
def client(site):
    return Client(url=site.url, token=site.token)


def kept(api):
    found = api.everything(SNAPSHOTS, "snapshots", sortOrder="asc", limit=100)
    return [each["id"] for each in found if each["status"] == "created"]


def stop_and_resume(box, times):
    saved = []
    for number in range(times):
        box.write("f", b"%d" % number)
        saved.append(box.stop()["snapshot"]["id"])
        box.resume()
    return saved


def versions(api):
    return [each["version"] for each in api.everything(f"{X}/versions", "versions")][::-1]


def test_stops_leave_a_bounded_history_and_never_push_out_what_someone_chose(api):
    box = api.create()
    taken = box.snapshot(stop=False)["id"]
    (template,) = stop_and_resume(box, 1)
    api.create(source={"type": "snapshot", "snapshotId": template}).delete()
    api.patch(box.path, {"currentSnapshotId": taken})
    left_by_rollback = box.stop()["snapshot"]["id"]
    saved = stop_and_resume(box.resume(), 5)
    assert kept(api) == [taken, template, left_by_rollback, *saved[2:]]
    listed = api.everything(SNAPSHOTS, "snapshots", sortOrder="asc")
    expiring = [each["id"] for each in listed if "expiresAt" in each]
    assert expiring == saved[2:4]


@pytest.mark.parametrize("choice", [{"keepLastSnapshots": None}, {"snapshotExpiration": 0}])
def test_a_sandbox_that_asks_keeps_its_whole_history(api, choice):
    box = api.create()
    saved = stop_and_resume(box, 2)
    api.patch(box.path, choice)
    saved += stop_and_resume(box, 2)
    assert kept(api) == saved


def test_snapshots_that_a_delete_is_told_to_keep_do_not_expire(api, client):
    told, untold = Sandbox.create(image="tiny", client=client), api.create()
    told.stop()
    untold.stop()
    told.delete(snapshots="none")
    untold.delete()
    listed = api.everything(SNAPSHOTS, "snapshots", sortOrder="asc")
    assert ["expiresAt" in each for each in listed if each["status"] == "created"] == [False, True]


@pytest.mark.parametrize("forks", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_forks_leave_nothing(site, api, client, forks):
    sandbox = Sandbox.create(image="tiny", client=client)
    for _ in range(scaled(forks, microvm=2)):
        with sandbox.fork():
            pass
    assert kept(api) == []
    assert eventually(lambda: len(leftovers.volumes(site)) == 1)


def test_forks_in_turn_never_use_up_a_quota(start_server):
    server = start_server('[quotas]\nstorage = "32M"')
    sandbox = Sandbox.create(image="tiny", client=Client(url=server.url, token=server.token))
    sandbox.run("head -c 10000000 /dev/urandom > f", shell=True, check=True)
    for _ in range(5):
        with sandbox.fork() as fork:
            assert fork.files.stat("f").size == 10_000_000


def test_a_forks_snapshot_lasts_just_as_long_as_the_fork_needs_it(api):
    parent = api.create()
    parent.write("f", b"forked")
    fleeting, lasting = parent.fork(live=True, persistent=False), parent.fork(live=True)
    assert refusal(parent.fork, live=True, image="other").status == 400
    parent.delete(deleteOrphanSnapshots=True)
    api.post(f"{EXTRAS}/gc")
    own = lasting.stop()["snapshot"]["id"]
    fleeting.stop()
    assert kept(api) == [fleeting.sandbox["currentSnapshotId"], own]
    assert fleeting.resume().read("f") == b"forked"
    fleeting.delete()
    assert (kept(api), lasting.resume().read("f")) == ([own], b"forked")


def test_a_deleted_parents_snapshot_goes_with_its_last_fork(api, client):
    parent = Sandbox.create(image="tiny", client=client)
    parent.stop()
    with parent.fork():
        parent.delete()
        assert len(kept(api)) == 1
    assert kept(api) == []


def test_a_writer_that_changed_nothing_commits_no_version(api, commit, look):
    api.drive("d", keepVersions=3)
    commit("mkdir cache; echo precious > f; echo x > cache/x; ln -s f link")
    commit("rm f")
    for mount in ({}, {}, {"version": 2}, {"keepPaths": ["cache"]}):
        commit("ls -lR; cat cache/x; readlink link", **mount)
    commit("touch elsewhere", keepPaths=["cache"])
    box = api.create(mounts={"/d": {"drive": "d"}})
    look("ls")  # This copies the writer's files.
    box.delete()
    assert versions(api) == [1, 2]
    api.post(f"{X}/restore", {"version": 1})
    assert look("cat f") == "precious\n"


@pytest.mark.parametrize("mount", [{}, {"keepPaths": ["in"]}], ids=["all", "kept"])
def test_the_least_change_is_committed(api, commit, mount):
    api.drive("d")
    commit("mkdir -p in/sub; cd in; echo 1 > f; cp -p f twin; ln -s f link")
    changes = [
        "cp -p f /tmp/t; echo 2 1<> f; touch -r /tmp/t f; cp -p f twin",
        "touch -r . /tmp/t; ln -f f twin; touch -r /tmp/t .",
        "touch -d '2001-01-01 00:00' sub",
        "chmod 600 f",
        "chown -h 7 link",
    ]
    for number, change in enumerate(changes, 2):
        commit(f"cd in; {change}", sudo=True, **mount)
        assert api.get(D)["drive"]["version"] == number, change


def test_a_restore_pushes_out_no_other_files(api, commit, look):
    api.drive("d", keepVersions=3)
    for number in range(1, 6):
        commit(f"echo {number} > f")
    api.post(f"{X}/restore", {"version": 4})
    assert (versions(api), look(version=3)) == ([3, 4, 5, 6], "3\n")
    for number in (5, 6, 7, 8):
        api.post(f"{X}/restore", {"version": number})
    assert versions(api) == [3, 8, 9, 10]


def test_what_a_stopped_sandbox_mounts_is_pinned(site, api, commit):
    drive = api.drive("d", keepVersions=1, idleExpiration=1)
    commit("echo 1 > f")
    box = api.create(name="needy", mounts={"/d": {"drive": "d", "mode": "snapshot", "version": 1}})
    by_id = api.create(name="other", mounts={"/d": {"drive": drive["id"]}})
    box.stop()
    by_id.stop()
    for number in (2, 3):
        commit(f"echo {number} > f")
    api.post(f"{EXTRAS}/gc")
    refused = site.cli("drive", "rm", "d", check=False)
    assert (refused.returncode, "'needy', 'other'" in refused.stderr) == (1, True)
    assert (versions(api), box.resume().read("/d/f")) == ([1, 3], b"1\n")
    assert refusal(api.delete, D).code == "drive_mounted"

    box.delete()
    commit("echo 4 > f")
    assert versions(api) == [4]
    api.patch(by_id.path, {"mounts": {}})
    api.delete(D)


def test_a_snapshot_that_is_given_up_stays_for_as_long_as_it_is_needed(api):
    box = api.create()
    older = box.snapshot(stop=False, label="mine")
    current = box.snapshot(label="mine")
    assert [each["pinfoldLabel"] for each in (older, current)] == ["mine"] * 2
    for each in (older, current):
        api.delete(f"{SNAPSHOTS}/{each['id']}", whenUnused=True)
    assert kept(api) == [current["id"]]
    assert stop_and_resume(box.resume(), 1) == kept(api)


def test_the_servers_expiry_spares_an_agents_work(start_server):
    api = start_server("[retention]\nsnapshots = '1h'\n").api_for("default")
    made = ({}, {"tags": {"pane": "1"}}, {"name": "agent-0123abcd"})
    saved = [api.create(persistent=True, **each).stop()["snapshot"] for each in made]
    assert ["expiresAt" in each for each in saved] == [True, False, False]
