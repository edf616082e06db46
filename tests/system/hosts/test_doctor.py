"""`doctor` on other hosts, each made by giving this one the property in a namespace."""

import ctypes
import errno
import json
import struct
import subprocess

import pytest

from tests.support.server import PINFOLD, Server

_HIDE = "for p in gpg skopeo mkfs.btrfs; do mount --bind /dev/null $(command -v $p); done"


@pytest.fixture(scope="module")
def doctor():
    """Runs it after a script, in a mount namespace of their own, and returns the checks by name."""
    home = Server()

    def run(script=":", *prefix, **options):
        argv = ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh", *prefix, *PINFOLD]
        done = subprocess.run(
            [*argv, "doctor", "--json"], env=home.env, capture_output=True, text=True, **options
        )
        assert done.stdout, done.stderr
        return {each["name"]: each for each in json.loads(done.stdout)}

    yield run
    home.remove()


def failed(checks):
    return {name for name, each in checks.items() if not each["ok"] and each["required"]}


def test_a_kernel_is_judged_by_its_features_and_not_its_number(doctor):
    checks = doctor(":", "setarch", "--uname-2.6")
    assert checks["kernel"]["finding"].startswith("Linux 2.6.")
    assert failed(checks) == set()


def test_a_missing_system_call_is_named(doctor):
    def hide_mount_setattr():
        program = [(0x20, 0, 0, 0), (0x15, 0, 1, 442)]  # Is the call's number 442?
        program += [(0x06, 0, 0, 0x50000 | errno.ENOSYS), (0x06, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in program))
        assert not libc.prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)

    libc = ctypes.CDLL(None)
    checks = doctor(preexec_fn=hide_mount_setattr)
    assert failed(checks) == {"kernel"}
    assert checks["kernel"]["finding"].endswith("does not offer mount_setattr.")


def test_a_python_without_the_newer_calls_is_named(doctor, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; del os.pidfd_open, os.memfd_create")
    checks = doctor(f"export PYTHONPATH={tmp_path}")
    assert failed(checks) == {"python"}
    assert "without os.memfd_create, os.pidfd_open" in checks["python"]["finding"]


def test_a_network_that_cannot_be_made_is_found_by_trying(doctor):
    checks = doctor(":", "setpriv", "--bounding-set=-net_admin,-net_raw")
    assert failed(checks) == {"network"}
    assert "privileged container" in checks["network"]["fix"]


def test_fixes_are_those_of_the_distribution_and_selinux_is_named(doctor, tmp_path):
    (release := tmp_path / "os-release").write_text('ID="rocky"\nID_LIKE="rhel centos fedora"\n')
    (context := tmp_path / "context").write_text("system_u:system_r:container_t:s0:c1,c2\0")
    script = f"""
        {_HIDE}
        mount --bind {release} /etc/os-release
        mkdir {tmp_path}/fs {tmp_path}/fs/selinux {tmp_path}/fs/cgroup
        echo 1 > {tmp_path}/fs/selinux/enforce
        mount --rbind /sys/fs/cgroup {tmp_path}/fs/cgroup; mount --rbind {tmp_path}/fs /sys/fs
        mount --bind {context} /proc/$$/attr/current"""
    fixes = {name: each["fix"] for name, each in doctor(script).items()}
    assert fixes["gpg"] == "Run `sudo dnf install gnupg2`."
    assert fixes["skopeo"] == "Run `sudo dnf install skopeo`."
    assert fixes["storage"] == "Run `sudo dnf install btrfs-progs`."
    assert "label=disable" in fixes["selinux"]
