"""Pinfold in a privileged container. tests/vm repeats it on cgroup v2, with real controllers."""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import oci
from tests.support.privileged_container import V2_TOP, joining, privileged_container, v2_cgroup
from tests.support.server import PINFOLD, Server

_NO_MKFS = 'mount --bind /dev/null "$(command -v mkfs.btrfs)"; exec "$@"'


@pytest.fixture
def place():
    """Unlike pytest's directories, one that sandboxes' users can pass through."""
    with tempfile.TemporaryDirectory(prefix="pinfold-test-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


def test_it_gets_btrfs_without_loop_nodes_and_keeps_it_across_a_restart(place):
    (place / "tiny.tar").write_bytes(oci.busybox_archive())
    (place / "settings").mkdir()
    home = place / "files" / place.name
    env = Server(home=place / "settings").env | {"PINFOLD_HOME": str(home)}
    with privileged_container(place) as inside:
        run = functools.partial(inside, env=env)
        run("cp", "-a", place / "settings", home)
        hidden = ["unshare", "--mount", "sh", "-c", _NO_MKFS, "sh", *PINFOLD]
        assert "Mount a volume" in run(*hidden, "doctor", code=1)
        try:
            run(*PINFOLD, "image", "import", place / "tiny.tar", "--name", "tiny")
            run(*PINFOLD, "create", "box", "--image", "tiny")
            run(*PINFOLD, "server", "restart")
            run(*PINFOLD, "exec", "box", "--", "sh", "-c", "echo kept > file")
            assert json.loads(run("cat", home / "volumes.json"))["driver"] == "btrfs"
            attached = "".join(
                p.read_text() for p in Path("/sys/block").glob("*/loop/backing_file")
            )
            assert attached.count(f"/{place.name}/volumes/pool.img") == 1
            assert "loop" not in run("ls", "/dev")
        finally:
            run(*PINFOLD, "server", "stop", "--sandboxes")


_CLAIM = """
from pinfold.host.cgroups import placement
placement.CONTROLLERS = ()  # On this machine they may belong to cgroup v1.
placement.require_v2_parent()
parent = placement.claim_v2_parent("test", None)
print(parent, repr((parent / "cgroup.procs").read_text()), placement.own_cgroups(1)[""])
"""


def test_on_cgroup_v2_its_processes_make_way_for_the_controllers(place):
    with privileged_container(place, only_v2=True) as run:
        for _ in range(2):
            said = run(sys.executable, "-c", _CLAIM)
            assert said.split() == ["/sys/fs/cgroup", "''", "/sys/fs/cgroup/init"]


def test_elsewhere_without_systemd_doctor_says_that_a_cgroup_is_needed(place):
    script = f"""
        mount --bind {V2_TOP} /sys/fs/cgroup
        [ ! -d /run/systemd ] || mount -t tmpfs tmpfs /run/systemd
        exec "$@" """
    with v2_cgroup() as cgroup:
        argv = [*joining(cgroup), "unshare", "--mount", "sh", "-ec", script, "sh", *PINFOLD]
        done = subprocess.run([*argv, "doctor"], env=Server(home=place).env, capture_output=True)
    assert re.search(rb"FAIL +cgroup parent .*\n.*engine.cgroup_parent", done.stdout)
