"""A plain dump lies in a tmpfs of its own, which bounds it and vanishes with the server."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.linux import syscalls as linux

_FLAGS = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC


@dataclass(frozen=True, slots=True)
class Dump:
    """A dump is a directory that only root can enter. Its methods block."""

    root: Path

    @classmethod
    def mount(cls, root: Path, most_bytes: int) -> "Dump":
        root.parent.mkdir(mode=0o700, exist_ok=True)
        root.mkdir()
        options = f"mode=700,size={most_bytes}"
        try:
            linux.mount("dump", root, "tmpfs", _FLAGS, f"{options},noswap")
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            linux.mount("dump", root, "tmpfs", _FLAGS, options)  # `noswap` needs Linux 6.4.
        dump = cls(root)
        dump.processes.mkdir()
        dump.commands.mkdir()
        return dump

    @property
    def processes(self) -> Path:
        """Return the directory that the engine fills."""
        return self.root / "processes"

    @property
    def commands(self) -> Path:
        """Return the directory for what the server knows of those processes."""
        return self.root / "commands"

    @property
    def names(self) -> Path:
        """Return the file with the names that the processes' synthetic addresses stand for."""
        return self.root / "names"

    def size_bytes(self) -> int:
        stats = os.statvfs(self.root)
        return (stats.f_blocks - stats.f_bfree) * stats.f_frsize

    def unmount(self) -> None:
        """Give the dump up. A machine that maps one of its files keeps that."""
        linux.umount2(self.root, linux.MNT_DETACH)
        self.root.rmdir()
