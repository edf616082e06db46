"""`pinfold uninstall`, judged by looking at the machine afterwards."""

import contextlib
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from pinfold.cli.operator.service import HEADING, UNITS, unit_name
from pinfold.model.home import home_label
from pinfold.model.units import GIB
from tests.support import leftovers
from tests.support.mounts import private_mounts
from tests.support.server import PINFOLD, Server
from tests.system.operations.homes import commit, config

slow = pytest.mark.slow
CLAIMS = Path("/var/lib/pinfold-id-ranges")


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory):
    """Another home's sandbox. While it exists, no home under test is the machine's last."""
    server = Server(config("btrfs", tmp_path_factory.mktemp("cache")))
    try:
        box = server.start().add_tiny_image().api.create(timeout=3_600_000)
        box.sh("echo alive > ~/state")
        yield server, box
    finally:
        server.remove()


@pytest.fixture(autouse=True)
def _spares_its_neighbour(neighbour):
    server, box = neighbour
    yield
    assert box.sh("cat ~/state") == "alive\n"
    assert (CLAIMS / str(server.id_base)).readlink() == server.home


@pytest.fixture
def busy_home(start_server, tmp_path):
    def make(driver, **options):
        server = start_server(config(driver, tmp_path / "cache") + "[pool]\n", **options)
        server.api.drive("d")
        commit(server, "d", "echo one > file")
        box = server.api.create(mounts={"/d": {"drive": "d"}})
        box.sh("echo two > /d/file")
        box.stop()
        box.resume().start("sh", "-c", "while :; do echo more > /d/file; sleep 0.1; done")
        return server

    return make


def traces(server):
    """All that the machine has of a home."""
    ids, home = server.ids, os.fsencode(server.home)
    found = leftovers.processes(server) + leftovers.loop_devices(server.home)
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            held = (process / "mountinfo").read_bytes() + (process / "environ").read_bytes()
            if home + b"/" in held or home + b"\0" in held or process.stat().st_uid == ids.gateway:
                found.append(process)
    for directory, children, _ in os.walk("/sys/fs/cgroup"):
        found += [f"{directory}/{name}" for name in children if home_label(server.home) in name]
    return found + [p for p in (server.home, CLAIMS / str(ids.base)) if os.path.lexists(p)]


@pytest.mark.parametrize(
    ("driver", "ending"),
    [
        ("btrfs", None),
        pytest.param("btrfs", signal.SIGKILL, marks=slow),
        pytest.param("btrfs", signal.SIGTERM, marks=slow),
        pytest.param("directory", None, marks=slow),
        pytest.param("directory", signal.SIGKILL, marks=slow),
    ],
)
def test_nothing_of_the_home_is_left(busy_home, tmp_path, driver, ending):
    server = busy_home(driver)
    for name in ("outside/file", "cache/layers/layer"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("kept")
    for place in ("link", "output/link"):
        (server.home / place).symlink_to(tmp_path / "outside")
    if ending:
        server.stop(ending)
    assert len(traces(server)) > 5
    said = server.cli("uninstall", "--yes").stdout
    assert traces(server) == []
    for line in ("1 drive with 2 versions", "1 snapshot", "1 sandbox, 1 running", "share stay"):
        assert line in said
    for name in ("outside/file", "cache/layers/layer"):
        assert (tmp_path / name).read_text() == "kept"


def test_a_directory_that_is_no_home_is_refused(tmp_path):
    stranger = Server(config("auto", tmp_path / "cache"), home=tmp_path)
    assert "not a Pinfold home" in stranger.cli("uninstall", "--yes", check=False).stderr
    assert os.listdir(tmp_path) == ["config.toml"]


@pytest.fixture
def bare(tmp_path):
    """A home whose server has never started."""
    (home := tmp_path / "home").mkdir()
    (home / "pinfold-home").touch()
    return Server(config("directory", tmp_path / "cache"), home=home)


def test_a_home_that_is_hard_linked_with_another_is_refused(bare, tmp_path):
    (lock := bare.home / "server.lock").touch()
    (tmp_path / "the-others.lock").hardlink_to(lock)
    assert "is hard-linked with a copy" in bare.cli("uninstall", "--yes", check=False).stderr
    assert lock.exists()


def test_silence_is_no_yes(bare):
    refused = bare.cli("uninstall", check=False, input="y\n")
    assert (refused.returncode, "add --yes" in refused.stderr) == (1, True)
    assert (bare.home / "config.toml").exists()


@slow
def test_it_asks_at_a_terminal(bare):
    for answer, stays in ((b"\n", True), (b"y\n", False)):
        ours, theirs = pty.openpty()
        with open(ours, "wb", buffering=0) as keyboard, open(theirs) as terminal:
            keyboard.write(answer)
            assert "for good?" in bare.cli("uninstall", check=False, stdin=terminal).stderr
        assert bare.home.exists() == stays


@pytest.mark.anyio
async def test_a_mount_in_the_home_stops_it(bare, tmp_path):
    async with private_mounts(tmp_path) as mounts:
        disk = mounts.bind(mounts.tmpfs(), bare.home / "a disk")
        (disk / "file").write_text("kept")
        assert "a disk is a mount" in bare.cli("uninstall", "--yes", check=False).stderr
        assert (disk / "file").read_text() == "kept"
    assert (bare.home / "config.toml").exists()


@slow
def test_a_home_within_the_home_stops_it(bare, start_server, tmp_path):
    (inside := bare.home / "inner").mkdir()
    inner = start_server(config("directory", tmp_path / "cache"), home=inside, image=False)
    assert "lies inside" in bare.cli("uninstall", "--yes", check=False).stderr
    assert inner.api.drive("still-here")


@slow
def test_removing_a_copy_of_a_home_spares_the_original(neighbour, tmp_path):
    original, _ = neighbour
    (copy := tmp_path / "copy").mkdir()
    for entry in original.home.iterdir():
        if entry.name == "volumes":
            (copy / entry.name).symlink_to(entry)
        else:
            subprocess.run(["cp", "-a", entry, copy], check=True)
    gateway = original.gateway_pid()
    said = Server(home=copy).cli("uninstall", "--yes").stdout
    assert f"volumes is a link to {original.home}/volumes, which stays" in said
    assert (copy.exists(), original.gateway_pid()) == (False, gateway)
    assert (original.home / "volumes/pool.img").exists()


@slow
@pytest.mark.anyio
async def test_a_home_that_is_a_btrfs_disk_is_emptied(busy_home, tmp_path):
    async with private_mounts(tmp_path) as mounts:
        server = busy_home("btrfs", home=mounts.disk("btrfs", 4 * GIB))
        assert not (server.home / "volumes/pool.img").exists()
        assert "directory stays" in server.cli("uninstall", "--yes").stdout
        assert (traces(server), os.listdir(server.home)) == ([server.home], [])


@slow
def test_the_last_home_takes_what_homes_share_and_its_unit(bare, tmp_path):
    """On a machine of its own, as far as those directories go."""
    for name in ("layers/layer", "microvm/kernel", "not-ours"):
        (path := tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    script = f"""
        for place in /var/lib /var/cache /run {UNITS}; do mount -t tmpfs none $place; done
        trap '"$@" server stop >&2' EXIT
        "$@" server start
        printf %s "$HEADING" > {UNITS}/{unit_name(bare.home)}
        ls -d /run/pinfold {CLAIMS}
        "$@" uninstall --yes
        echo left: $(find /var/lib /var/cache /run {UNITS} -mindepth 1 -name '*pinfold*')
    """
    argv = ["unshare", "--mount", "sh", "-ec", script, "sh", *PINFOLD]
    env = bare.env | {"HEADING": HEADING}
    said = subprocess.run(argv, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert f"the service {UNITS}" in said
    assert said.endswith("left:\n")
    assert (bare.home.exists(), os.listdir(tmp_path / "cache")) == (False, ["not-ours"])
