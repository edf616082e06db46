"""`pinfold setup`, `serve`, `server` and `doctor`."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support import leftovers
from tests.support.api import SANDBOXES, Api, refusal
from tests.support.server import PINFOLD, Server, eventually

NOBODY = 65534


@pytest.fixture
def idle():
    """A home with no server running."""
    server = Server()
    yield server
    server.remove()


def status(server):
    result = server.cli("server", "status", "--json", check=False)
    return json.loads(result.stdout) | {"code": result.returncode}


def as_nobody(server, *arguments):
    """Without any capability. The Python in use may lie where others cannot reach it, so in a
    mount namespace its way is opened: each closed directory is replaced by its contents."""
    script = """
        import os, subprocess, sys
        from pathlib import Path
        for closed in sorted({d for p in sys.path if p for d in Path(p).resolve().parents}):
            if not closed.stat().st_mode & 1:
                old = os.open(closed, os.O_RDONLY)
                subprocess.run(["mount", "-t", "tmpfs", "open", closed], check=True)
                for name in os.listdir(old):
                    if os.path.isdir(source := f"/proc/{os.getpid()}/fd/{old}/{name}"):
                        (closed / name).mkdir()
                        subprocess.run(["mount", "-c", "--bind", source, closed / name], check=True)
        os.setgroups([]); os.setgid(65534); os.setuid(65534)
        os.execv(sys.argv[1], sys.argv[1:])
    """
    command = ["unshare", "--mount", PINFOLD[0], "-c", f"if True:{script}", *PINFOLD, *arguments]
    return subprocess.run(
        command, env=server.env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


@pytest.mark.slow
def test_start_status_logs_and_stop(idle):
    assert (status(idle)["code"], status(idle)["pid"]) == (3, None)
    with ThreadPoolExecutor() as pool:
        started = set(pool.map(lambda _: idle.cli("server", "start").stdout, range(3)))
    running = status(idle)
    assert started == {f"The server is running at {running['url']} (pid {running['pid']}).\n"}
    assert urlsplit(running["url"]).hostname == "127.0.0.1"
    assert running["url"] in idle.cli("server", "logs").stdout
    idle.cli("server", "stop")
    assert status(idle)["running"] is False
    assert "not running" in idle.cli("server", "stop").stdout
    assert idle.start().url == running["url"]


def test_a_start_that_loses_the_race_leaves_no_server_to_take_over(idle, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if 'serve' in sys.orig_argv:\n"
        f"    os.symlink(f'/proc/{{os.getpid()}}', '{tmp_path}/loser')\n"
        "    time.sleep(60)\n"
        "    os._exit(1)\n"
    )
    slow = idle.env | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen([*PINFOLD, "server", "start"], env=slow) as start:
        eventually((tmp_path / "loser").exists)
        idle.start()
    assert (start.returncode, (tmp_path / "loser").exists()) == (0, False)


def test_stop_leaves_sandboxes_running_unless_told_otherwise(start_server):
    server = start_server()
    box = server.api.create()
    box.write("f", b"saved")
    assert "still running: 1" in server.cli("server", "stop").stdout
    assert leftovers.processes(server)
    server.cli("server", "stop", "--sandboxes")
    assert leftovers.processes(server) == []
    box.api = server.start().api
    assert box.refresh().session["pinfoldStopReason"]["code"] == "server_stopped"
    assert box.resume().read("f") == b"saved"


def test_serve_runs_in_the_foreground_and_alone(idle):
    with subprocess.Popen([*PINFOLD, "serve"], env=idle.env, stderr=subprocess.PIPE) as serving:
        try:
            assert idle.connect().api.get(SANDBOXES)["sandboxes"] == []
            assert "Another server" in idle.cli("serve", check=False).stderr
        finally:
            serving.send_signal(signal.SIGINT)
        assert (serving.wait(), idle.url.encode() in serving.stderr.read()) == (0, True)


def test_homes_coexist_and_share_nothing(server, start_server):
    other = start_server()
    assert (other.url != server.url, other.id_base != server.id_base) == (True, True)
    assert refusal(Api(other.url, server.token).get, SANDBOXES).status == 401


@pytest.mark.slow
def test_what_keeps_the_server_from_starting_is_named(idle):
    def complaint():
        result = idle.cli("server", "start", check=False)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        return result.stderr

    path = idle.home / "config.toml"
    original = path.read_text().partition("[engine]")[0]
    with socket.create_server(("127.0.0.1", int(original.split()[-1]))):
        assert "Change server.host or server.port" in complaint()
    path.write_text(original + 'host = "0.0.0.0"')
    assert "unencrypted" in complaint()
    path.write_text(original + "[limits]\nvcpu = 1")
    assert "Did you mean limits.vcpus" in complaint()


def test_a_directory_with_other_things_is_not_taken_as_a_home(idle, tmp_path):
    (tmp_path / "logs").mkdir()
    idle.env["PINFOLD_HOME"] = str(tmp_path)
    for arguments in (["setup"], ["serve"], ["server", "start"], ["ls"]):
        assert "holds other things" in idle.cli(*arguments, check=False).stderr
    assert [path.name for path in tmp_path.rglob("*")] == ["logs"]
    idle.env["PINFOLD_HOME"] = str(idle.home)


def test_after_setup_daily_use_needs_no_root(server):
    assert "pinfold setup" in as_nobody(server, "ls").stderr
    subprocess.run([*PINFOLD, "setup"], env=server.env | {"SUDO_UID": str(NOBODY)}, check=True)
    try:
        result = as_nobody(server, "run", "--", "id", "-un")
        assert (result.stdout, result.stderr) == ("ubuntu\n", "")
        assert as_nobody(server, "doctor").returncode == 0
        assert (server.home / f"tokens/{NOBODY}").stat().st_mode & 0o777 == 0o600
    finally:
        (server.home / f"tokens/{NOBODY}").unlink()
        server.connect()  # Setup restarts a server whose user has other mirrors.


def test_a_user_who_may_not_start_the_server_is_told_how(idle):
    idle.start().stop()
    result = as_nobody(idle, "ls")
    assert (result.returncode, "pinfold server start" in result.stderr) == (1, True)
    assert status(idle)["running"] is False


def failures(result):
    return {each["name"]: each for each in json.loads(result.stdout) if not each["ok"]}


def test_doctor_is_content_and_names_the_storage_driver(server):
    # Once any test has tried microVMs here, doctor warns if they are emulated.
    assert failures(server.cli("doctor", "--json")).keys() <= {"microvm"}
    assert "btrfs: snapshots" in server.cli("doctor").stdout


def test_doctor_names_missing_programs_and_their_fixes(idle):
    hide = "for p in skopeo mkfs.btrfs; do mount --bind /dev/null $(command -v $p); done"
    command = ["unshare", "--mount", "sh", "-c", f'{hide}; exec "$@"', "sh", *PINFOLD]
    result = subprocess.run([*command, "doctor", "--json"], env=idle.env, capture_output=True)
    found = failures(result)
    assert (result.returncode, found["storage"]["finding"][:9]) == (1, "directory")
    for name, package in (("skopeo", "skopeo"), ("storage", "btrfs-progs")):
        assert f"apt-get install {package}" in found[name]["fix"]


@pytest.mark.parametrize("arguments", [["doctor"], ["setup"], ["serve"]])
def test_restricted_user_namespaces_are_named_with_the_fix(idle, arguments):
    # The sysctl belongs to the user namespace that this makes; the machine's own is untouched.
    restrict = 'echo 0 > /proc/sys/user/max_user_namespaces; exec "$@"'
    command = ["unshare", "--user", "--map-root-user", "sh", "-ec", restrict, "sh", *PINFOLD]
    result = subprocess.run([*command, *arguments], env=idle.env, capture_output=True, text=True)
    assert result.returncode == 1
    assert "user.max_user_namespaces is 0" in result.stdout + result.stderr
    assert "sysctl -w user.max_user_namespaces=" in result.stdout + result.stderr


def test_a_server_does_not_inherit_the_keys_of_whoever_started_it(idle):
    idle.env |= {"OPENAI_API_KEY": "sk-51f0", "no_proxy": "kept.test"}
    environment = Path(f"/proc/{idle.start().pid}/environ").read_text()
    assert "no_proxy=kept.test" in environment
    assert "sk-51f0" not in environment
