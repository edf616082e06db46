import pytest

import pinfold
from pinfold.sdk.sandbox.options import SandboxSettings
from tests.support.server import TINY

WORDS = {
    "vcpus": ["--vcpus", "1"],
    "memory": ["--memory", "300M"],
    "processes": ["--processes", "99"],
    "disk": ["--disk", "40G"],
    "timeout": ["--timeout", "7m"],
    "idle": ["--idle", "9m"],
    "env": ["--env", "ADDED=value"],
    "tags": ["--tag", "added=yes"],
    "persistent": ["--ephemeral"],
    "pausable": ["--not-pausable"],
    "mounts": ["--mount", "{drive}:/added:ro"],
    "snapshot_expiration": ["--snapshot-expiration", "3d"],
    "keep_last_snapshots": ["--keep-snapshots", "4"],
    "network": ["--allow", "example.org"],
    "secrets": ["--secret", "api.example.com:X-Key=$KEY"],
    "ports": ["--port", "81"],
    "private_previews": ["--private-previews"],
}


@pytest.fixture
def box(cli, client, unique):
    cli.env["KEY"] = "hunter2-key"
    drive = pinfold.Drive.get_or_create(unique, client=client)
    options = {"env": {"KEPT": "hunter2-env"}, "tags": {"kept": "yes"}, "ports": [80]}
    with pinfold.Sandbox.create(unique, image=TINY, client=client, **options) as made:
        yield made
    drive.delete()


def test_update_has_a_flag_for_every_setting_of_the_sdk_and_show_prints_it(cli, box):
    assert WORDS.keys() == SandboxSettings.__annotations__.keys()
    rest = [word for name in WORDS.keys() - {"timeout"} for word in WORDS[name]]
    done = cli("update", box.name, *(word.format(drive=box.name) for word in rest))
    assert b"keeps its vcpus, memory, processes, disk, env, mounts, pausable." in done.stderr
    shown = cli("show", box.name).stdout.decode()
    for expected in [
        "from the next session: 1 CPU, 300M of memory, 40G of disk, 99 processes",
        "once idle for 9m",
        "ADDED, KEPT",
        *("kept=yes", "added=yes", "80 at http", "81 at http", "(private)"),
        "not saved at a stop",
        f"{box.name}:/added:ro",
        *("unused for 3d", "latest 4", "allow example.org", "secret api.example.com X-Key"),
    ]:
        assert expected in shown
    assert "hunter2" not in shown + str(cli.json("show", box.name)) + done.stdout.decode()
    assert cli.json("update", box.name, *WORDS["timeout"])["timeout"] == 420_000


def test_variables_are_added_unless_they_are_cleared(cli, box):
    def variables():
        box.stop()
        return box.run("echo $KEPT,$A", shell=True).stdout_text

    cli("update", box.name, "--env", "A=1")
    assert variables() == "hunter2-env,1\n"
    done = cli("update", box.name, "--clear", "env", "--clear", "ports", "-e", "A=2")
    assert done.stdout.split() == [b"Ports", b"none", b"Variables", b"A"]
    assert variables() == ",2\n"
    assert "Give a setting" in cli.error("update", box.name, exits=2)


def test_show_has_the_services_and_wakes_nothing(cli, box):
    box.services.add("web", ["httpd", "-f", "-p", "8080", "-r", "hunter2"], port=8080)
    box.stop()
    shown = cli("show", box.name).stdout.decode()
    assert "stopped on request" in shown
    assert "web (httpd) on port 8080: stopped" in shown
    assert "hunter2" not in shown + str(cli.json("show", box.name))
    assert box.refresh().status == "stopped"


def test_lifting_the_limits_on_snapshots_says_that_they_are_kept(cli, box):
    box.update(keep_last_snapshots=2)
    done = cli("update", box.name, "--keep-snapshots", "all", "--snapshot-expiration", "never")
    assert done.stdout == b"Snapshots  all are kept\n"
