"""From root to a process that can open sockets, read its own code and CAs, and do little else."""

import contextlib
import itertools
import os
import resource
import ssl
import sys
import sysconfig

from pinfold.host.linux import seccomp
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.host.network.gateway.syscalls import ALLOWED

_SYSTEM = ("/usr", "/lib", "/lib64", "/etc/ssl", "/etc/pki", "/etc/ca-certificates")
_MOST_FILES = 1 << 20
_LARGEST_FILE = 16 << 20
_MOST_THREADS = 64
_INERT = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC


def enter(uid: int) -> None:
    """Call it before any thread starts."""
    os.umask(0o022)
    seccomp.library()  # While it can still be found.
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
    """This also lets go of the server's mounts, which must end when the server does."""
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
