"""A member that is made read-only, or leaves, can change nothing of the group's."""

import pytest

import pinfold
from tests.support.server import TINY
from tests.support.users import add_team, add_users, assert_only_reads, denied, sh, work_together

SET_ACL = """
import os, struct, sys
entries = [(1, 7, -1), (2, 7, os.getuid()), (4, 7, -1), (16, 7, -1), (32, 7, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
for kind in ("access", "default"):
    os.setxattr(sys.argv[1], f"system.posix_acl_{kind}", acl)
"""


def test_a_read_only_member_cannot_change_what_it_made(tiny):
    team = work_together(tiny)
    tiny.groups.add_member("team", "rev", read_only=True)
    assert_only_reads(tiny, team)
    sh(tiny.as_user("coder"), "touch src/own src/by-coder", cwd=team)
    tiny.groups.add_member("team", "rev")
    sh(tiny.as_user("rev"), "echo >> src/own; rm src/theirs", cwd=team)


@pytest.mark.parametrize("leaves", [False, True], ids=["read-only", "removed"])
def test_no_way_in_that_a_member_prepared_stays_open(sandbox, leaves):
    team = work_together(sandbox)
    coder, rev = sandbox.as_user("coder"), sandbox.as_user("rev")
    script = f"""ln {team}/src/own link; umask 0; mkdir open; echo > open/file; echo > grouped
        chmod 664 grouped; cp /bin/sh setuid; chmod 4777 setuid; mv open grouped setuid {team}
        echo > outside; ln -s ~/outside {team}/soft; mkfifo {team}/fifo; mkdir {team}/acl"""
    sh(rev, script)
    rev.run(["python3", "-c", SET_ACL, f"{team}/acl"], check=True)
    sh(coder, "echo > acl/before", cwd=team)

    if leaves:
        sandbox.groups.remove_member("team", "rev")
    else:
        sandbox.groups.add_member("team", "rev", read_only=True)

    sh(coder, "echo > acl/after", cwd=team)
    for name in ("open/file", "open/new", "grouped", "acl/before", "acl/after", "acl/new"):
        assert denied(rev, f"echo >> {team}/{name}"), name
    assert denied(rev, "echo >> link")
    assert denied(rev, "chmod 666 link")
    assert sh(sandbox, f"find {team} -user rev -o -perm -4000", sudo=True) == ""
    assert sh(rev, "echo >> outside; stat -c %U outside") == "rev\n"


def test_only_the_commands_that_have_the_lost_rights_are_killed(tiny):
    coder, rev = add_users(tiny, "coder", "rev")
    earlier = rev.start(["sleep", "99"])
    team = add_team(tiny, "coder", "rev")
    writing, bystander = (each.start(["sleep", "20"], cwd=team) for each in (rev, coder))
    tiny.groups.add_member("team", "rev", read_only=True)
    assert writing.wait() == 137

    reading = rev.start(["sleep", "20"], cwd=team)
    tiny.groups.add_member("team", "rev", read_only=True)
    assert sh(rev, "ps -o comm").count("sleep") == 2
    tiny.groups.remove_member("team", "rev")
    assert reading.wait() == 137
    assert (earlier.refresh().exit_code, bystander.refresh().exit_code) == (None, None)


def test_a_reader_that_was_stored_with_files_of_its_own_only_reads(client):
    with pinfold.Sandbox.create(image=TINY, persistent=True, client=client) as sandbox:
        team = work_together(sandbox)
        # All that making a member read-only used to do.
        script = "sed -i '/^team:/s/,rev$//; /^team.ro:/s/$/rev/' /etc/group"
        sh(sandbox, script, sudo=True)
        assert sandbox.groups.list()[0].readers == ("rev",)
        sandbox.stop()
        assert_only_reads(sandbox, team)


@pytest.fixture
def drive(client):
    drive = pinfold.Drive.get_or_create("read-only-members", client=client)
    yield drive
    drive.delete()


def test_a_reader_cannot_change_what_it_made_on_a_drive_in_another_sandbox(client, drive):
    options = {"image": TINY, "mounts": {"/code": drive}, "client": client}
    with pinfold.Sandbox.create(persistent=True, **options) as review:
        add_users(review, "rev")
        add_team(review, readers=["rev"], path="/code")
        review.stop()
        with pinfold.Sandbox.create(**options) as other:
            work_together(other, path="/code")
        frozen = options | {"mounts": {"/code": pinfold.Mount(drive, read_only=True)}}
        with pinfold.Sandbox.create(**frozen) as third:
            [rev] = add_users(third, "rev")
            add_team(third, readers=["rev"], path="/code")
            assert denied(rev, "rm -f /code/src/theirs")
        assert_only_reads(review, "/code")


def test_nothing_outside_is_taken_through_a_symlink_in_place_of_the_directory(tiny):
    team = work_together(tiny)
    sh(tiny, f"mv {team} /moved; ln -s /home/rev {team}", sudo=True)
    with pytest.raises(pinfold.ConflictError, match="symlink"):
        tiny.groups.add_member("team", "rev", read_only=True)
    assert sh(tiny, "stat -c %U /home/rev") == "rev\n"


def test_a_group_with_no_directory_can_be_left(tiny):
    add_users(tiny, "rev")
    sh(tiny, "echo plain:x:1500:rev >> /etc/group", sudo=True)
    assert tiny.groups.remove_member("plain", "rev").members == ()
    assert not tiny.files.exists("/shared")
