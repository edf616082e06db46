"""Processes get to save their work before a stop saves their files."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from pinfold import Client, Sandbox
from tests.support.server import Server, eventually, running, scaled

SAVER = """
trap 'sleep .3; echo saved > $1/saved; exit' TERM
touch /tmp/ready
while :; do sleep 600 & wait; done
"""


@pytest.fixture(scope="module")
def site():
    # Emulated, the longest trap here overruns the usual grace.
    patient = '[engine]\ndefault = "microvm"\nstop_grace = "60s"'
    with running(Server(scaled("", microvm=patient))) as server:
        yield server


def start_daemon(box, script=SAVER, directory="."):
    """It has left its command, its process group and its output behind."""
    box.write("daemon.sh", script.encode())
    detach = f"setsid sh daemon.sh {directory} >/dev/null 2>&1 &"
    box.sh(f"{detach} until [ -e /tmp/ready ]; do sleep .05; done")


@pytest.mark.parametrize("how", ["call", "snapshot", "deadline", "server stop"])
def test_a_trap_runs_before_the_files_are_saved(site, api, how):
    box = api.create(timeout=scaled(4000, microvm=20_000) if how == "deadline" else 600_000)
    start_daemon(box)
    if how == "call":
        box.stop()
    elif how == "snapshot":
        box.snapshot()
    elif how == "deadline":
        api.patch(box.path, {"timeout": 600_000})
        eventually(lambda: box.refresh().session["status"] == "stopped")
    else:
        site.cli("server", "stop", "--sandboxes")
        site.start()
    assert box.resume().read("saved") == b"saved\n"


def test_a_trap_runs_before_a_rollback_saves_what_it_leaves(site, api):
    box = api.create()
    earlier = box.snapshot(stop=False)["id"]
    start_daemon(box)
    client = Client(url=site.url, token=site.token)
    left = Sandbox.get(box.name, client=client).rollback(earlier)
    assert Sandbox.create(snapshot=left, client=client).files.read_text("saved") == "saved\n"


def test_a_trap_runs_before_a_delete_commits_a_drive(api, look):
    api.drive("d")
    box = api.create(persistent=False, mounts={"/d": {"drive": "d"}})
    start_daemon(box, directory="/d")
    box.delete()
    assert look() == "saved\n"


def test_a_stop_that_the_servers_death_interrupts_is_still_graceful(site, api):
    box = api.create()
    # More than the guest holds for a server that is not listening.
    script = SAVER.replace("sleep .3", "sleep 3; seq 400000").replace("$1", ".")
    command = box.start("sh", "-c", script)
    box.sh("until [ -e /tmp/ready ]; do sleep .05; done")

    def stop():
        with suppress(httpx.TransportError):
            box.stop()

    with ThreadPoolExecutor() as pool:
        pool.submit(stop)
        # The session says so a moment before the stop is recorded, and the sandbox after.
        eventually(lambda: box.refresh().sandbox["status"] == "stopping")
        site.kill()
    site.start()
    assert box.finish(command).stdout.endswith("\n399999\n400000\n")
    assert box.resume().read("saved") == b"saved\n"


def test_what_ignores_the_signal_is_killed_after_the_grace(start_server):
    box = start_server(f'[engine]\nstop_grace = "300ms"\ndefault = "{Server.engine}"').api.create()
    start_daemon(box, SAVER.replace("sleep .3", "touch told; sleep 8"))
    box.stop()
    assert box.resume().sh("ls").split() == ["daemon.sh", "told"]
