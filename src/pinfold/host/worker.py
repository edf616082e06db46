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
import select
import socket
import struct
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
_NUMBER = struct.Struct("Q")
"""A message is its call's number and then a pickle, so an unreadable one fails only that call."""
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
        self._closed = False
        self._start()

    async def call(
        self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Call a module's function. A cancellation is raised once the call is over.

        The arguments and the result are pickled, but a result that is a list of sockets is passed.
        """
        async with self._threads:
            if self._closed:
                raise UnavailableError("The server is stopping. Try again once it is back.")
            link, number = self._link or self._start(), next(self._numbers)
            with contextlib.suppress(ConnectionError):  # The reader fails the call.
                link.send(_NUMBER.pack(number) + pickle.dumps((function, arguments)))
            self._calls[number] = outcome = Uncancellable[_Result]()
            return await outcome

    async def close(self) -> None:
        self._closed = True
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
        call = self._calls.pop(_NUMBER.unpack_from(message)[0])
        try:
            result, error = pickle.loads(message[_NUMBER.size :])
        except Exception as unreadable:
            result, error = None, unreadable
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
    # Every thread may be busy, and no launch may go on once the next server could have started.
    hang_up = select.poll()
    hang_up.register(link, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def _take_calls(link: socket.socket) -> None:
    try:
        while message := link.recv(_LARGEST_MESSAGE):
            number = message[: _NUMBER.size]
            try:
                result = _make_call(message[_NUMBER.size :])
            except Exception as error:
                link.send(number + pickle.dumps((None, error)))
                continue
            sockets = result if isinstance(result, list) else []
            answer = number + pickle.dumps((None if sockets else result, None))
            socket.send_fds(link, [answer], [each.fileno() for each in sockets])
            for each in sockets:
                each.close()
    finally:
        os._exit(0)


def _make_call(pickled: bytes) -> Any:
    try:
        function, arguments = pickle.loads(pickled)
    except (AttributeError, ImportError) as error:
        raise UnavailableError(
            f"Pinfold was upgraded under its server ({error}). Run `pinfold server restart`."
        ) from None
    return function(*arguments)
