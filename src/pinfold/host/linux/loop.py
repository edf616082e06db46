"""Attaches loop devices, which detach themselves when their last user goes."""

import errno
import fcntl
import os
import struct
from pathlib import Path

from pinfold.host.linux.files import closing_fd

CONTROL = Path("/dev/loop-control")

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
    """Return the path and a descriptor of the device that shows `image`, attaching one if need be.

    Two devices on one file would corrupt it, so calls for the same file must not overlap.
    """
    with closing_fd(os.open(image, os.O_RDWR)) as backing:
        return _find(os.fstat(backing)) or _attach(backing)


def refresh_capacity(device: str) -> None:
    """Make the device as large as its file now is."""
    with closing_fd(os.open(device, os.O_RDONLY)) as fd:
        fcntl.ioctl(fd, _LOOP_SET_CAPACITY)


def _find(backing: os.stat_result) -> tuple[str, int] | None:
    # By inode: the path that the kernel shows belongs to a mount namespace that may be gone.
    for attached in Path("/sys/block").glob("loop*/loop"):
        device = f"/dev/{attached.parent.name}"
        try:
            with closing_fd(os.open(device, os.O_RDONLY)) as fd:
                status = fcntl.ioctl(fd, _LOOP_GET_STATUS64, bytes(_INFO.size))
                if _INFO.unpack(status) == (backing.st_dev, backing.st_ino):
                    return device, os.dup(fd)
        except OSError as error:
            # Detached since the listing, or another container's.
            if error.errno not in (errno.ENXIO, errno.ENOENT):
                raise
    return None


def _attach(backing: int) -> tuple[str, int]:
    # Direct I/O keeps each page from being cached twice. The kernel drops it where it cannot work.
    config = _CONFIG.pack(backing, _BLOCK_BYTES, _LO_FLAGS_AUTOCLEAR | _LO_FLAGS_DIRECT_IO)
    with closing_fd(os.open(CONTROL, os.O_RDWR)) as control:
        while True:
            device = f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
            try:
                with closing_fd(os.open(device, os.O_RDWR)) as fd:
                    fcntl.ioctl(fd, _LOOP_CONFIGURE, config)
                    return device, os.dup(fd)
            except OSError as error:
                # Another process took the free device first.
                if error.errno not in (errno.EBUSY, errno.ENXIO):
                    raise
