"""The server starts the gateway, finds a running one and calls it through this module."""

import asyncio
import contextlib
import itertools
import os
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pinfold.host.cgroups.gateway import GatewayCgroup
from pinfold.host.linux.files import closing_fd, short_address
from pinfold.host.linux.process import Process, spawn
from pinfold.host.network.protocol import VERSION, ControlConnection, Message, close_all
from pinfold.model.errors import UnavailableError

_SOCKET = "gateway.sock"
_LOG = "gateway.log"
_CREDENTIALS = struct.Struct("=iII")
_PATIENCE_S = 30
_INHERITED_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR")

HeldListener = Callable[[dict[str, int]], None]
"""A callback that is told how many bytes the gateway reports holding for each session."""
TokenListener = Callable[[str, int | None], None]
"""A callback that is told which subscription's token is wanted, and which one was refused."""


class GatewayLostError(UnavailableError):
    """The gateway has stopped. Retry, since the server is starting a new one."""


class GatewayProcess:
    """Starts or adopts one gateway process, and sends it the server's requests."""

    def __init__(
        self, directory: Path, connection: socket.socket, process: Process, on_held: HeldListener
    ) -> None:
        self.sessions: set[str] = set()
        """The names of the sessions that have been handed to this gateway."""
        self.lost = asyncio.Event()
        self.on_token_wanted: TokenListener = lambda key, refused: None
        self._on_held = on_held
        self._directory = directory
        self._process = process
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Message | None]] = {}
        self._connection = ControlConnection(connection, self._on_reply, self._on_close)

    @classmethod
    def start(cls, directory: Path, uid: int, on_held: HeldListener) -> "GatewayProcess":
        """Start a gateway without waiting. Calls queue in the socket until it is ready."""
        (directory / _SOCKET).unlink(missing_ok=True)
        argv = [sys.executable, "-P", "-m", "pinfold.host.network.gateway", str(uid)]
        env = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
        with (
            socket.socket(socket.AF_UNIX) as listener,
            closing_fd(os.open(directory / _LOG, flags, 0o600)) as log,
            short_address(directory / _SOCKET) as address,
            contextlib.ExitStack() as undo,
        ):
            listener.bind(address)
            listener.listen()
            connection = undo.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(address)
            process = spawn(argv, [None, None, log, listener.fileno()], env)
            undo.pop_all()
        return cls(directory, connection, process, on_held)

    @classmethod
    async def adopt(
        cls, directory: Path, uid: int, on_held: HeldListener = lambda _: None
    ) -> "GatewayProcess | None":
        """Connect to an earlier server's gateway, or return None. An unusable one is killed."""
        with contextlib.ExitStack() as undo, short_address(directory / _SOCKET) as address:
            connection = undo.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            try:
                connection.connect(address)
                peer = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                )
                pid, owner, _ = _CREDENTIALS.unpack(peer)
                if owner != uid:
                    # It is still starting, so it has no sessions and will exit by itself.
                    return None
                gateway = cls(directory, connection, Process(pid), on_held)
            except (FileNotFoundError, ConnectionError, BlockingIOError, ProcessLookupError):
                return None
            undo.pop_all()
        with contextlib.suppress(UnavailableError, LookupError, TypeError):
            hello = await gateway.call("hello")
            if hello["version"] == VERSION:
                gateway.sessions = set(hello["sessions"])
                return gateway
        await gateway.end()
        return None

    async def confine(self, cgroup: GatewayCgroup) -> None:
        """Limit the gateway's memory before it gets a session, or kill it if that fails."""
        try:
            cgroup.confine(self._process.pid)
        except UnavailableError:
            # A gateway that has already died is restarted as usual, and its log has the cause.
            alive = self._process.is_alive()
            await self.end()
            if alive:
                raise

    def tell(self, verb: str, fds: Sequence[int] = (), **arguments: Any) -> int:
        """Send a request without waiting for its reply. The gateway handles them in order."""
        number = next(self._numbers)
        self._connection.send({"number": number, "verb": verb, "arguments": arguments}, fds)
        return number

    async def call(self, verb: str, fds: Sequence[int] = (), **arguments: Any) -> Any:
        number = self.tell(verb, fds, **arguments)
        reply = None
        if not self._connection.closed:
            self._calls[number] = asyncio.get_running_loop().create_future()
            try:
                async with asyncio.timeout(_PATIENCE_S):
                    reply = await self._calls[number]
            except TimeoutError:
                # A gateway that is stuck may still be passing what a new policy forbids.
                await self.end()
            finally:
                del self._calls[number]
        if reply is None:
            raise GatewayLostError(f"The network gateway stopped. {self.log_tail()}".strip())
        if "error" in reply:
            raise UnavailableError(f"The network gateway could not {verb}: {reply['error']}")
        return reply.get("result")

    def log_tail(self) -> str:
        try:
            with (self._directory / _LOG).open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
                return log.read().decode(errors="replace").strip()
        except OSError:
            return ""

    def leave(self) -> None:
        self._connection.close()

    async def end(self) -> None:
        self._connection.close()
        await self._process.end()

    def _on_reply(self, reply: Message, fds: list[int]) -> None:
        # Only the answer to `dial` has a descriptor. Its socket closes itself if nobody takes it.
        if len(fds) == 1 and "number" in reply:
            with contextlib.suppress(OSError):
                reply["result"] = socket.socket(fileno=fds[0])
                os.set_inheritable(fds.pop(), False)
        close_all(fds)
        if isinstance(wanted := reply.get("token_wanted"), str):
            refused = reply.get("refused")
            self.on_token_wanted(wanted, refused if isinstance(refused, int) else None)
        if "held" in reply:
            held = reply["held"] if isinstance(reply["held"], dict) else {}
            ours = {name: held[name] for name in self.sessions & held.keys()}
            self._on_held(
                {n: size for n, size in ours.items() if isinstance(size, int) and size > 0}
            )
        number = reply.get("number")
        if isinstance(number, int) and (call := self._calls.get(number)) and not call.done():
            call.set_result(reply)

    def _on_close(self) -> None:
        self.lost.set()
        for call in self._calls.values():
            if not call.done():
                call.set_result(None)
