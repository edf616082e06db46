"""Confines the gateway, so that it can only open sockets and read its own code and the CAs."""

import contextlib
import itertools
import os
import resource
import socket
import ssl
import sys
import sysconfig
import termios

from pinfold.host.linux import netlink, seccomp
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.seccomp import Argument, Call

_FILES = """
    access close dup dup2 dup3 faccessat fcntl fstat ftruncate getcwd getdents64 lseek lstat
    memfd_create newfstatat open openat pipe2 pread64 pwrite64 read readlink readlinkat readv splice
    stat statx write writev
"""
_SOCKETS = """
    accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg
    sendmmsg sendmsg sendto setsockopt shutdown
"""
_WAITING = """
    clock_getres clock_gettime clock_nanosleep epoll_create1 epoll_ctl epoll_pwait epoll_wait
    eventfd2 futex gettimeofday nanosleep poll ppoll restart_syscall sched_yield time
"""
_MEMORY = "brk madvise mmap mprotect mremap munmap"
_PROCESS = """
    exit exit_group getegid geteuid getgid getpid getrandom getrlimit gettid getuid rseq
    rt_sigaction rt_sigprocmask rt_sigreturn sched_getaffinity set_robust_list sigaltstack sysinfo
    uname
"""
_SIOCGIFINDEX = 0x8933
_IOCTLS = (
    *(termios.FIONBIO, termios.FIONREAD, termios.FIOCLEX, termios.FIONCLEX),
    *(termios.TIOCOUTQ, _SIOCGIFINDEX),
)
_CLONE_THREAD = 0x00010000
_CLONE_NEW_NAMESPACES = 0x7E020000
_TYPE_BITS = 0xF


def _socket(family: int, kind: int, protocol: int) -> Call:
    return Call(
        "socket", (Argument(0, family), Argument(1, kind, _TYPE_BITS), Argument(2, protocol))
    )


# The gateway's system calls, by their names on x86-64 and arm64. It starts no process, and makes no
# Unix socket that could connect: it shares the host's network namespace, and so its abstract names.
ALLOWED = (
    *map(Call, " ".join((_FILES, _SOCKETS, _WAITING, _MEMORY, _PROCESS)).split()),
    *(Call("ioctl", (Argument(1, each),)) for each in _IOCTLS),
    *(
        _socket(family, kind, protocol)
        for family in (socket.AF_INET, socket.AF_INET6)
        for kind, named in (
            (socket.SOCK_STREAM, socket.IPPROTO_TCP),
            (socket.SOCK_DGRAM, socket.IPPROTO_UDP),
        )
        for protocol in (0, named)
    ),
    *(
        _socket(socket.AF_NETLINK, kind, netlink.NETLINK_ROUTE)
        for kind in (socket.SOCK_RAW, socket.SOCK_DGRAM)
    ),
    # libuv parses an address with a scope, such as a resolver's on the local link, in a thread.
    Call("clone", (Argument(0, _CLONE_THREAD, _CLONE_THREAD | _CLONE_NEW_NAMESPACES),)),
    Call("socketpair", (Argument(0, socket.AF_UNIX), Argument(1, socket.SOCK_STREAM, _TYPE_BITS))),
    # Only to read its own limits: a null pointer is all 64 bits.
    Call("prlimit64", (Argument(0, 0), Argument(2, 0, (1 << 64) - 1))),
)


_SYSTEM = ("/usr", "/lib", "/lib64", "/etc/ssl", "/etc/pki", "/etc/ca-certificates")
_MOST_FILES = 1 << 20
_LARGEST_FILE = 16 << 20
_MOST_THREADS = 64
_INERT = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC


def enter(uid: int) -> None:
    """Change root, drop all privilege and load the filter. Call it before any thread starts."""
    os.umask(0o022)
    seccomp.library()  # Load it while it can still be found.
    _change_root()
    _set_limits()
    with contextlib.suppress(OSError):
        # It fails at the first number that this kernel has no capability for.
        for capability in itertools.count():
            linux.prctl(linux.PR_CAPBSET_DROP, capability)
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    linux.capset(())
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    seccomp.allow_only(ALLOWED)


def _readable_paths() -> list[str]:
    trust = ssl.get_default_verify_paths()
    code = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    paths = [*_SYSTEM, *code, *sys.modules["pinfold"].__path__, trust.cafile, trust.capath]
    # The CA paths tend to be symlinks, which must lead somewhere in the new root too.
    found = [path for path in paths if path and os.path.exists(path)]
    return sorted({form(path) for path in found for form in (os.path.abspath, os.path.realpath)})


def _change_root() -> None:
    """Move to a read-only root. This drops the server's mounts, so they end with the server."""
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS)
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    trees = {path: (linux.open_tree(path), os.path.isdir(path)) for path in _readable_paths()}
    # Any existing directory can carry the new root; every Linux has this one.
    root = "/proc"
    linux.mount("tmpfs", root, "tmpfs", _INERT, "size=4k,mode=755")
    # OpenSSL loads keys only by path, and /proc/self/fd gives one to a file in memory.
    os.mkdir(f"{root}/proc")
    linux.mount("proc", f"{root}/proc", "proc", _INERT, "hidepid=2,subset=pid")
    os.chdir(root)
    linux.pivot_root(".", ".")
    linux.umount2(".", linux.MNT_DETACH)
    os.chdir("/")
    for path, (tree, is_directory) in trees.items():
        with closing_fd(tree):
            if not os.path.lexists(path):
                _show(tree, path, is_directory=is_directory)
    linux.mount("", "/", flags=linux.MS_REMOUNT | linux.MS_RDONLY | _INERT)


def _show(tree: int, path: str, *, is_directory: bool) -> None:
    os.makedirs(path if is_directory else os.path.dirname(path), exist_ok=True)
    if not is_directory:
        os.mknod(path)
    flags = linux.MOUNT_ATTR_RDONLY | linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_NODEV
    linux.mount_setattr(tree, flags)
    with closing_fd(os.open(path, os.O_PATH)) as target:
        linux.move_mount(tree, target)


def _set_limits() -> None:
    for files in (resource.getrlimit(resource.RLIMIT_NOFILE)[1], _MOST_FILES):
        # Raising the hard limit may be refused even to root.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE, _LARGEST_FILE))
    resource.setrlimit(resource.RLIMIT_NPROC, (_MOST_THREADS, _MOST_THREADS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
