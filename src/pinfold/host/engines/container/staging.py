"""Stages runc's files in /run/pinfold, since sandbox root cannot enter PINFOLD_HOME."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from pinfold.host.engines.container.spec import MOUNT_POINTS
from pinfold.host.guest import GUEST_PROGRAM
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd

STAGING = Path("/run/pinfold")
"""The staging directory, empty on the host. Each server mounts a private tmpfs on it."""
STAGED_GUEST = STAGING / "guest"
EMPTY_ROOT = STAGING / "empty"
"""Every container starts with this root, until it is given its own."""
NEXT_ROOT = "next"
"""The directory of EMPTY_ROOT on which a container's own root is first mounted."""
KVM = Path("/dev/kvm")


def mount_staging() -> None:
    STAGING.mkdir(exist_ok=True)
    linux.mount("pinfold", STAGING, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=711")
    # The guest is copied, so that upgrading the package does not change it under running sessions.
    shutil.copyfile(GUEST_PROGRAM, STAGED_GUEST)
    # A program that its user cannot read starts out safe from that user's ptrace.
    STAGED_GUEST.chmod(0o711)
    for name in (*MOUNT_POINTS, NEXT_ROOT):
        (EMPTY_ROOT / name).mkdir(parents=True)


@contextlib.contextmanager
def read_only_root(target: Path, *, source: Path) -> Iterator[None]:
    """Mount `source` read-only during the block. If kept, each later container would copy it."""
    target.mkdir()
    with (
        closing_fd(linux.open_tree(source)) as tree,
        closing_fd(os.open(target, os.O_PATH)) as place,
    ):
        inert = linux.MOUNT_ATTR_NODEV | linux.MOUNT_ATTR_NOSUID
        linux.mount_setattr(tree, linux.MOUNT_ATTR_RDONLY | inert)
        linux.move_mount(tree, place)
    try:
        yield
    finally:
        linux.umount2(target, linux.MNT_DETACH)


def stage_kvm(owner: int) -> Path:
    """Make our own node for /dev/kvm, so that the host's keeps its owner and mode."""
    node = STAGING / "devices" / "kvm"
    if not node.parent.exists():
        node.parent.mkdir()
        linux.mount("pinfold", node.parent, "tmpfs", linux.MS_NOSUID, "mode=711,size=4k")
        os.mknod(node, stat.S_IFCHR | 0o600, KVM.stat().st_rdev)
        os.chown(node, owner, owner)
    return node
