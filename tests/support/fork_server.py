"""Starts servers by forking a process that has already imported them.

Importing is most of what a start costs, and the tests start hundreds of servers. Each child runs
`pinfold serve` as `pinfold server start` would have, in the namespaces of the thread that asked.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading

from pinfold.host.linux import syscalls as linux
from tests.support.checkout import CHECKOUT

_NAMESPACES = {"net": linux.CLONE_NEWNET, "mnt": linux.CLONE_NEWNS}
_MESSAGE_BYTES = 1 << 17


class ForkServer:
    """The tests' end of it. `module` is run as a program, and must call `serve_requests`."""

    def __init__(self, module=__name__, env=None):
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            argv = [sys.executable, "-m", module]
            self._process = subprocess.Popen(argv, stdin=theirs, cwd=CHECKOUT, env=env)

    def start(self, env):
        """Start the server of the home that `env` names, and return a pidfd for it."""
        with self._lock, contextlib.ExitStack() as stack:
            paths = [f"/proc/thread-self/ns/{kind}" for kind in _NAMESPACES]
            fds = [stack.enter_context(open(path)).fileno() for path in paths]
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self._socket, [json.dumps(env).encode()], fds)
                if pidfds := socket.recv_fds(self._socket, 1, 1)[1]:
                    return pidfds[0]
        raise AssertionError(f"{self._process.args[-1]} has failed: see its stderr")

    def close(self):
        """The servers that it has started go on."""
        self._socket.close()
        self._process.wait()


def serve_requests():
    """Fork a server for each request on stdin, until that is closed."""
    gc.disable()
    import pinfold.cli.app
    import pinfold.server.process.serve  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(0))
    while True:
        message, namespaces, _, _ = socket.recv_fds(requests, _MESSAGE_BYTES, len(_NAMESPACES))
        if not message:
            return
        if not (pid := os.fork()):
            requests.close()
            _become_server(json.loads(message), namespaces)
        pidfd = os.pidfd_open(pid)
        socket.send_fds(requests, [b"."], [pidfd])
        for fd in (pidfd, *namespaces):
            os.close(fd)


def _become_server(env, namespaces):
    from pinfold.admin.home import prepare_home
    from pinfold.cli import main
    from pinfold.model.home import current_home

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for fd, kind in zip(namespaces, _NAMESPACES.values(), strict=True):
        linux.setns(fd, kind)
        os.close(fd)
    os.environ.clear()
    os.environ.update(env)
    prepare_home(home := current_home())
    with open(os.devnull, "r+b") as nothing, (home / "logs/stderr.log").open("ab") as errors:
        for target, file in enumerate((nothing, nothing, errors)):
            os.dup2(file.fileno(), target)
    sys.argv[1:] = ["serve", "--log-to-file"]
    main()


if __name__ == "__main__":
    serve_requests()
