"""What a process holds, as the kernel tells it and not as the process does."""

import ctypes
import os
import socket
import stat
import struct
from pathlib import Path

from pinfold.host.linux.files import closing_fd

_SYS_PIDFD_GETFD = 438
_SO_MEMINFO = 55


def socket_bytes(pid):
    """What is queued, either way, in all of its sockets, whichever namespace they are in."""
    found, syscall = {}, ctypes.CDLL(None).syscall
    with closing_fd(os.pidfd_open(pid)) as pidfd:
        for number in os.listdir(f"/proc/{pid}/fd"):
            if (fd := syscall(_SYS_PIDFD_GETFD, pidfd, int(number), 0)) < 0:
                continue
            if not stat.S_ISSOCK((status := os.fstat(fd)).st_mode):
                os.close(fd)
                continue
            with socket.socket(fileno=fd) as each:
                info = struct.unpack("6I", each.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 24))
                found[status.st_ino] = info[0] + info[5]
    return sum(found.values())


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
