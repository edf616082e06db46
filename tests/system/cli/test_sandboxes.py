import subprocess
import sys
from importlib.metadata import version

import pinfold
from tests.support import oci
from tests.support.cli import EXECUTABLE
from tests.support.leftovers import kill_session
from tests.support.server import eventually


def test_a_sandboxs_life(cli, unique):
    options = "--vcpus", "1", "--memory", "256M", "--timeout", "10m", "--env", "A=1"
    assert cli("create", unique, *options).stdout == f"{unique}\n".encode()
    assert cli("exec", unique, "printenv", "A").stdout == b"1\n"
    assert cli.json("extend", unique, "5m")["timeout"] == 15 * 60_000
    _, row = cli("ls", "--prefix", unique).stdout.decode().splitlines()
    assert row.split()[:5] == [unique, "running", "default", "1", "256M"]
    cli("stop", unique)
    assert [each["status"] for each in cli.json("ls", "--prefix", unique)] == ["stopped"]
    cli("rm", unique)
    assert cli("ls", "-q", "--prefix", unique).stdout == b""


def test_rm_goes_on_past_a_missing_name(cli, unique):
    cli("create", "--name", unique)
    made_up = cli("create").stdout.decode().strip()
    assert "no-such-box" in cli.error("rm", unique, "no-such-box", made_up)
    assert not {unique, made_up} & {each["name"] for each in cli.json("ls")}
    cli("rm", "--force", unique)


def test_a_crash_shows_in_the_list_and_at_the_next_command(cli, client, server, sandbox):
    box = pinfold.Sandbox.get(sandbox, client=client)
    kill_session(server, box.info.session_id)
    eventually(lambda: box.refresh().status == "failed")
    assert b"failed (crashed)" in cli("ls", "--prefix", sandbox).stdout
    assert f"Sandbox {sandbox} had stopped." in cli("exec", sandbox, "true").stderr.decode()
    assert box.refresh().stop_reason is None


def test_mistakes_get_one_line(cli, sandbox):
    assert sandbox in cli.error("create", sandbox)
    assert "one name" in cli.error("create", "a", "--name", "b")
    assert "KEY=VALUE" in cli.error("create", "--tag", "plain")
    assert "pinfold ls --help" in cli.error("ls", "--nonsense", exits=2)
    assert "\x1b" not in cli.error("stop", "\x1b[2J")


def test_detached_commands_can_be_listed_read_and_signalled(cli, sandbox):
    assert "no command" in cli.error("logs", sandbox)
    script = "echo err >&2; echo out; exec sleep 99"
    command_id = cli("exec", "--detach", sandbox, "sh", "-c", script).stdout.decode().strip()
    follower = cli.spawn("logs", "--follow", sandbox)
    assert (follower.stdout.readline(), follower.stderr.readline()) == (b"out\n", b"err\n")
    so_far = cli("logs", sandbox, command_id)
    assert (so_far.stdout, so_far.stderr) == (b"out\n", b"err\n")
    cli("kill", sandbox, command_id, "--signal", "usr1")
    assert follower.wait() == 0
    assert [(each["id"], each["exitCode"]) for each in cli.json("ps", sandbox)] == [
        (command_id, 138)
    ]


def test_tables_show_markup_and_escapes_as_text(cli, sandbox):
    cli("exec", sandbox, "true", "[red]x[/] :smile: \x1b[2J\n\u202e")
    assert r"[red]x[/] :smile: \x1b[2J\n\u202e" in cli("ps", sandbox).stdout.decode()


def test_env_gives_what_another_client_needs(cli, server, tmp_path):
    variables = cli.json("env")
    assert variables.items() >= {"PINFOLD_URL": server.url, "PINFOLD_TOKEN": server.token}.items()
    script = f'eval "$({EXECUTABLE} env)"; PINFOLD_HOME={tmp_path} {EXECUTABLE} image ls'
    assert b"default" in subprocess.check_output(script, shell=True, env=cli.env)


def test_images(cli, unique):
    done = cli("image", "import", "-", "--name", unique, stdin=oci.busybox_archive())
    imported = done.stdout.decode().strip()
    assert cli("run", "--image", imported, "id", "-un").stdout == b"app\n"
    with oci.registry(private=True) as registry:
        reference = registry.push(oci.busybox_archive(), "tools:1")
        username, password = registry.credentials
        pull = "image", "pull", reference, "--username", username
        assert "--password-stdin" in cli.error(*pull)
        done = cli(*pull, "--password-stdin", stdin=f"{password}\n".encode())
    assert done.stdout == f"{reference}\n".encode()
    cli("image", "rm", imported, reference)
    assert not {imported, reference} & {image["name"] for image in cli.json("image", "ls")}


def test_version_and_help(cli):
    printed = subprocess.check_output([sys.executable, "-m", "pinfold", "--version"], text=True)
    assert printed == f"pinfold {version('pinfold')}\n"
    assert {b"run", b"cp", b"image", b"doctor"} <= set(cli("--help").stdout.split())


def test_exec_and_run_import_nothing_slow(cli, sandbox):
    cli.env["PYTHONPROFILEIMPORTTIME"] = "1"
    by_exec = set(cli("exec", "-ni", "-e", "A=b", sandbox, "true").stderr.decode().split())
    by_run = set(cli("run", "--", "true").stderr.decode().split())
    assert "pinfold.sdk.sandbox.async_sandbox" in by_run - by_exec
    slow = {"rich", "httpx", "asyncio", "tarfile", "ssl", "http.client", "pydantic", "shutil"}
    slow |= {"encodings.idna", "pinfold.host", "pinfold.sdk.storage.drives", "pinfold.sdk.files"}
    assert not (by_exec | by_run) & slow
