"""The system calls that the gateway may make, under their names on x86-64 and on arm64."""

import socket
import termios

from pinfold.host.linux import netlink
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


# It starts no process. It makes no Unix socket that could connect, since those with
# abstract names are in the host's network namespace, as it is.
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
