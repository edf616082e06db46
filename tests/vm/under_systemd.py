"""Checks that run inside the machine, as root in a login session. test_stock_debian names them.

They come last, and restart the shared server: under emulation each further one costs a minute.
"""

import json
import os
import platform
import pwd
import shlex
import socket
import socketserver
import subprocess
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from pinfold.cli.operator.local_token import grant_local_token
from pinfold.cli.operator.service import UNITS, remove_service
from pinfold.host.network import HOST_ALIAS
from pinfold.model.home import find_server, home_label
from tests.support.api import EXTRAS, Box, text_of
from tests.support.network import echo
from tests.support.server import PINFOLD, eventually
from tests.vm.service_home import as_service, set_up, shown

CGROUPS = Path("/sys/fs/cgroup")
EAT_100_MB = "dd if=/dev/zero of=/dev/null bs=100M count=1"
AWKWARD = 'a "b" %h $HOME [c]'


def output(*argv):
    return subprocess.check_output(argv, text=True, stderr=subprocess.STDOUT).strip()


def cgroup_of(pid):
    return CGROUPS / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def unit_of(server):
    return cgroup_of(server.pid).parent


def as_alice(home, *arguments, **variables):
    """In a login session of her own, which ends with the command."""
    settings = [f"PINFOLD_HOME={home}", *map("=".join, variables.items())]
    command = shlex.join(["env", *settings, *PINFOLD, *arguments]).replace("$", "$$")
    argv = ["systemd-run", "--quiet", "--pipe", "--wait", "--collect"]
    argv += ["runuser", "--login", "alice", "--command", command]
    return subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_the_machine_is_what_most_users_have():
    assert "nsdelegate" in output("findmnt", "--types=cgroup2", "--output=OPTIONS")
    assert cgroup_of(os.getpid()).match("user.slice/*/session-*.scope")


def test_the_server_leaves_the_login_session_for_a_delegated_scope(server):
    scope = unit_of(server)
    assert scope.match("system.slice/pinfold-*.scope")
    assert output("systemctl", "show", "--value", "--property=Delegate", scope.name) == "yes"


def test_limits_outlast_a_reload_of_systemd(server, create):
    box = create(resources={"memory": 64, "vcpus": 1})
    output("systemctl", "daemon-reload")
    assert box.run("sh", "-c", EAT_100_MB).reason == "out_of_memory"
    assert box.sh("cat /sys/fs/cgroup/cpu.max") == "100000 100000\n"
    assert output("systemctl", "is-active", unit_of(server).name) == "active"


def test_two_busy_processes_share_one_vcpu(create):
    box = create(resources={"vcpus": 1})
    spin = "timeout 4 taskset {} sh -c 'while :; do :; done' &"
    used = "grep usage_usec /sys/fs/cgroup/cpu.stat;"
    started = time.monotonic()
    before, after = box.sh(f"{used} {spin.format(1)} {spin.format(2)} wait; {used}").split()[1::2]
    assert 0 < (int(after) - int(before)) / 1e6 < time.monotonic() - started + 0.2


def test_a_live_snapshot_is_of_one_moment_and_the_writer_goes_on(server, create):
    box = create()
    box.start("sh", "-c", "for i in $(seq 9999); do echo $i >> a; echo $i >> b; usleep 9999; done")
    eventually(lambda: box.run("test", "-s", "b").code == 0)
    source = {"type": "snapshot", "snapshotId": box.snapshot(stop=False)["id"]}
    a, b = map(int, create(source=source).sh("wc -l < a; wc -l < b").split())
    assert a - b in (0, 1)
    then = box.read("b")
    eventually(lambda: box.read("b") != then)


def test_files_and_drives_outlast_a_stop(server, create):
    assert server.api.get(f"{EXTRAS}/storage")["storage"]["driver"] == "btrfs"
    assert "pool.img" in output("losetup")
    server.api.drive("data")
    box = create(mounts={"/data": {"drive": "data"}})
    box.sh("echo own > file; echo shared > /data/file")
    box.stop()
    assert box.resume().sh("cat file /data/file") == "own\nshared\n"
    reader = create(mounts={"/data": {"drive": "data", "mode": "read-only"}})
    assert reader.sh("cat /data/file") == "shared\n"
    assert "Read-only" in reader.run("touch", "/data/new", sudo=True).stderr


def test_a_user_restarts_a_killed_server_through_sudo_and_it_adopts_from_a_new_scope(server):
    old = unit_of(server)
    server.api.drive("adopted")
    box = server.api.create(resources={"memory": 64}, mounts={"/data": {"drive": "adopted"}})
    box.api.post(f"{box.session_path}/extend-timeout", {"duration": 1_800_000})
    command = box.start("cat", attachStdin=True)
    box.sh("echo kept > /data/file")
    server.kill()
    started = as_alice(server.home, "server", "start")
    assert started.returncode == 0, started
    subprocess.run(["loginctl", "terminate-user", "alice"], check=False)
    assert unit_of(server.connect()).match("system.slice/pinfold-*.scope")
    assert unit_of(server) != old

    box = Box(server.api, box.full)
    box.feed(command, b"alive", close=True)
    assert box.finish(command).stdout == "alive"
    assert box.run("sh", "-c", EAT_100_MB).reason == "out_of_memory"
    box.snapshot(stop=False)
    box.stop()
    assert box.resume().sh("cat /data/file") == "kept\n"
    box.delete()
    # The gateway moved to the new scope when it was adopted.
    assert cgroup_of(server.gateway_pid()).parent == unit_of(server)
    eventually(lambda: not old.exists())


def test_doctor_tells_a_user_the_truth(server):
    grant_local_token(server.home, pwd.getpwnam("alice"))
    checks = {c["name"]: c for c in json.loads(as_alice(server.home, "doctor", "--json").stdout)}
    failed = {name for name, check in checks.items() if not check["ok"]}
    assert failed == {"gpg", "skopeo", "images"}, checks
    assert checks["cgroups"]["finding"] == "v2"
    assert checks["kernel"]["finding"] == f"Linux {platform.release()}"
    assert checks["storage"]["finding"].startswith("btrfs")


def test_a_running_sandbox_does_not_hold_up_a_shutdown(server):
    server.api.create()
    scope = unit_of(server)
    assert output("systemctl", "show", "--value", "--property=TimeoutStopUSec", scope.name) == "10s"
    output("systemctl", "stop", scope.name)
    eventually(lambda: not scope.exists())


def test_a_service_must_be_delegated_and_then_keeps_its_sandboxes(server):
    server.stop()
    run = ["systemd-run", "--collect", f"--setenv=PINFOLD_HOME={server.home}"]
    argv = [*run, "--pipe", "--property=RuntimeMaxSec=300", *PINFOLD, "serve"]
    refused = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert "Add Delegate=yes" in refused.stderr
    output(*run, "--unit=pinfold", "--property=Delegate=yes", *PINFOLD, "serve")
    eventually(lambda: find_server(server.home), within=300)
    box = server.connect().api.create(resources={"memory": 64})
    assert unit_of(server).name == "pinfold.service"
    assert box.run("sh", "-c", EAT_100_MB).reason == "out_of_memory"
    assert output("systemctl", "is-active", "pinfold") == "active"


@pytest.fixture(scope="module")
def echo_port():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda peer, *_: echo(peer)) as echoing:
        echoing.daemon_threads = True
        threading.Thread(target=echoing.serve_forever, daemon=True).start()
        yield echoing.server_address[1]
        echoing.shutdown()


@pytest.fixture(scope="module")
def installed(echo_port):
    """From `setup --service`, in a home whose name a careless unit would misread."""
    network = f'[network]\nexceptions = ["{HOST_ALIAS}:{echo_port}"]\n'
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", AWKWARD)
        server = as_service(Path("/var/tmp", AWKWARD), network)
    yield server
    remove_service(server.home)
    assert "Traceback" not in server.remove()


def test_installed_it_is_enabled_and_has_setups_variables_in_private(installed):
    assert shown(installed.unit, "MainPID") == str(installed.pid)
    assert (
        f"{installed.unit}, is active, and starts at boot"
        in installed.cli("server", "status").stdout
    )
    assert installed.url in installed.cli("server", "logs").stdout
    assert f"no_proxy={AWKWARD}\0" in Path(f"/proc/{installed.pid}/environ").read_text()
    assert "no_proxy" not in output("systemctl", "show", installed.unit)
    assert (installed.home / "service.env").stat().st_mode & 0o777 == 0o600


def test_installed_it_restarts_around_commands_connections_and_limits(installed, echo_port):
    talker = installed.api.create(timeout=3_600_000)
    idle = installed.api.create(timeout=3_600_000, resources={"memory": 64})
    command = talker.start("nc", HOST_ALIAS, str(echo_port), attachStdin=True)

    def converse(word):
        talker.feed(command, f"{word}\n".encode())
        eventually(lambda: word in text_of(talker.logs(command, follow=False), "stdout"))

    converse("first")
    output("systemctl", "stop", installed.unit)
    output("systemctl", "daemon-reload")
    output("systemctl", "start", installed.unit)
    assert find_server(installed.home), "the start returned before the server was ready"
    converse("second")
    installed.kill()
    eventually(lambda: find_server(installed.home), within=900)
    converse("third")
    assert shown(installed.unit, "MainPID") == str(installed.connect().pid)
    assert idle.run("sh", "-c", EAT_100_MB).reason == "out_of_memory"
    assert installed.api.create().sh("echo new") == "new\n"


def test_installed_its_ceilings_hold_its_sandboxes_too(installed):
    ceilings = ("MemoryMax=1500M", "TasksMax=5000", "CPUQuota=150%")
    output("systemctl", "set-property", "--runtime", installed.unit, *ceilings)
    installed.cli("server", "restart")
    [scope] = CGROUPS.glob(f"system.slice/pinfold-*-{installed.connect().pid}.scope")
    found = [(scope / name).read_text() for name in ("memory.max", "pids.max", "cpu.max")]
    assert found == [f"{1500 << 20}\n", "5000\n", "150000 100000\n"]
    assert (scope / home_label(installed.home)).is_dir()
    output("systemctl", "revert", installed.unit)


def test_installed_it_is_what_setup_and_a_users_command_start(installed):
    before = installed.connect().pid
    assert set_up(installed, "--user", "alice").pid == before
    installed.cli("server", "stop", "--sandboxes")
    assert shown(installed.unit, "ActiveState") == "inactive"
    eventually(lambda: not list(CGROUPS.rglob(f"{home_label(installed.home)}*")))
    listed = as_alice(installed.home, "ls", PINFOLD_POOL__MOST="1")
    assert (listed.returncode, "does not get variables" in listed.stderr) == (0, True), listed
    assert shown(installed.unit, "MainPID") == str(installed.connect().pid)


def test_installed_it_says_why_it_cannot_start_and_is_removed_whole(installed):
    installed.cli("server", "stop")
    with socket.create_server(("127.0.0.1", urlsplit(installed.url).port)):
        said = installed.cli("server", "start", check=False).stderr
    assert "did not start. Cannot listen" in said
    assert shown(installed.unit, "ActiveState") == "inactive"
    remove_service(installed.home)
    assert shown(installed.unit, "LoadState") == "not-found"
    assert not list(UNITS.rglob(installed.unit))
