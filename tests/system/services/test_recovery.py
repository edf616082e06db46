"""Services outlive the server, and come back after a crash or from a backup."""

import os
import signal
from contextlib import closing, suppress
from pathlib import Path

import pytest

import pinfold
from pinfold.model.units import MIB
from tests.support import leftovers
from tests.support.probes import files_with
from tests.support.server import TINY, Server, eventually, running
from tests.system.services.programs import count_of, httpd, log_of, statuses


@pytest.fixture(scope="module")
def server():
    with running(Server('[defaults]\ntimeout = "2s"')) as private:
        yield private


def _sandbox(server, name):
    client = pinfold.Client(url=server.url, token=server.token)
    return pinfold.Sandbox.get_or_create(name, image=TINY, timeout="1h", client=client)


def _pid_of(server, *argv):
    for pid in leftovers.processes(server):
        with suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1] == [*argv]:
                return pid
    return None


@pytest.mark.container_only("it signals a sandbox's processes from the host")
def test_they_run_on_without_the_server_and_are_adopted(server):
    sandbox = _sandbox(server, "adopted")
    add = sandbox.services.add
    add("once", "echo x >> ran", shell=True, restart="never")
    half_removed = _sandbox(server, "half-removed")
    half_removed.services.add("gone", ["sleep", "770"], wait=False)
    eventually(lambda: _pid_of(server, "sleep", "770"))
    add("mortal", ["sleep", "771"], wait=False)
    add("chatty", f"sleep 772; yes | head -c {4 * MIB}; exec sleep 773", shell=True, wait=False)
    web = add("web", f"echo up; {httpd(80)}", shell=True, port=80)
    with closing(sandbox.services.logs("web", follow=True)) as entries:
        assert next(entries).text == "up\n"
        server.kill()
        for number in ("771", "772"):
            os.kill(eventually(lambda: _pid_of(server, "sleep", number)), signal.SIGKILL)  # noqa: B023
        eventually(lambda: _pid_of(server, "sleep", "773"))
        forget = "UPDATE sandboxes SET config = json_remove(config, '$.services')"
        leftovers.change(server.home, f"{forget} WHERE name = 'half-removed'")
        server.start()

        eventually(lambda: count_of(half_removed, "sleep 770") == 0)
        expected = {"once": "finished", "mortal": "ready", "chatty": "ready", "web": "ready"}
        eventually(lambda: sandbox.services.get("mortal").restarts)
        eventually(lambda: statuses(sandbox) == expected)
        assert sandbox.services.get("web").command_id == web.command_id
        assert [count_of(sandbox, each) for each in ("httpd", "sleep 771", "sleep 773")] == [1] * 3
        assert sandbox.files.read_text("ran") == "x\n"
        eventually(lambda: "lost while the server was down" in log_of(sandbox, "chatty", tail=2))
        sandbox.services.restart("web", wait=False)
        assert next(entries).stream == "notice"


def test_one_does_not_keep_a_session_past_its_timeout(server):
    box = server.api.create(services=[{"name": "idle", "command": "sleep", "args": ["777"]}])
    sandbox = _sandbox(server, box.name)
    assert eventually(lambda: sandbox.refresh().stop_reason).code == "timeout"


def test_they_come_back_after_a_crash_and_from_a_backup(server, start_server, tmp_path):
    sandbox = _sandbox(server, "kept")
    script = f": argv-secret; echo ${{#KEY}}; {httpd(80)}"
    sandbox.services.add("web", script, shell=True, port=80, env={"KEY": "env-secret"})
    leftovers.kill_session(server, sandbox.info.session_id)
    eventually(lambda: sandbox.refresh().status == "failed")
    assert sandbox.services.wait_until_ready("web").status == "ready"
    sandbox.stop()
    assert not files_with(server.home / "catalog", "argv-secret", "env-secret")

    server.cli("backup", tmp_path / "backup")
    (empty := Server()).cli("restore", tmp_path / "backup")
    restored = _sandbox(start_server(home=empty.home, image=False), "kept")
    assert restored.services.wait_until_ready("web").status == "ready"
    assert log_of(restored, "web").count("10\n") == 3
