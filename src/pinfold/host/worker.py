"""The worker is a second process of the server, which launches, mounts and wires containers.

Each of those is dozens of quick system calls. In a thread of the server, every one would hand
Python's lock to the event loop and wait to get it back, which stalls them both.
"""

import asyncio
import contextlib
import errno
import importlib
import itertools
import logging
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, TypeVarTuple

from pinfold.host.cancellation import Uncancellable
from pinfold.host.linux.process import Process, spawn
from pinfold.model.errors import UnavailableError

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

_THREADS = 16
_LARGEST_MESSAGE = 64 << 10
_MOST_SOCKETS = 8
# -S skips site's start-up cost; the path then comes from this process.
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from pinfold.host.worker import serve; serve()"


def shared(fd: int) -> str:
    """Return the path by which the worker can open one of the server's descriptors."""
    return f"/proc/{os.getpid()}/fd/{fd}"


class Worker:
    """Calls functions in the worker, which is as trusted as the server and ends with it."""

    def __init__(self, modules: Iterable[str]) -> None:
        """Start the worker. It loads `modules` at once, since the package may be upgraded later."""
        self._modules = ",".join(modules)
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        # With a thread for each call, the socket never fills.
        self._threads = asyncio.Semaphore(_THREADS)
        self._link: socket.socket | None = None
        self._start()

    async def call(
        self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Call a module's function. A cancellation is raised once the call is over.

        The arguments and the result are pickled, but a result that is a list of sockets is passed.
        """
        async with self._threads:
            link, number = self._link or self._start(), next(self._numbers)
            with contextlib.suppress(ConnectionError):  # The reader fails the call.
                link.send(pickle.dumps((number, function, arguments)))
            self._calls[number] = outcome = Uncancellable[_Result]()
            return await outcome

    async def close(self) -> None:
        self._disconnect()
        await self._process.end()

    def _start(self) -> socket.socket:
        link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            argv = [sys.executable, "-P", "-S", "-c", _BOOT, self._modules, *sys.path]
            self._process: Process = spawn(argv, [theirs.fileno(), None, 2], os.environ)
        asyncio.get_running_loop().add_reader(link.fileno(), self._receive, link)
        self._link = link
        return link

    def _receive(self, link: socket.socket) -> None:
        try:
            message, fds, flags, _ = socket.recv_fds(link, _LARGEST_MESSAGE, _MOST_SOCKETS)
        except ConnectionError:
            message = b""
        if not message:
            log.error("the worker died, and will be started again")
            self._disconnect()
            return
        number, result, error = pickle.loads(message)
        call = self._calls.pop(number)
        if flags & socket.MSG_CTRUNC:
            error = OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        sockets = [socket.socket(fileno=fd) for fd in fds]
        for each in sockets:
            each.set_inheritable(False)
        if error:
            call.set_exception(error)
        else:
            call.set_result(sockets or result)

    def _disconnect(self) -> None:
        if self._link:
            self._process.kill()
            asyncio.get_running_loop().remove_reader(self._link.fileno())
            self._link.close()
            self._link = None
        while self._calls:
            self._calls.popitem()[1].set_exception(
                UnavailableError("The server's worker died. Try again.")
            )


def serve() -> None:
    """Be the worker, until the server closes the socket that is its standard input."""
    for module in sys.argv[1].split(","):
        importlib.import_module(module)
    link = socket.socket(fileno=0)
    for _ in range(_THREADS):
        threading.Thread(target=_take_calls, args=(link,)).start()


def _take_calls(link: socket.socket) -> None:
    try:
        while message := link.recv(_LARGEST_MESSAGE):
            number, function, arguments = pickle.loads(message)
            try:
                result = function(*arguments)
            except Exception as error:
                link.send(pickle.dumps((number, None, error)))
                continue
            sockets = result if isinstance(result, list) else []
            answer = pickle.dumps((number, None if sockets else result, None))
            socket.send_fds(link, [answer], [each.fileno() for each in sockets])
            for each in sockets:
                each.close()
    finally:
        os._exit(0)
