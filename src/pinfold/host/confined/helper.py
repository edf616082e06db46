"""The helper process confines itself and runs one job. It starts often, so import little."""

import errno
import importlib
import json
import os
import signal
import sys
from typing import Any

from pinfold.host.linux import syscalls as linux
from pinfold.model.errors import PinfoldError, StorageFullError, error_body

_REQUEST_FD = 3
_ANSWER_FD = 4
_FILE_CAPABILITIES = (
    linux.CAP_CHOWN,
    linux.CAP_DAC_OVERRIDE,
    linux.CAP_FOWNER,
    linux.CAP_FSETID,
    linux.CAP_SETFCAP,
)
# An overlay's upper layer keeps its markers in `trusted.*` attributes and in device nodes.
_OVERLAY_CAPABILITIES = (linux.CAP_SYS_ADMIN, linux.CAP_MKNOD)


def main() -> None:
    with open(_REQUEST_FD, "rb") as file:
        request = json.load(file)
    try:
        answer = {"result": _run(request)}
    except Exception as error:
        failure = _explain(error, request["function"])
        answer = {"status": failure.status, "error": error_body(failure)}
    with open(_ANSWER_FD, "w") as file:
        file.write(json.dumps(answer))


def _run(request: dict[str, Any]) -> Any:
    function = getattr(importlib.import_module(request["module"]), request["function"])
    own_proc = os.open("/proc/self", os.O_PATH)
    _enter(request["trees"])
    if request["id_map"]:
        _become_sandbox_root(own_proc, request["id_map"])
    os.close(own_proc)
    # This is set after the ids change, because that change clears it.
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != request["parent"]:
        os._exit(1)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.capset(_FILE_CAPABILITIES + (() if request["id_map"] else _OVERLAY_CAPABILITIES))
    # From here on every path is hostile, those of Python's own modules included.
    sys.meta_path.clear()
    os.umask(0)
    result = function(**request["arguments"])
    sys.stdout.flush()
    return result


def _enter(trees: list[tuple[str, str, bool]]) -> None:
    """Make the trees the whole filesystem, with no network."""
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWNET | linux.CLONE_NEWIPC)
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    inert = linux.MOUNT_ATTR_NODEV | linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_NOEXEC
    detached = {}
    for place, path, writable in trees:
        detached[place] = linux.open_tree(path)
        linux.mount_setattr(detached[place], inert | (0 if writable else linux.MOUNT_ATTR_RDONLY))
    # Any existing directory can carry the new root; every Linux has this one.
    root = "/proc"
    linux.mount("tmpfs", root, "tmpfs", linux.MS_NODEV | linux.MS_NOEXEC, "size=4k,mode=755")
    for place, tree in detached.items():
        os.makedirs(root + place, exist_ok=True)
        target = os.open(root + place, os.O_PATH)
        linux.move_mount(tree, target)
        os.close(target)
        os.close(tree)
    os.chdir(root)
    linux.pivot_root(".", ".")
    linux.umount2(".", linux.MNT_DETACH)
    os.chdir("/")


def _become_sandbox_root(own_proc: int, id_map: str) -> None:
    # Only a process that stays outside a user namespace may map a whole range into it.
    unshared, announce = os.pipe()
    if (mapper := os.fork()) == 0:
        try:
            os.close(announce)
            os.read(unshared, 1)
            for name in ("uid_map", "gid_map"):
                os.write(os.open(name, os.O_WRONLY, dir_fd=own_proc), id_map.encode())
        finally:
            os._exit(0)
    os.close(unshared)
    try:
        linux.unshare(linux.CLONE_NEWUSER)
    finally:
        os.close(announce)
        os.waitpid(mapper, 0)
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def _explain(error: Exception, job: str) -> PinfoldError:
    if isinstance(error, PinfoldError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StorageFullError(f"{error.strerror}. Free some space, then try again.")
    return PinfoldError(f"The helper for {job} failed: {type(error).__name__}: {error}")
