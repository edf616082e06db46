"""A microVM has an image disk and a session disk. The host makes them, and never reads them."""

import os
import stat
from pathlib import Path, PurePosixPath

from pinfold.host.engines.container.instance import Container
from pinfold.host.engines.microvm import qemu
from pinfold.host.engines.microvm.jail import AS_QEMU, run_tool
from pinfold.host.linux.files import closing_fd
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine.execution import Resources
from pinfold.model.units import MIB, format_size

_SESSION_FILE = PurePosixPath(qemu.SESSION_DISK).name
# A sparse file reads as zeroes already. meta_bg lets the filesystem grow to any size.
_MKFS = """mke2fs -q -t ext4 -b 4096 -i 8192 -m 0 -O meta_bg,^resize_inode,^orphan_file
    -E nodiscard,assume_storage_prezeroed=1,root_owner=0:0"""


def volume_limit(disk_bytes: int) -> int:
    """Return a generous limit for the disk's volume, since rewriting the disk takes extra space.

    The real limit is the size of the filesystem inside.
    """
    return 2 * disk_bytes + 64 * MIB


def disk_size(resources: Resources) -> int:
    return resources.disk_bytes // MIB * MIB


def image_directory(rootfs: Path) -> Path:
    """Return where an image's disk goes: beside its tree, so that both are deleted together."""
    return rootfs.with_name("microvm")


def session_disk_bytes(layer: Path) -> int:
    """Return the size of a saved disk, or 0 if there is none: `claim_session_disk` says so."""
    path = layer / _SESSION_FILE
    return path.lstat().st_size if os.path.lexists(path) else 0


def claim_session_disk(layer: Path, size: int, owner: int) -> bool:
    """Create or grow the disk's file, give it to `owner`, and say whether it is new.

    An existing file may come from an import, so it is checked first.
    """
    path = layer / _SESSION_FILE
    new = not any(layer.iterdir())
    if not new and not (os.path.lexists(path) and stat.S_ISREG(path.lstat().st_mode)):
        raise InvalidRequestError("The snapshot holds no virtual machine's disk. Use another.")
    layer.chmod(0o755)
    with closing_fd(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as fd:
        if (present := os.fstat(fd).st_size) > size:
            raise InvalidRequestError(
                f"resources.diskBytes: a virtual machine's disk cannot shrink, and this one has "
                f"{format_size(present)}. Ask for at least that."
            )
        os.ftruncate(fd, size)
        os.fchown(fd, owner, owner)
        os.fchmod(fd, 0o600)
    return new


async def format_session_disk(jail: Container) -> None:
    await run_tool(jail, [*_MKFS.split(), qemu.SESSION_DISK], AS_QEMU)
