"""Starts and awaits child processes on an event loop.

asyncio's subprocess functions fork the whole server first, which costs milliseconds, and cannot
choose the numbers of the descriptors that they pass.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import select
import shutil
import signal
from collections.abc import Mapping, Sequence

from pinfold.host.linux.syscalls import pidfd_getfd

STANDARD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def find_program(name: str) -> str | None:
    """Find a program on PATH, or in the system's directories that a user's PATH may lack."""
    return shutil.which(name) or shutil.which(name, path=STANDARD_PATH)


def spawn(argv: Sequence[str], fds: Sequence[int | None], env: Mapping[str, str]) -> "Process":
    """Start `argv` in its own session, with `fds` as its descriptors 0, 1, 2 and so on.

    None means /dev/null. The caller keeps its own copies of the descriptors.
    """
    with contextlib.ExitStack() as copies:
        actions: list[tuple[int, ...] | tuple[int, int, str, int, int]] = []
        for number, fd in enumerate(fds):
            if fd is None:
                actions.append((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0))
                continue
            # Copied out of the way, or an earlier action could overwrite a later one's source.
            copy = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, len(fds))
            copies.callback(os.close, copy)
            actions.append((os.POSIX_SPAWN_DUP2, copy, number))
        pid = os.posix_spawnp(
            argv[0],
            list(argv),
            env,
            file_actions=actions,
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGHUP),
        )
    return Process(pid)


class Process:
    """Holds a process by a pidfd, so that a recycled pid is never signalled.

    Use it with `async with`, or call `end`: either kills it if need be, and reaps it.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._pidfd = os.pidfd_open(pid)
        self._exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._exited.get_loop().add_reader(self._pidfd, self._reap)

    async def wait(self) -> int:
        """Return the exit code, or 128 plus the fatal signal, or -1 if it is not our child."""
        return await asyncio.shield(self._exited)

    def is_alive(self) -> bool:
        if self._exited.done():
            return False
        exits = select.poll()
        exits.register(self._pidfd, select.POLLIN)
        return not exits.poll(0)

    def kill(self, number: int = signal.SIGKILL) -> None:
        if not self._exited.done():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, number)

    def copy_descriptor(self, number: int) -> int:
        """Return a copy of one of the process's descriptors."""
        if self._exited.done():
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        return pidfd_getfd(self._pidfd, number)

    async def end(self) -> None:
        self.kill()
        await self.wait()

    async def __aenter__(self) -> "Process":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.end()

    def _reap(self) -> None:
        self._exited.get_loop().remove_reader(self._pidfd)
        code = -1
        with contextlib.suppress(ChildProcessError):
            if result := os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED | os.WNOHANG):
                code = result.si_status + (0 if result.si_code == os.CLD_EXITED else 128)
        os.close(self._pidfd)
        self._exited.set_result(code)
