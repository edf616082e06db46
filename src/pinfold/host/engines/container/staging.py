"""Stages what containers start from in /run/pinfold, as sandbox root cannot enter PINFOLD_HOME."""

import os
import shutil
import stat
from pathlib import Path

from pinfold.host.engines.container.seccomp import container_filter, referral_filter
from pinfold.host.engines.container.size import stage_processors
from pinfold.host.guest import GUEST_PROGRAM
from pinfold.host.linux import syscalls as linux

LAUNCHER_PROGRAM = Path(__file__).with_name("pinfold-launcher")
SLEEPS_LIBRARY = Path(__file__).with_name("pinfold-sleeps.so")
"""It is built from preload/sleeps.c."""
STAGING = Path("/run/pinfold")
"""The staging directory, empty on the host. Each server mounts a private tmpfs on it."""
STAGED_GUEST = STAGING / "guest"
STAGED_LAUNCHER = STAGING / "launcher"
STAGED_SLEEPS = STAGING / "sleeps"
FILTER = STAGING / "filter"
PAUSABLE_FILTER, REFERRAL_FILTER = STAGING / "pausable-filter", STAGING / "referral-filter"
BLANK = STAGING / "blank"
"""An empty directory, which covers those that a container must not see."""
STAGED_PROCESSORS = STAGING / "processors"
EMPTY_ROOT = STAGING / "empty"
"""Every container starts with this root, until it is given its own."""
MOUNT_POINTS = ("dev", "proc", "sys")
NEXT_ROOT = "next"
"""The directory of EMPTY_ROOT on which a container's own root is first mounted."""
DRIVE_ROOT = STAGING / "drive-root"
"""The root of a container that has a drive at `DRIVE_PATH`, and no other file."""
DRIVE_PATH = "/drive"
KVM = Path("/dev/kvm")


def mount_staging() -> None:
    STAGING.mkdir(exist_ok=True)
    linux.mount("pinfold", STAGING, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=711")
    # The programs are copied, so that upgrading the package does not change them under a server.
    shutil.copyfile(GUEST_PROGRAM, STAGED_GUEST)
    shutil.copyfile(LAUNCHER_PROGRAM, STAGED_LAUNCHER)
    shutil.copyfile(SLEEPS_LIBRARY, STAGED_SLEEPS)
    # A program that its user cannot read starts out safe from that user's ptrace.
    STAGED_GUEST.chmod(0o711)
    STAGED_LAUNCHER.chmod(0o700)
    FILTER.write_bytes(container_filter())
    BLANK.mkdir()
    stage_processors(STAGED_PROCESSORS)
    for name in (*MOUNT_POINTS, NEXT_ROOT):
        (EMPTY_ROOT / name).mkdir(parents=True)
    for name in (*MOUNT_POINTS, DRIVE_PATH.lstrip("/")):
        (DRIVE_ROOT / name).mkdir(parents=True)


def stage_pausable_filters() -> None:
    if not REFERRAL_FILTER.exists():
        PAUSABLE_FILTER.write_bytes(container_filter(pausable=True))
        REFERRAL_FILTER.write_bytes(referral_filter())


def stage_kvm(owner: int) -> Path:
    """Make our own node for /dev/kvm, so that the host's keeps its owner and mode."""
    node = STAGING / "devices" / "kvm"
    if not node.parent.exists():
        node.parent.mkdir()
        linux.mount("pinfold", node.parent, "tmpfs", linux.MS_NOSUID, "mode=711,size=4k")
    if not node.exists():
        os.mknod(node, stat.S_IFCHR | 0o600, KVM.stat().st_rdev)
        os.chown(node, owner, owner)
    return node
