import os
import pty
import signal
import subprocess

import pytest

import pinfold
from tests.support.cli import EXECUTABLE, Cli
from tests.support.server import TINY


@pytest.fixture
def drive(client, unique):
    yield pinfold.Drive.get_or_create(unique, client=client).name
    for sandbox in pinfold.Sandbox.list(prefix=unique, client=client):
        sandbox.delete()
    for each in pinfold.Drive.list(prefix=unique, client=client):
        each.delete()


def shell(cli, mount, script, **options):
    argv = "run", "--image", TINY, "--mount", mount, "--cwd", "/data", "sh", "-c", script
    return cli(*argv, **options).stdout.decode()


def on_a_terminal(cli, *arguments, typed=b""):
    controller, terminal = pty.openpty()
    try:
        os.write(controller, typed)
        streams = {"stdin": terminal, "stdout": terminal, "stderr": subprocess.PIPE}
        done = subprocess.run([EXECUTABLE, *arguments], env=cli.env, **streams)
        return done.returncode, done.stderr.decode()
    finally:
        os.close(controller)
        os.close(terminal)


def test_settings(cli, unique):
    assert cli("drive", "create", unique, "--max-size", "64M").stdout == f"{unique}\n".encode()
    assert b"other settings" in cli("drive", "create", unique, "--max-size", "1G").stderr
    assert cli.json("drive", "set", unique, "--keep-versions", "3")["keepVersions"] == 3
    assert b"0B of 64M" in cli("drive", "show", unique).stdout
    _, row = cli("drive", "ls", "--prefix", unique).stdout.decode().splitlines()
    assert row.split()[:4] == [unique, "0", "0B", "64M"]
    cli("drive", "rm", unique)
    assert cli.json("drive", "ls", "--prefix", unique) == []


def test_run_commits_before_it_exits_and_history_is_kept(cli, drive):
    shell(cli, f"{drive}:/data", "echo one > a; exit 3", exits=3)
    shell(cli, f"{drive}:/data:discard", "rm a")
    hostile = r"""touch "$(printf 'x\033[2J\n\377')" """
    shell(cli, f"{drive}:/data:keep=a,b", f"echo two > a; touch c; mkdir b; cd b; {hostile}")
    changes = cli("drive", "diff", drive).stdout.decode().splitlines()
    assert changes == ["changed  a", "added    b", r"added    b/x\x1b[2J\n\xff"]
    assert shell(cli, f"{drive}@1:/data:ro", "touch c; cat *") == "one\n"
    cli("drive", "restore", f"{drive}@1")
    assert b"restore of version 1" in cli("drive", "versions", drive).stdout
    cli("drive", "fork", f"{drive}@2", f"{drive}-fork")
    archive = cli("drive", "export", f"{drive}-fork").stdout
    cli("drive", "import", "-", f"{drive}-copy", stdin=archive)
    assert shell(cli, f"{drive}-copy:/data:ro", "cat a") == "two\n"


def test_mistakes_get_one_line(cli, drive, tmp_path):
    assert "pinfold cp" in cli.error("create", "--mount", "./src:/src", exits=2)
    assert ":keep=" in cli.error("run", "--mount", f"{drive}:/data:r0", "true", exits=125)
    assert "twice" in cli.error("create", "--mount", "a:/data", "--mount", "b:/data", exits=2)
    assert f"{drive}@1" in cli.error("drive", "restore", drive, exits=2)
    assert "committed" in cli.error("drive", "export", drive, tmp_path / "archive")
    assert list(tmp_path.iterdir()) == []


def test_waiting_for_a_drive(cli, client, drive):
    holder = pinfold.Sandbox.create(f"{drive}-holder", mounts={"/data": drive}, client=client)
    run = "run", "--image", TINY, "--mount", f"{drive}:/data"
    assert holder.name in cli.error(*run, "true", exits=125)
    patient, interrupted = (cli.spawn(*run, "--wait", "5m", "cat", "/data/a") for _ in range(2))
    for process in patient, interrupted:
        assert holder.name.encode() in process.stderr.readline()
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait() == 130
    holder.files.write("/data/a", "handed over")
    holder.stop()
    assert (patient.wait(), patient.stdout.read()) == (0, b"handed over")


def test_a_failed_run_points_at_a_full_drive(cli, drive):
    shell(cli, f"{drive}:/data", "head -c 20000000 /dev/urandom > big")
    cli("drive", "set", drive, "--max-size", "16M")
    failing = "run", "--image", TINY, "--mount", f"{drive}:/data", "false"
    assert "of its 16M" in cli.error(*failing)


def test_on_a_terminal(cli, drive):
    code, said = on_a_terminal(cli, "drive", "export", drive)
    assert (code, "terminal" in said) == (2, True)
    code, said = on_a_terminal(cli, "drive", "rm", drive, typed=b"\n")
    assert (code, "[y/N]" in said) == (1, True)
    assert on_a_terminal(cli, "drive", "rm", drive, typed=b"y\n")[0] == 0
    cli("drive", "create", drive)
    assert on_a_terminal(cli, "drive", "rm", "--yes", drive) == (0, "")


def test_df_and_gc(cli, drive):
    report = cli("df", "--all").stdout.decode()
    assert cli.json("df")["storage"]["driver"] in report
    assert drive in report
    cli("drive", "set", drive, "--idle-expiration", "1ms")
    assert drive.encode() in cli("gc", "--dry-run").stdout
    assert drive in [each["name"] for each in cli.json("gc")]


@pytest.mark.slow
def test_a_limit_that_ends_a_session_is_named(start_server):
    cli = Cli(start_server('[storage]\ndriver = "directory"').env)
    cli("drive", "create", "small", "--max-size", "16M")
    cli("create", "box", "--image", TINY, "--mount", "small:/data")
    flood = "head -c 30000000 /dev/urandom > /data/big; sleep 99"
    assert "limit of 16M" in cli.error("exec", "box", "sh", "-c", flood, exits=125)
    assert b"(drive_limit)" in cli("ls").stdout
    cli("drive", "set", "small", "--max-size", "64M")
    assert b"limit of 16M" in cli("exec", "box", "true").stderr


def test_files_and_cp_need_no_sandbox(cli, client, drive, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index").write_text("one")
    (tmp_path / "site/link").symlink_to("index")
    (tmp_path / "site/python").symlink_to("/usr/bin/python3")
    cli("drive", "cp", "site", f"{drive}:", cwd=tmp_path)
    assert b"python -> /usr/bin/python3" in cli("drive", "files", f"{drive}:site/python").stdout
    cli("drive", "cp", "-", f"{drive}:site/index", stdin=b"two")
    assert b"link -> index" in cli("drive", "files", f"{drive}:site").stdout
    assert [each["name"] for each in cli.json("drive", "files", f"{drive}@1")] == ["site"]
    assert cli("drive", "cp", f"{drive}:/site/link", "-").stdout == b"two"
    cli("drive", "cp", f"{drive}@1:site", "old", cwd=tmp_path)
    assert (tmp_path / "old/link").read_text() == "one"
    assert "never changes" in cli.error("drive", "cp", "-", f"{drive}@1:f", exits=2)

    with pinfold.Sandbox.create(image=TINY, mounts={"/data": drive}, client=client):
        assert "add --wait" in cli.error("drive", "cp", "-", f"{drive}:f", stdin=b"")
        waiting = cli.spawn("drive", "cp", "-", f"{drive}:f", "--wait", "5m")
        assert b"Waiting for the drive" in waiting.stderr.readline()
        waiting.stdin.write(b"in turn")
        waiting.stdin.close()
    assert waiting.wait() == 0
    assert cli("drive", "cp", f"{drive}:f", "-").stdout == b"in turn"
