"""What one user cannot do to another."""

import pytest

import pinfold
from tests.support.users import add_team, add_users, denied, sh


def test_a_home_is_private(sandbox):
    coder, reviewer = add_users(sandbox, "coder", "reviewer")
    assert sh(coder, "umask 0; echo plan > plan; pwd; echo $HOME $USER; id -Gn").split() == [
        *("/home/coder", "/home/coder", "coder", "coder")
    ]
    assert coder.files.exists(".bashrc")
    for script in ("ls /home/coder", "cat /home/coder/plan", "touch /home/coder/x"):
        assert denied(reviewer, script), script
    for call in (reviewer.files.list, reviewer.files.read_text, reviewer.files.remove):
        with pytest.raises(pinfold.InvalidRequestError, match="Permission denied"):
            call("/home/coder/plan")
    with pytest.raises(pinfold.InvalidRequestError, match="Permission denied"):
        reviewer.files.write("/home/coder/x", "x")
    assert sandbox.files.read_text("/home/coder/plan") == "plan\n"


def test_a_user_gains_no_privilege_even_where_sudo_would_allow_it(sandbox):
    [coder] = add_users(sandbox, "coder")
    sh(sandbox, "echo 'coder ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/lax", sudo=True)
    assert "no new privileges" in coder.run(["sudo", "-n", "id"]).stderr_text
    with pytest.raises(pinfold.InvalidRequestError, match="sudo or user"):
        coder.run(["id"], sudo=True)
    assert sh(sandbox.as_user("ubuntu"), "sudo id -u") == "0\n"


def test_only_the_administrator_sees_or_signals_another_users_processes(sandbox):
    coder, reviewer = add_users(sandbox, "coder", "reviewer")
    sandbox.start(["sleep", "88"])
    pid = sh(coder, "sleep 77 >/dev/null & echo $!").strip()
    seen = sh(reviewer, "ps -eo user=,args=; cat /proc/*/cmdline || true")
    assert "reviewer" in seen
    assert not any(each in seen for each in ("77", "88", "coder", "pinfold-guest"))
    assert "No such file" in reviewer.run(["cat", f"/proc/{pid}/cmdline"]).stderr_text
    assert denied(reviewer, f"kill {pid}")
    for script in ("ps -eo args=", "sudo ps -eo args="):
        assert "sleep 77" in sh(sandbox, script)
    assert "sleep 77" not in sh(sandbox, "sudo -u reviewer ps -eo args=")


def test_each_user_has_its_own_temporary_directory(client):
    personal = {"TMPDIR": "/tmp", "HOME": "/vercel", "SHARED": "yes"}
    with pinfold.Sandbox.create(env=personal, client=client) as sandbox:
        coder, reviewer = add_users(sandbox, "coder", "reviewer")
        path, home, shared = sh(coder, "mktemp; echo $HOME $SHARED").split()
        assert (home, shared) == ("/home/coder", "yes")
        assert denied(reviewer, f"ls {path}")
        assert sh(reviewer, "mktemp").startswith("/home/reviewer/.tmp/")


def test_members_edit_each_others_files_whatever_the_umask(sandbox, tmp_path):
    one, other, stranger = add_users(sandbox, "one", "other", "stranger")
    team = add_team(sandbox, "one", "other")
    sh(one, "umask 077; mkdir -p a/b; echo 1 > a/b/by-command", cwd=team)
    one.files.write(f"{team}/c/d/by-call", "1\n")
    one.files.mkdir(f"{team}/made")
    sandbox.files.write(f"{team}/by-administrator", "1\n")
    (tmp_path / "deep").mkdir(mode=0o755)
    (tmp_path / "deep/file").write_text("1\n")
    one.files.upload(tmp_path / "deep", f"{team}/uploaded")
    paths = ["a/b/by-command", "c/d/by-call", "by-administrator", "uploaded/file"]
    for path in paths:
        sh(other, f"echo 2 >> {path}; touch {path}.beside", cwd=team)
        other.files.write(f"{team}/{path}", other.files.read_text(f"{team}/{path}") + "3\n")
        assert sh(one, f"echo 4 >> {path}; cat {path}", cwd=team) == "1\n2\n3\n4\n"
    sh(other, "touch made/x; rm -r a c uploaded", cwd=team)
    assert denied(stranger, f"ls {team}")
    one.files.write(f"{team}/private", "key", mode=0o600)
    assert denied(other, f"cat {team}/private")


def test_a_read_only_member_reads_all_and_changes_nothing(tiny):
    coder, reviewer = add_users(tiny, "coder", "reviewer")
    team = add_team(tiny, "coder", readers=["reviewer"])
    sh(coder, "umask 077; mkdir src; echo code > src/a", cwd=team)
    coder.files.write(f"{team}/src/b", "code\n", mode=0o666)
    assert sh(reviewer, "cat src/a src/b", cwd=team) == "code\ncode\n"
    for script in ("echo >> src/a", "echo >> src/b", "touch new", "rm src/a", "mv src old"):
        assert denied(reviewer, f"cd {team}; {script}"), script
    with pytest.raises(pinfold.InvalidRequestError, match="Permission denied"):
        reviewer.files.write(f"{team}/src/a", "x")

    assert tiny.groups.add_member("team", "reviewer").readers == ()
    sh(reviewer, "echo >> src/a", cwd=team)
    assert tiny.groups.remove_member("team", "reviewer").members == ("coder",)
    assert denied(reviewer, f"ls {team}")


def test_sharing_a_directory_takes_in_its_files_but_follows_no_link(tiny):
    [coder] = add_users(tiny, "coder")
    script = """mkdir -p /work/src; cd /work; echo > src/a; echo > key; chmod 600 key
        ln -s /etc/passwd soft; ln -s /etc soft-directory; echo > /target; ln /target hard
        ln -s /work /link"""
    sh(tiny, script, sudo=True)
    with pytest.raises(pinfold.InvalidRequestError, match="/link"):
        tiny.groups.create("team", path="/link")
    add_team(tiny, "coder", path="/work")
    sh(coder, "echo >> /work/src/a; touch /work/src/b")
    for script in ("cat /work/key", "echo >> /etc/passwd", "touch /etc/x", "echo >> /target"):
        assert denied(coder, script), script


def test_a_group_made_as_vercels_clients_do_ignores_the_umask_and_takes_readers(sandbox):
    script = """groupadd team; mkdir -p /shared/team; chown ubuntu:team /shared/team
        chmod 2770 /shared/team; for u in one other; do useradd -m -G team $u; done"""
    sh(sandbox, script, sudo=True)
    sh(sandbox, "sudo -u one sh -c 'umask 077; echo 1 > /shared/team/f'")
    sh(sandbox.as_user("other"), "echo 2 >> /shared/team/f")
    assert sandbox.groups.add_member("team", "other", read_only=True).members == ("one",)
    assert sandbox.as_user("other").files.read_text("/shared/team/f") == "1\n2\n"
    assert denied(sandbox.as_user("other"), "echo 3 >> /shared/team/f")
