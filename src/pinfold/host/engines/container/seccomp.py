"""A container may make only these system calls. Others fail, with ENOSYS unless named here."""

import errno
import socket
from typing import Any

from pinfold.host.linux import syscalls as linux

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
    setfsuid setgid setgroups sethostname setregid setresgid setresuid setreuid setuid sysinfo uname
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
_NOT_PERMITTED = ["bpf", "perf_event_open", "pivot_root", "setns", "syslog", "umount2"]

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


def seccomp_profile(cookie: int) -> dict[str, Any]:
    """Return the profile in runc's form, for the machine's native ABI alone.

    The guest needs clone3, whose flags a filter cannot see, and one mount. It passes `cookie` as a
    sixth argument, which both calls ignore. Commands cannot read the filter or the guest's memory.
    """
    rules = [
        _rule(_ALLOWED),
        _rule(_NOT_PERMITTED, refuse=True),
        _rule(["clone3", "mount"], _equals(5, cookie)),
        _rule(["mount"], {"index": 5, "op": "SCMP_CMP_NE", "value": cookie}, refuse=True),
        _rule(["clone", "unshare"], _masked(0, sum(_NEW_NAMESPACES), 0)),
        *(_rule(["clone", "unshare"], _masked(0, f, f), refuse=True) for f in _NEW_NAMESPACES),
        *(_rule(["socket", "socketpair"], _equals(0, int(f))) for f in _SOCKET_FAMILIES),
        *(_rule(["personality"], _masked(0, 0xFFFFFFFF, each)) for each in _PERSONALITIES),
        *_ioctl_rules(),
        *_fcntl_rules(),
    ]
    return {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": errno.ENOSYS, "syscalls": rules}


def _ioctl_rules() -> list[dict[str, Any]]:
    """Allow all ioctls but btrfs's, whose subvolumes could dodge quotas and snapshots.

    A filter cannot say "these bits differ", so there is a rule for each bit that may.
    """
    bits = [1 << shift for shift in range(8, 16)]
    rules = [_rule(["ioctl"], _masked(1, bit, ~_BTRFS_IOCTL_TYPE & bit)) for bit in bits]
    return rules + [_rule(["ioctl"], _masked(1, 0xFFFFFFFF, each)) for each in _REFLINK_IOCTLS]


def _fcntl_rules() -> list[dict[str, Any]]:
    """Allow all but F_SETLEASE, with which a drive's reader could stall backups and readers.

    The rules match by mask: every other command lacks bit 0x400, or has one of the lowest six bits.
    """
    others = [_masked(1, _F_SETLEASE, 0), *(_masked(1, 1 << n, 1 << n) for n in range(6))]
    return [_rule(["fcntl"], each) for each in others]


def _rule(names: list[str], *arguments: dict[str, Any], refuse: bool = False) -> dict[str, Any]:
    action = "SCMP_ACT_ERRNO" if refuse else "SCMP_ACT_ALLOW"
    rule = {"names": names, "action": action, "args": list(arguments)}
    return {**rule, "errnoRet": errno.EPERM} if refuse else rule


def _equals(index: int, value: int) -> dict[str, Any]:
    return {"index": index, "op": "SCMP_CMP_EQ", "value": value}


def _masked(index: int, mask: int, value: int) -> dict[str, Any]:
    return {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
