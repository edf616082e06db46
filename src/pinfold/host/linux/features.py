"""Asks the kernel and Python what they can do. A version says little, since vendors backport."""

import errno
import os
import socket
from pathlib import Path

from pinfold.host.linux import syscalls as linux

# Each of these came with Linux 5.1 or later, and so has one number on every architecture.
_NEWER_CALLS = {
    "open_tree": 428,
    "fsopen": 430,
    "pidfd_open": 434,
    "clone3": 435,
    "close_range": 436,
    "mount_setattr": 442,
}
_SO_BUF_LOCK = 72


def missing_features() -> list[str]:
    """List what Pinfold needs of Linux 5.15, and this kernel lacks."""
    missing = [name for name, number in _NEWER_CALLS.items() if not linux.has_call(number)]
    with socket.socket() as stream:
        try:
            stream.getsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK)
        except OSError as error:
            if error.errno != errno.ENOPROTOOPT:
                raise
            missing.append("SO_BUF_LOCK")
    return missing


def missing_from_python() -> list[str]:
    """List the calls that this Python lacks because it was built for old systems, as conda's is."""
    needed = ("copy_file_range", "memfd_create", "pidfd_open", "splice")
    missing = [f"os.{name}" for name in needed if not hasattr(os, name)]
    try:
        os.posix_spawn("/", ["/"], {}, setsid=True)
    except NotImplementedError:
        missing.append("posix_spawn's setsid")
    except OSError:
        pass  # As expected of a directory.
    return missing


def has_filesystem(name: str) -> bool:
    """Say whether the kernel has a kind of filesystem, or may load it at the first mount."""
    return name in Path("/proc/filesystems").read_text().split() or may_load(name)


def may_load(module: str) -> bool:
    """Say whether the kernel may have a module. A container does not see the host's list."""
    directory = Path("/lib/modules", os.uname().release)
    try:
        lists = [(directory / name).read_text() for name in ("modules.dep", "modules.builtin")]
    except OSError:
        return Path("/proc/modules").exists()
    return any(f"/{module}.ko" in each for each in lists)
