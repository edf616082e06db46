"""A container may make only these system calls. Others fail, with ENOSYS unless named here."""

import errno
import socket
import struct

from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.seccomp import Argument, Call, compile_filter, is_known

_FILES = """
    access cachestat chdir chmod chown chroot close close_range copy_file_range creat dup dup2 dup3
    faccessat faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat
    fdatasync flock fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 lchown link
    linkat lseek lstat mkdir mkdirat mknod mknodat name_to_handle_at newfstatat open openat openat2
    pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat
    readv rename renameat renameat2 rmdir sendfile splice stat statfs statx symlink symlinkat sync
    sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes vmsplice write
    writev fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr llistxattr
    lremovexattr lsetxattr removexattr setxattr
"""
_WAITING = """
    epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 futex
    futex_waitv get_robust_list inotify_add_watch inotify_init inotify_init1 inotify_rm_watch
    io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit poll ppoll pselect6 select
    set_robust_list
"""
_MEMORY = """
    brk get_mempolicy madvise map_shadow_stack membarrier memfd_create mincore mlock mlock2 mlockall
    mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect
"""
# ptrace reaches only a caller's own processes, which debuggers need: nobody has CAP_SYS_PTRACE.
_PROCESSES = """
    arch_prctl execve execveat exit exit_group fork getcpu getpgid getpgrp getpid getppid
    getpriority getrlimit getrusage getsid gettid ioprio_get ioprio_set landlock_add_rule
    landlock_create_ruleset landlock_restrict_self pidfd_open prctl prlimit64 process_vm_readv
    process_vm_writev ptrace rseq sched_get_priority_max sched_get_priority_min sched_getaffinity
    sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity
    sched_setattr sched_setparam sched_setscheduler sched_yield seccomp set_tid_address setpgid
    setpriority setrlimit setsid times vfork wait4 waitid
"""
_IDENTITY = """
    capget capset getegid geteuid getgid getgroups getrandom getresgid getresuid getuid setfsgid
    setfsuid setgid setgroups sethostname setregid setresgid setresuid setreuid setuid uname
"""
_SIGNALS_AND_TIME = """
    alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday kill nanosleep pause
    pidfd_send_signal restart_syscall rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
    rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo setitimer sigaltstack signalfd
    signalfd4 tgkill time timer_create timer_delete timer_getoverrun timer_gettime timer_settime
    timerfd_create timerfd_gettime timerfd_settime tkill
"""
_MESSAGES = """
    accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg
    sendmmsg sendmsg sendto setsockopt shutdown mq_getsetattr mq_notify mq_open mq_timedreceive
    mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd semctl semget semop semtimedop shmat shmctl
    shmdt shmget
"""
_ALLOWED = "".join(
    (_FILES, _WAITING, _MEMORY, _PROCESSES, _IDENTITY, _SIGNALS_AND_TIME, _MESSAGES)
).split()

# Programs take EPERM from these to mean "in a container", and say so.
_NOT_PERMITTED = ["bpf", "mount", "perf_event_open", "pivot_root", "setns", "syslog", "umount2"]

_CLONE_NEWCGROUP = 0x02000000
_NEW_NAMESPACES = (
    linux.CLONE_NEWNS,
    linux.CLONE_NEWUTS,
    linux.CLONE_NEWIPC,
    linux.CLONE_NEWUSER,
    linux.CLONE_NEWPID,
    linux.CLONE_NEWNET,
    _CLONE_NEWCGROUP,
)
_AF_NETLINK = 16
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, _AF_NETLINK)
# The default, 32-bit names, no address randomisation (for debuggers), and a query.
_PERSONALITIES = (0, 0x8, 0x40000, 0xFFFFFFFF)
_F_SETLEASE = 0x400
_BTRFS_IOCTL_TYPE = 0x9400
_REFLINK_IOCTLS = (0x40049409, 0x4020940D)
_ALL_BITS = (1 << 64) - 1
_COOKIE_PLACEHOLDER = 0xC00C1E01C00C1E00
"""launcher/confine.c replaces this with each container's own random cookie."""
_INSTRUCTION = struct.Struct("=4sI")
_PR_SET_MDWE = 65
_LOST_IN_A_DUMP = ("mseal", "pkey_alloc", "pkey_free", "pkey_mprotect")
"""A pausable container lacks these, as many kernels and processors do."""


def referral_filter() -> bytes:
    """Compile the first of a pausable container's two filters, which refers calls to the guest.

    It is apart from the other because a restore must replace it. guest/mark.h explains the calls.
    """
    calls = [
        Call("sysinfo", notify=True),
        Call("prctl", (Argument(0, _PR_SET_MDWE),), notify=True),
        *(Call(name, notify=True) for name in ["landlock_restrict_self"] if is_known(name)),
    ]
    return compile_filter(calls, allows_others=True)


def container_filter(*, pausable: bool = False) -> bytes:
    """Compile the filter, for the machine's native ABI alone.

    The guest needs clone3, whose flags a filter cannot see. It passes the cookie as a sixth
    argument, which the call ignores. Commands cannot read the filter or the guest's memory.
    """
    lacking = _LOST_IN_A_DUMP if pausable else ()
    calls = [
        *(Call(name) for name in _ALLOWED if is_known(name) and name not in lacking),
        *(Call(name, error=errno.EPERM) for name in _NOT_PERMITTED),
        Call("clone3", (Argument(5, _COOKIE_PLACEHOLDER, _ALL_BITS),)),
        Call("sysinfo", notify=not pausable),  # The kernel would report the host's memory.
        *(Call("personality", (Argument(0, each),)) for each in _PERSONALITIES),
        *_ioctl_calls(),
        *_fcntl_calls(),
    ]
    for name in ("clone", "unshare"):
        calls.append(Call(name, (Argument(0, 0, sum(_NEW_NAMESPACES)),)))
        calls += [Call(name, (Argument(0, flag, flag),), errno.EPERM) for flag in _NEW_NAMESPACES]
    for name in ("socket", "socketpair"):
        calls += [Call(name, (Argument(0, family, _ALL_BITS),)) for family in _SOCKET_FAMILIES]
    return compile_filter(calls)


def is_pausable_filter(program: bytes) -> bool:
    """Say whether a program is the filter that a pausable container gets now, with any cookie."""
    wanted, cookie = container_filter(pausable=True), divmod(_COOKIE_PLACEHOLDER, 1 << 32)
    return len(program) == len(wanted) and all(
        found == each or (found[0] == each[0] and each[1] in cookie)
        for found, each in zip(*map(_INSTRUCTION.iter_unpack, (program, wanted)), strict=True)
    )


def _ioctl_calls() -> list[Call]:
    """Allow all ioctls but btrfs's, whose subvolumes could dodge quotas and snapshots.

    A filter cannot say "these bits differ", so there is a rule for each bit that may.
    """
    bits = [1 << shift for shift in range(8, 16)]
    others = [Argument(1, ~_BTRFS_IOCTL_TYPE & bit, bit) for bit in bits]
    reflinks = [Argument(1, each) for each in _REFLINK_IOCTLS]
    return [Call("ioctl", (each,)) for each in (*others, *reflinks)]


def _fcntl_calls() -> list[Call]:
    """Allow all but F_SETLEASE, with which a drive's reader could stall backups and readers.

    The rules match by mask: every other command lacks bit 0x400, or has one of the lowest six bits.
    """
    others = [Argument(1, 0, _F_SETLEASE), *(Argument(1, 1 << n, 1 << n) for n in range(6))]
    return [Call("fcntl", (each,)) for each in others]
