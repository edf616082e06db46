"""Pinfold on cgroup v2, systemd and Debian's own kernel, whatever this machine has."""

import os
import platform
import shlex
import shutil

import pytest

from tests.vm.machine import PYTHON, booted

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]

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
_LEFTOVERS = """
    find /sys/fs/cgroup -type d -name '*pinfold*'
    systemctl list-units --all --plain --no-legend 'pinfold*'
    pgrep --list-full --full '[p]infold(-guest)? serve'
    grep -hs 'pinfold-test\\|/run/pinfold' /proc/[0-9]*/mounts
    losetup
"""


def check(machine, *selection):
    argv = [PYTHON, "-m", "pytest", "-p", "no:cacheprovider", "-p", "tests.vm.stand_in"]
    argv += ["--timeout=900", "--tb=short", "--durations=10", *selection]
    # Debian 13's /tmp is in memory, and too small for a storage pool.
    settings = "TMPDIR=/var/tmp PINFOLD_TEST_NO_BUILTINS=1"
    code, report = machine.run(f"cd /opt/checkout; {settings} {shlex.join(argv)}", within=3600)
    print(report)
    assert code == 0, report


def test_sandboxes_work_and_leave_nothing_behind(tmp_path):
    """PINFOLD_TEST_DEBIAN=bookworm tries Debian 12 and its Linux 6.1.

    PINFOLD_TEST_INSIDE=installed runs only the checks with that word, as pytest's -k would.
    """
    assert (platform.machine(), os.geteuid()) == ("x86_64", 0), "This needs root, on x86-64."
    missing = [package for tool, package in _TOOLS.items() if not shutil.which(tool)]
    assert not missing, f"Run: sudo apt-get install {' '.join(missing)}"

    with booted(os.environ.get("PINFOLD_TEST_DEBIAN", "trixie"), tmp_path) as machine:
        check(machine, "-k", os.environ.get("PINFOLD_TEST_INSIDE", _SELECTION), *_TESTS)
        assert machine.run(_LEFTOVERS, within=120)[1] == ""
        check(machine, "tests/vm/across_a_reboot.py::test_before")
        machine.reboot()
        check(machine, "tests/vm/across_a_reboot.py::test_after")
        assert machine.run(_LEFTOVERS, within=120)[1] == ""
