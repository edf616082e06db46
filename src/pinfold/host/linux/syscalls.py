"""This module has kernel constants, and thin wrappers that keep each system call's name."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterable, Iterator, Mapping

from pinfold.host.linux.files import closing_fd

StrPath = str | os.PathLike[str]

CLONE_NEWNS = 0x00020000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
CLONE_FS = 0x00000200

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_NOATIME = 1024
MS_BIND = 4096
MS_REC = 16384
MS_PRIVATE = 1 << 18
MS_SLAVE = 1 << 19
MNT_DETACH = 2
UMOUNT_NOFOLLOW = 8

MOUNT_ATTR_RDONLY = 1
MOUNT_ATTR_NOSUID = 2
MOUNT_ATTR_NODEV = 4
MOUNT_ATTR_NOEXEC = 8
MOUNT_ATTR_NOATIME = 16

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

CAP_CHOWN = 0
CAP_DAC_OVERRIDE = 1
CAP_FOWNER = 3
CAP_FSETID = 4
CAP_SYS_ADMIN = 21
CAP_MKNOD = 27
CAP_SETFCAP = 31

_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_OPEN_TREE_CLONE = 1
_MOUNT_ATTR_ATIME = 0x70
_FSOPEN_CLOEXEC = _FSMOUNT_CLOEXEC = _FSPICK_CLOEXEC = 1
_FSCONFIG_SET_STRING = 1
_FSCONFIG_CMD_CREATE = 6
_FSCONFIG_CMD_RECONFIGURE = 7
_MOVE_MOUNT_F_EMPTY_PATH = 0x04
_MOVE_MOUNT_T_EMPTY_PATH = 0x40
_CAPABILITY_VERSION_3 = 0x20080522

# Calls added since Linux 5.1 have one number on every architecture.
_SYS_OPEN_TREE = 428
_SYS_MOVE_MOUNT = 429
_SYS_FSOPEN = 430
_SYS_FSCONFIG = 431
_SYS_FSMOUNT = 432
_SYS_FSPICK = 433
_SYS_PIDFD_GETFD = 438
_SYS_MOUNT_SETATTR = 442

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object, subject: StrPath | None = None, number: int = 0) -> int:
    """Call `name` in libc, or by `number` where older libcs have no wrapper."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = _libc.syscall(number, *words) if number else getattr(_libc, name)(*words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}", subject and os.fspath(subject))
    return result


def kernel_version() -> tuple[int, int]:
    major, minor, *_ = os.uname().release.replace("-", ".").split(".")
    return int(major), int(minor)


def has_call(number: int) -> bool:
    """Say whether a system call exists, by making it with arguments that no call accepts."""
    try:
        _call(str(number), -1, -1, -1, -1, -1, number=number)
    except OSError as error:
        return error.errno != errno.ENOSYS
    return True


def unshare(flags: int) -> None:
    _call("unshare", flags)


def setns(fd: int, kind: int) -> None:
    _call("setns", fd, kind)


@contextlib.contextmanager
def visiting(namespace: int, kind: str) -> Iterator[None]:
    """Put this thread in a container's `mnt`, `net` or `uts` namespace during the block.

    The thread returns afterwards, from whichever namespace the block has moved it to.
    """
    with closing_fd(os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY)) as home:
        if os.path.sameopenfile(home, namespace):
            raise OSError(errno.EINVAL, f"the process is in the server's own {kind} namespace")
        if kind == "mnt":
            unshare(CLONE_FS)  # Threads share their root, which is about to change.
        setns(namespace, 0)
        try:
            yield
        finally:
            try:
                setns(home, 0)
            except OSError:
                os.abort()  # Left behind, the thread would do the host's work in the container.


def prctl(option: int, argument: int) -> None:
    _call("prctl", option, argument, 0, 0, 0)


def pidfd_getfd(pidfd: int, number: int) -> int:
    return _call("pidfd_getfd", pidfd, number, 0, number=_SYS_PIDFD_GETFD)


def kcmp(first: int, second: int, kind: int, *, number: int) -> int:
    """Return 0 if two threads share a resource. `number` is the call's, on this architecture."""
    return _call("kcmp", first, second, kind, 0, 0, number=number)


def syncfs(fd: int) -> None:
    _call("syncfs", fd)


def ioctl(fd: int, request: int, buffer: bytearray, subject: StrPath) -> None:
    """Call ioctl. Unlike `fcntl.ioctl`, it lets other threads run when the buffer is over 1 KiB."""
    _call("ioctl", fd, request, (ctypes.c_char * len(buffer)).from_buffer(buffer), subject=subject)


def mount(source: StrPath, target: StrPath, kind: str = "", flags: int = 0, data: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), flags, os.fsencode(data)
    _call("mount", *arguments, subject=target)


def umount2(target: StrPath, flags: int = 0) -> None:
    _call("umount2", os.fsencode(target), flags, subject=target)


def pivot_root(new_root: StrPath, put_old: StrPath) -> None:
    _call("pivot_root", os.fsencode(new_root), os.fsencode(put_old), subject=new_root)


def open_tree(path: StrPath) -> int:
    """Return a detached copy of the mount at `path`. From this descriptor `..` leads nowhere."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC
    return _call(
        "open_tree", _AT_FDCWD, os.fsencode(path), flags, subject=path, number=_SYS_OPEN_TREE
    )


def fsmount(kind: str, options: Mapping[str, str], attributes: int) -> int:
    """Make a new filesystem as a detached mount, which no mount table shows."""
    opened = _call("fsopen", kind.encode(), _FSOPEN_CLOEXEC, subject=kind, number=_SYS_FSOPEN)
    with closing_fd(opened) as context:
        _configure(context, {"source": kind, **options}, _FSCONFIG_CMD_CREATE, kind)
        return _call("fsmount", context, _FSMOUNT_CLOEXEC, attributes, number=_SYS_FSMOUNT)


def reconfigure(path: StrPath, **options: str) -> None:
    """Change the options of the filesystem that is mounted at `path`, in any mount namespace."""
    arguments = _AT_FDCWD, os.fsencode(path), _FSPICK_CLOEXEC
    with closing_fd(_call("fspick", *arguments, subject=path, number=_SYS_FSPICK)) as context:
        _configure(context, options, _FSCONFIG_CMD_RECONFIGURE, path)


def _configure(context: int, options: Mapping[str, str], command: int, subject: StrPath) -> None:
    for key, value in options.items():
        setting = _FSCONFIG_SET_STRING, key.encode(), os.fsencode(value), 0
        _call("fsconfig", context, *setting, subject=key, number=_SYS_FSCONFIG)
    _call("fsconfig", context, command, None, None, 0, subject=subject, number=_SYS_FSCONFIG)


def mount_setattr(tree: int, attributes: int, *, cleared: int = 0) -> None:
    """Set MOUNT_ATTR_ flags on a detached mount, and cut it off from its source's propagation."""
    # The ways of keeping access times are values of one field, which must be cleared to be set.
    cleared |= _MOUNT_ATTR_ATIME if attributes & MOUNT_ATTR_NOATIME else 0
    mount_attr = (ctypes.c_uint64 * 4)(attributes, cleared, MS_PRIVATE, 0)
    arguments = tree, b"", _AT_EMPTY_PATH, mount_attr, ctypes.sizeof(mount_attr)
    _call("mount_setattr", *arguments, number=_SYS_MOUNT_SETATTR)


def move_mount(tree: int, target: int) -> None:
    """Put a mount, detached or not, onto the directory that `target` has open."""
    flags = _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_EMPTY_PATH
    _call("move_mount", tree, b"", target, b"", flags, number=_SYS_MOVE_MOUNT)


def capset(capabilities: Iterable[int]) -> None:
    """Keep only these capabilities, all of which must be below 32."""
    mask = sum(1 << capability for capability in set(capabilities))
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    _call("capset", header, (ctypes.c_uint32 * 6)(mask, mask, 0, 0, 0, 0))
