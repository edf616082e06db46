"""The gateway's side of the control connection, and the sessions that it was given."""

import asyncio
import inspect
import logging
import socket
from typing import Any

from pinfold.host.network import codec
from pinfold.host.network.channel import VERSION, Channel, Message, close_all
from pinfold.host.network.gateway.commons import Commons
from pinfold.host.network.gateway.session import Session
from pinfold.host.network.settings import Summary
from pinfold.host.network.wiring import Sockets

log = logging.getLogger(__name__)

_FDS_PER_SESSION = len(Sockets._fields) + 2
_REPORT_S = 0.5


async def serve(listener: socket.socket) -> None:
    """Until there is neither a server nor a live session."""
    await _Service(listener).finished.wait()


class _Service:
    def __init__(self, listener: socket.socket) -> None:
        self.finished = asyncio.Event()
        self._listener = listener
        self._server: Channel | None = None
        self._sessions: dict[str, Session] = {}
        self._commons = Commons()
        self._commons.ledger.on_measured = self._report_soon
        self._reporting = False
        self._replies: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener.fileno(), self._accept)

    def _accept(self) -> None:
        """Only root can reach the socket, and a home has one server, so the newest is the one."""
        connection, _ = self._listener.accept()
        former = self._server
        self._server = Channel(connection, self._obey, self._finish_if_unneeded)
        if former:
            former.close()
        self._report_soon()

    def _report_soon(self) -> None:
        if not self._reporting:
            self._reporting = True
            asyncio.get_running_loop().call_later(_REPORT_S, self._report)

    def _report(self) -> None:
        """Tell the server what each session has here, so that it counts as that one's memory."""
        self._reporting = False
        if self._server and self._server.congested:
            self._report_soon()
        elif self._server:
            held = {name: each.held for name, each in self._sessions.items() if each.held}
            self._server.send({"held": held})

    def _finish_if_unneeded(self) -> None:
        if self._server and self._server.closed and not self._commons.live_sessions:
            self.finished.set()

    def _obey(self, message: Message, fds: list[int]) -> None:
        """Each order takes effect here, in turn. Only its reply may have to wait."""
        server, number = self._server, message["number"]
        assert server
        try:
            result = self._dispatch(message["verb"], fds, message["arguments"])
        except Exception as error:
            log.exception("cannot %s", message["verb"])
            server.send({"number": number, "error": f"{type(error).__name__}: {error}"})
            return
        finally:
            close_all(fds)
        if not inspect.isawaitable(result):
            server.send({"number": number, "result": result})
            return

        async def reply() -> None:
            server.send({"number": number, "result": codec.encode(await result)})

        task = asyncio.create_task(reply())
        self._replies.add(task)
        task.add_done_callback(self._replies.discard)

    def _dispatch(self, verb: str, fds: list[int], arguments: Message) -> Any:
        match verb:
            case "hello":
                return {"version": VERSION, "sessions": list(self._sessions)}
            case "apply":
                options = codec.decode_options(arguments["options"])
                self._commons.apply(options, **arguments["host_files"])
                for session in self._sessions.values():
                    session.follow_options()
                return None
            case "attach":
                return self._attach(arguments["session"], fds)
            case "configure":
                settings = codec.decode_session(arguments["settings"])
                return self._sessions[arguments["session"]].configure(settings)
            case "summarise":
                found = self._sessions.get(arguments["session"])
                return codec.encode(found.summary() if found else Summary())
            case "detach":
                found = self._sessions.pop(arguments["session"], None)
                return found.finish() if found else codec.encode(Summary())
        raise ValueError(f"there is no verb {verb}")

    def _attach(self, name: str, fds: list[int]) -> None:
        if len(fds) != _FDS_PER_SESSION:
            raise OSError("it is out of file descriptors. Raise the server's `ulimit -n`")
        pidfd, names = fds.pop(), fds.pop()
        sockets = Sockets(*(socket.socket(fileno=fd) for fd in fds))
        fds.clear()
        if former := self._sessions.get(name):
            former.stop()
        self._sessions[name] = Session(
            self._commons, sockets, names=names, pidfd=pidfd, on_stop=self._finish_if_unneeded
        )
