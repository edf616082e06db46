"""Attaches loop devices, which detach themselves when their last user goes."""

import contextlib
import errno
import fcntl
import os
import stat
import struct
from pathlib import Path

from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.features import may_load
from pinfold.host.linux.files import closing_fd

_DEV, _BLOCK_DEVICES = Path("/dev"), Path("/sys/block")
_CONTROL, _CONTROL_NUMBER = "loop-control", os.makedev(10, 237)

_LOOP_GET_STATUS64 = 0x4C05
_LOOP_SET_CAPACITY = 0x4C07
_LOOP_CONFIGURE = 0x4C0A
_LOOP_CTL_GET_FREE = 0x4C82
_LO_FLAGS_AUTOCLEAR = 4
_LO_FLAGS_DIRECT_IO = 16
_BLOCK_BYTES = 4096
_INFO = struct.Struct("=QQ216x")  # loop_info64: the backing file's device and inode
_CONFIG = struct.Struct("=II52xI240x")  # loop_config: descriptor, block size, flags


def open_loop(image: Path) -> tuple[str, int]:
    """Return the name and a descriptor of the device that shows `image`, attaching one if need be.

    Mount it by `path_of`. Two devices on one file would corrupt it, so calls for the same file must
    not overlap.
    """
    with closing_fd(os.open(image, os.O_RDWR)) as backing:
        return _find(os.fstat(backing)) or _attach(backing)


def path_of(device: str, fd: int) -> str:
    """Return a path that leads to an open device, even if /dev has no node for it."""
    node = _DEV / device
    return str(node) if node.exists() else f"/proc/self/fd/{fd}"


def refresh_capacity(device: str) -> None:
    """Make the device as large as its file now is."""
    with closing_fd(_open_device(device, os.O_RDONLY)) as fd:
        fcntl.ioctl(fd, _LOOP_SET_CAPACITY)


def is_available() -> bool:
    """Say whether the kernel has loop devices, or may load them at the first use."""
    return Path("/sys/class/misc", _CONTROL).exists() or may_load("loop")


def _find(backing: os.stat_result) -> tuple[str, int] | None:
    # By inode: the path that the kernel shows belongs to a mount namespace that may be gone.
    for attached in _BLOCK_DEVICES.glob("loop*/loop"):
        device = attached.parent.name
        try:
            with closing_fd(_open_device(device, os.O_RDONLY)) as fd:
                status = fcntl.ioctl(fd, _LOOP_GET_STATUS64, bytes(_INFO.size))
                if _INFO.unpack(status) == (backing.st_dev, backing.st_ino):
                    return device, os.dup(fd)
        except OSError as error:
            # Detached since the listing, or one that this container was not given.
            withheld = error.errno == errno.EPERM and not (_DEV / device).exists()
            if error.errno not in (errno.ENXIO, errno.ENOENT, errno.ENODEV) and not withheld:
                raise
    return None


def _attach(backing: int) -> tuple[str, int]:
    # Direct I/O keeps each page from being cached twice. The kernel drops it where it cannot work.
    config = _CONFIG.pack(backing, _BLOCK_BYTES, _LO_FLAGS_AUTOCLEAR | _LO_FLAGS_DIRECT_IO)
    with closing_fd(_open_node(_CONTROL, stat.S_IFCHR, _CONTROL_NUMBER, os.O_RDWR)) as control:
        while True:
            device = f"loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
            try:
                with closing_fd(_open_device(device, os.O_RDWR)) as fd:
                    fcntl.ioctl(fd, _LOOP_CONFIGURE, config)
                    return device, os.dup(fd)
            except OSError as error:
                # Another process took the free device first.
                if error.errno not in (errno.EBUSY, errno.ENXIO):
                    raise


def _open_device(device: str, flags: int) -> int:
    major, minor = (_BLOCK_DEVICES / device / "dev").read_text().split(":")
    return _open_node(device, stat.S_IFBLK, os.makedev(int(major), int(minor)), flags)


def _open_node(name: str, kind: int, number: int, flags: int) -> int:
    """Open a device. A container's /dev has only those that existed when it started.

    Any other gets a node on a filesystem that is mounted nowhere, and goes with the descriptor.
    """
    with contextlib.suppress(FileNotFoundError):
        return os.open(_DEV / name, flags)
    with closing_fd(linux.fsmount("tmpfs", {}, 0)) as private:
        os.mknod(name, kind | 0o600, number, dir_fd=private)
        return os.open(name, flags, dir_fd=private)
