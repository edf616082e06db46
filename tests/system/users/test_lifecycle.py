"""Making and removing users and groups, and taking them along."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from tests.support.server import TINY, eventually
from tests.support.users import add_team, add_users, denied, sh


def test_all_of_it_survives_a_stop_a_snapshot_and_a_fork(tiny, client):
    add_users(tiny, "coder", "reviewer", memory="64M", vcpus=0.5, processes=32)
    team = add_team(tiny, "coder", readers=["reviewer"])
    sh(tiny.as_user("coder"), f"echo mine > note; echo ours > {team}/a")
    users, groups, snapshot = tiny.users.list(), tiny.groups.list(), tiny.snapshot()
    assert [(u.name, u.memory) for u in users] == [
        ("app", None),
        ("coder", 64 << 20),
        ("reviewer", 64 << 20),
    ]
    with tiny.fork() as fork, pinfold.Sandbox.create(snapshot=snapshot, client=client) as copy:
        tiny.stop()
        for each in (tiny, fork, copy):
            coder, reviewer = each.as_user("coder"), each.as_user("reviewer")
            sh(coder, f"umask 077; cp note {team}/a; echo new > {team}/b")
            assert sh(reviewer, f"cat {team}/a {team}/b") == "mine\nnew\n"
            assert denied(reviewer, f"echo >> {team}/b")
            assert denied(reviewer, "ls /home/coder")
            assert coder.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=99M", "count=1"]).exit_code
            assert (each.users.list(), each.groups.list()) == (users, groups)
    snapshot.delete()


def test_a_drive_keeps_its_owners_whatever_order_the_users_are_made_in(client, tmp_path):
    def populate(sandbox, *names):
        users = {n: add_users(sandbox, n, home=f"/data/home/{n}")[0] for n in names}
        add_team(sandbox, "coder", readers=["reviewer"], path="/data/team")
        return users["coder"], users["reviewer"]

    def mounting(mount):
        return pinfold.Sandbox.create(image=TINY, mounts={"/data": mount}, client=client)

    drive = pinfold.Drive.get_or_create(f"users-{uuid.uuid4().hex[:8]}", client=client)
    with mounting(drive) as first:
        coder, _ = populate(first, "coder", "reviewer")
        sh(coder, "umask 077; echo mine > note; echo ours > /data/team/a")
    drive.export(tmp_path / "archive")
    copy = pinfold.Drive.import_archive(tmp_path / "archive", name=f"{drive.name}-2", client=client)
    for mount in (copy, pinfold.Mount(drive, read_only=True)):
        with mounting(mount) as second:
            coder, reviewer = populate(second, "reviewer", "coder")
            assert coder.files.read_text("note") == "mine\n"
            assert denied(reviewer, "cat /data/home/coder/note")
            assert sh(reviewer, "cat /data/team/a") == "ours\n"
            assert denied(reviewer, "echo >> /data/team/a")
    drive.delete()
    copy.delete()


def test_removing_a_user_ends_its_processes_and_keeps_its_home_unless_told(sandbox):
    before = sh(sandbox, "cd /etc; cat passwd shadow; stat -c %a:%G shadow gshadow", sudo=True)
    [coder] = add_users(sandbox, "coder")
    add_team(sandbox, "coder")
    sh(sandbox, "pwck -rq; grpck -r", sudo=True)
    sh(coder, "echo kept > note; setsid sleep 77 >/dev/null &")
    sandbox.users.remove("coder")
    eventually(lambda: "sleep 77" not in sh(sandbox, "ps -eo args="))
    assert sandbox.groups.list()[0].members == ()
    with pytest.raises(pinfold.InvalidRequestError, match="no user 'coder'"):
        coder.run(["true"])
    assert add_users(sandbox, "coder")[0].files.read_text("note") == "kept\n"
    sandbox.users.remove("coder", delete_home=True)
    sandbox.groups.remove("team")
    assert not sandbox.files.exists("/home/coder")
    assert sandbox.groups.list() == []
    assert before == sh(
        sandbox, "cd /etc; cat passwd shadow; stat -c %a:%G shadow gshadow", sudo=True
    )


def test_users_made_at_once_and_beside_useradd_are_all_there(sandbox):
    def add(number):
        if number % 3:
            sandbox.users.create(f"u{number}")
        else:
            sh(sandbox, f"useradd u{number}", sudo=True)

    with ThreadPoolExecutor(9) as pool:
        list(pool.map(add, range(9)))
    users = sandbox.users.list()
    assert {user.name for user in users} == {"ubuntu", *(f"u{number}" for number in range(9))}
    assert len({user.uid for user in users}) == 10


def test_mistakes_are_named_and_change_nothing(tiny):
    add_users(tiny, "coder")
    add_team(tiny, "coder")
    sh(tiny, "mkdir /full; touch /full/x", sudo=True)
    before = sh(tiny, "cat /etc/passwd /etc/group /etc/pinfold/accounts.json")
    users, groups = tiny.users, tiny.groups
    for call, cause in [
        (lambda: users.create("coder"), "already has a user"),
        (lambda: users.create("team"), "already has a group"),
        (lambda: groups.create("coder"), "already has a group"),
        (lambda: users.create("a:0:0"), "name: use"),
        (lambda: users.create("a\n"), "name: use"),
        (lambda: users.create("a", home="/x\nroot::0:0::/:"), "home: use"),
        (lambda: users.create("a", home="/etc/a"), "belongs to the system"),
        (lambda: users.create("a", home="/shared/team/a"), "overlaps the directory of 'team'"),
        (lambda: users.create("a", home="/full"), "not empty"),
        (lambda: users.create("a", uid=0), "uid: "),
        (lambda: users.create("a", memory="1M"), "memory: should be at least 16"),
        (lambda: groups.create("a", path="/"), "belongs to the system"),
        (lambda: groups.create("a", path="/home/coder/x"), "overlaps the home of 'coder'"),
        (lambda: groups.create("a", path="/home/app"), "overlaps the home of 'app'"),
        (lambda: groups.add_member("root", "coder"), "no group 'root'"),
        (lambda: groups.add_member("team", "nobody-here"), "no user"),
        (lambda: users.remove("app"), "the administrator"),
        (lambda: users.update("root", memory="1G"), "account of the system"),
    ]:
        with pytest.raises(pinfold.PinfoldError, match=cause):
            call()
    assert sh(tiny, "cat /etc/passwd /etc/group /etc/pinfold/accounts.json") == before


def test_the_command_line_has_it_all(cli, tiny):
    name = tiny.name
    assert cli("user", "add", name, "coder", "--memory", "1G").stdout == b"/home/coder\n"
    cli("user", "update", name, "coder", "--memory", "0", "--vcpus", "0.5")
    assert cli("user", "ls", name).stdout.split()[-4:] == [b"/home/coder", b"-", b"0.5", b"-"]
    assert cli("group", "add", name, "team").stdout == b"/shared/team\n"
    cli("group", "join", name, "team", "coder", "--read-only")
    assert cli.json("group", "ls", name)[0]["readers"] == ["coder"]
    cli("cp", "--user", "coder", "-", f"{name}:note", stdin=b"text")
    assert cli("exec", name, "--user", "coder", "--", "stat", "-c%U", "note").stdout == b"coder\n"
    cli("group", "leave", name, "team", "coder")
    cli("group", "rm", name, "team")
    cli("user", "rm", name, "coder", "--delete-home")
    assert "no user 'coder'" in cli.error("exec", name, "-u", "coder", "--", "id", exits=125)


def test_a_home_of_the_systems_is_not_deleted_however_it_is_spelled(tiny):
    for number, home in enumerate(("/.", "//", "/tmp/"), 3000):
        line = f"odd{number}:x:{number}:{number}::{home}:/bin/sh"
        sh(tiny, f"echo {line} >> /etc/passwd", sudo=True)
        with pytest.raises(pinfold.InvalidRequestError, match="belongs to the system"):
            tiny.users.remove(f"odd{number}", delete_home=True)


def test_a_home_that_is_someone_elses_is_not_deleted(tiny):
    add_users(tiny, "coder")
    sh(tiny, "chown app /home/coder", sudo=True)
    tiny.users.remove("coder", delete_home=True)
    assert tiny.files.exists("/home/coder")


def test_the_accounts_and_their_files_are_limited(tiny):
    def append(path, line):
        sh(tiny, f"for n in $(seq 3001 3064); do echo {line}; done >> {path}", sudo=True)

    append("/etc/passwd", "u$n:x:$n:$n::/home/u$n:/bin/sh")
    append("/etc/group", "g$n:x:1$n:")
    for create, cause in ((tiny.users.create, "64 users"), (tiny.groups.create, "64 groups")):
        with pytest.raises(pinfold.InvalidRequestError, match=cause):
            create("extra")
    sh(tiny, "seq 60000 >> /etc/passwd", sudo=True)
    with pytest.raises(pinfold.InvalidRequestError, match="over 256K"):
        tiny.users.list()
