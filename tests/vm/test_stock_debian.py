"""Pinfold on cgroup v2, systemd and Debian's own kernel, whatever this machine has."""

import functools
import os
import platform
import shlex
import shutil

import pytest

from tests.vm import disks
from tests.vm.machine import PYTHON, booted

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]

_SUITE = os.environ.get("PINFOLD_TEST_DEBIAN", "trixie")
_TOOLS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "mmdebstrap": "mmdebstrap",
    "mke2fs": "e2fsprogs",
}
_TESTS = [
    "tests/system/sandbox/test_limits.py",
    "tests/system/sandbox/test_isolation.py",
    "tests/system/sandbox/test_commands.py::test_a_timeout_kills_everything_and_keeps_the_output",
    "tests/system/sandbox/test_commands.py::test_a_finished_commands_daemons_can_be_killed",
    "tests/system/sandbox/test_size.py",
    "tests/system/users/test_limits.py",
    "tests/system/users/test_boundary.py::test_a_read_only_member_reads_all_and_changes_nothing",
    "tests/system/sandbox/test_leaks.py::test_a_launch_that_fails_leaves_nothing",
    "tests/system/load/test_pool.py::test_an_unbound_session_is_confined_and_resized",
    "tests/system/load/test_admission.py",
    "tests/system/load/test_hogs.py",
    "tests/system/hosts/test_privileged_container.py",
    "tests/vm/under_systemd.py",
]
# These move hundreds of megabytes, or need a built-in image.
_SELECTION = "not flood and not slow_reader and not through_sudo"
_SELECTION += " and not programs_count and not programs_find and not pytest_starts"
_SELECTION += " and not sysinfo_refuses and not runtimes_and and not asks_without"
# These must act within a create's short wait.
_SELECTION += " and not next_waits and not told_to_retry and not count_too and not wait_it_out"
_PAUSING_TESTS = [
    "tests/vm/pausing.py::test_doctor_saves_and_restores_a_container",
    "tests/vm/pausing.py::test_the_image_with_real_programs_is_imported",
    "tests/system/criu/test_round_trip.py",
    "tests/system/criu/test_confinement.py",
    "tests/system/pausing/test_contract.py",
]
_DEVICE_RULES = "tests/system/sandbox/test_isolation.py::"
_DEVICE_RULES += "test_its_cgroup_refuses_other_devices_even_to_the_hosts_root"
_CARRY_IN = """
    set -e
    mkdir -m 755 /var/cache/pinfold
    cp -a /opt/checkout/cache/criu /var/cache/pinfold
    chmod 700 /var/cache/pinfold/criu
    mount -r /dev/vdd /mnt
"""
_LEFTOVERS = """
    find /sys/fs/cgroup -type d -name '*pinfold*'
    systemctl list-units --all --plain --no-legend 'pinfold*'
    pgrep --list-full --full '[p]infold(-guest)? serve'
    grep -hs 'pinfold-test\\|/run/pinfold' /proc/[0-9]*/mounts
    losetup
"""


@pytest.fixture(autouse=True)
def _prerequisites():
    assert (platform.machine(), os.geteuid()) == ("x86_64", 0), "This needs root, on x86-64."
    missing = [package for tool, package in _TOOLS.items() if not shutil.which(tool)]
    assert not missing, f"Run: sudo apt-get install {' '.join(missing)}"


def check(machine, *selection, home=""):
    argv = [PYTHON, "-m", "pytest", "-p", "no:cacheprovider", "-p", "tests.vm.stand_in"]
    argv += ["--timeout=900", "--tb=short", "--durations=10", *selection]
    # Debian 13's /tmp is in memory, and too small for a storage pool.
    settings = "TMPDIR=/var/tmp PINFOLD_TEST_NO_BUILTINS=1"
    settings += f" PINFOLD_TEST_REUSE={home}" if home else ""
    code, report = machine.run(f"cd /opt/checkout; {settings} {shlex.join(argv)}", within=3600)
    print(report)
    assert code == 0, report


def test_sandboxes_work_and_leave_nothing_behind(tmp_path):
    """PINFOLD_TEST_DEBIAN=bookworm tries Debian 12 and its Linux 6.1.

    PINFOLD_TEST_INSIDE=installed runs only the checks with that word, as pytest's -k would.
    """
    with booted(_SUITE, tmp_path) as machine:
        check(machine, "-k", os.environ.get("PINFOLD_TEST_INSIDE", _SELECTION), *_TESTS)
        assert machine.run(_LEFTOVERS, within=120)[1] == ""
        check(machine, "tests/vm/across_a_reboot.py::test_before")
        machine.reboot()
        check(machine, "tests/vm/across_a_reboot.py::test_after")
        assert machine.run(_LEFTOVERS, within=120)[1] == ""


def test_containers_pause_and_fork_and_resume_after_a_reboot(tmp_path):
    with booted(_SUITE, tmp_path, disks.programs(_SUITE)) as machine:
        assert machine.run(_CARRY_IN, within=600) == (0, "")
        in_one_home = functools.partial(check, machine, home="/var/tmp/pinfold-test-pausing")
        in_one_home(*_PAUSING_TESTS)
        for way in ("resumed", "forked"):
            in_one_home("--restored", way, _DEVICE_RULES)
        in_one_home("-k", "before_a_reboot", "tests/vm/pausing.py")
        machine.reboot()
        in_one_home("-k", "after_a_reboot", "tests/vm/pausing.py")
        assert machine.run(_LEFTOVERS, within=120)[1] == ""
