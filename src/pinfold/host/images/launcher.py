"""Runs a tool so that none of its processes or mounts can outlive this program.

The tool gets its own mount, PID and UTS namespaces, and sees `scratch`, if one is given, at
/var/tmp. With a `root`, it runs in that system instead of the host's. SIGTERM, or the parent's
death, kills the tool. The launcher exits only after every tool process has, so the caller may then
remove the files, and a subreaper inherits nothing.

With a `resolver`, which stands in for /etc/resolv.conf, the tool gets a network namespace too. The
launcher prints `UNWIRED` once it is in that, and starts the tool at SIGUSR1.
"""

import os
import select
import signal
import socket
import sys
from typing import NoReturn

from pinfold.host.linux import syscalls as linux

SCRATCH = "/var/tmp"
UNWIRED = "waiting for a network"
_AWAITED = {signal.SIGTERM, signal.SIGCHLD}


def main(parent: str, uid: str, scratch: str, root: str, resolver: str, *argv: str) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != int(parent):
        sys.exit(1)
    if resolver:
        _wait_for_network()
    launcher = os.pidfd_open(os.getpid())
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWPID | linux.CLONE_NEWUTS)
    if (init := os.fork()) == 0:
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        if select.select([launcher], [], [], 0)[0]:
            sys.exit(1)
        _be_init(int(uid), scratch, root, resolver, argv)
    if signal.sigwait(_AWAITED) == signal.SIGTERM:
        os.kill(init, signal.SIGKILL)
    _exit_like(os.waitpid(init, 0)[1])


def _wait_for_network() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    linux.unshare(linux.CLONE_NEWNET)
    print(UNWIRED, flush=True)
    if signal.sigwait({signal.SIGUSR1, signal.SIGTERM}) == signal.SIGTERM:
        sys.exit(1)


def _be_init(uid: int, scratch: str, root: str, resolver: str, argv: tuple[str, ...]) -> NoReturn:
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    if root:
        # Tools that make mounts of their own need the root to be one.
        linux.mount(root, root, flags=linux.MS_BIND)
        for shared in ("/dev", "/sys"):
            linux.mount(shared, root + shared, flags=linux.MS_BIND | linux.MS_REC)
    inert = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
    linux.mount("proc", f"{root}/proc", "proc", inert)
    if resolver:
        # An exception for a name holds only if the gateway looks the name up.
        for source, target in ((resolver, "/etc/resolv.conf"), (os.devnull, "/etc/hosts")):
            if os.path.exists(root + target):
                linux.mount(source, root + target, flags=linux.MS_BIND)
    if scratch:
        linux.mount(scratch, root + SCRATCH, flags=linux.MS_BIND)
    os.chroot(root or "/")
    socket.sethostname("localhost")
    if (tool := os.fork()) == 0:
        _become_tool(uid, argv)
    while (reaped := os.wait())[0] != tool:
        pass
    _exit_like(reaped[1])


def _become_tool(uid: int, argv: tuple[str, ...]) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.chdir("/")
    os.umask(0o022)
    if uid:
        linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
        os.setgroups([])
        os.setresgid(uid, uid, uid)
        os.setresuid(uid, uid, uid)
    os.execv(argv[0], argv)


def _exit_like(status: int) -> NoReturn:
    code = os.waitstatus_to_exitcode(status)
    os._exit(code if code >= 0 else 128 - code)
