"""This is the gateway's side of the control connection, over which it is given sessions."""

import asyncio
import inspect
import logging
import socket
from typing import Any

from pinfold.host.network import protocol
from pinfold.host.network.broker.access_tokens import AccessTokens
from pinfold.host.network.gateway.dialer import Shared, dial_for_server
from pinfold.host.network.gateway.session import GatewaySession
from pinfold.host.network.protocol import VERSION, ControlConnection, Message, close_all
from pinfold.host.network.settings import AccessToken, NetworkOptions, SessionNetwork, Summary
from pinfold.host.network.wiring import Sockets

log = logging.getLogger(__name__)

_FDS_PER_SESSION = len(Sockets._fields) + 2
_REPORT_S = 0.5


async def serve(listener: socket.socket) -> None:
    """Serve until there is neither a server nor a live session."""
    await _Service(listener).finished.wait()


class _Service:
    """Carries out the server's requests, and reports the memory that each session holds."""

    def __init__(self, listener: socket.socket) -> None:
        self.finished = asyncio.Event()
        self._listener = listener
        self._server: ControlConnection | None = None
        self._sessions: dict[str, GatewaySession] = {}
        self._shared = Shared(self._report_soon, AccessTokens(self._ask_for_token))
        self._reporting = False
        self._replies: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener.fileno(), self._accept)

    def _accept(self) -> None:
        """Replace the server's connection. Only root can connect, and a home has one server."""
        connection, _ = self._listener.accept()
        former = self._server
        self._server = ControlConnection(connection, self._handle, self._lose_server)
        if former:
            former.close()
        self._report_soon()

    def _report_soon(self) -> None:
        if not self._reporting:
            self._reporting = True
            asyncio.get_running_loop().call_later(_REPORT_S, self._report)

    def _report(self) -> None:
        """Send the server each session's bytes in the gateway, to count as the session's memory."""
        self._reporting = False
        if self._server and self._server.congested:
            self._report_soon()
        elif self._server:
            held = {name: each.held for name, each in self._sessions.items() if each.held}
            self._server.send({"held": held})

    def _ask_for_token(self, key: str, refused: int | None) -> bool:
        if self._server:
            self._server.send({"token_wanted": key, "refused": refused})
        return bool(self._server and not self._server.closed)

    def _take_token(self, token: AccessToken, *, is_answer: bool) -> None:
        was_known = self._shared.tokens.get(token.key)
        self._shared.tokens.receive(token, is_answer=is_answer)
        if was_known and not token.secret:  # An open WebSocket would outlast the login.
            for session in self._sessions.values():
                session.cut_subscription(token.key)

    def _lose_server(self) -> None:
        self._shared.tokens.lose_server()
        self._finish_if_unneeded()

    def _finish_if_unneeded(self) -> None:
        if self._server and self._server.closed and not self._shared.live_sessions:
            self.finished.set()

    def _handle(self, message: Message, fds: list[int]) -> None:
        """Carry out a request at once, so that requests stay in order. Only replies may wait."""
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
            if isinstance(outcome := await result, socket.socket):
                with outcome:
                    server.send({"number": number}, [outcome.fileno()])
            else:
                server.send({"number": number, "result": outcome})

        task = asyncio.create_task(reply())
        self._replies.add(task)
        task.add_done_callback(self._replies.discard)

    def _dispatch(self, verb: str, fds: list[int], arguments: Message) -> Any:
        match verb:
            case "hello":
                return {"version": VERSION, "sessions": list(self._sessions)}
            case "apply":
                options = protocol.decode(NetworkOptions, arguments["options"])
                self._shared.apply(options, **arguments["host_files"])
                for session in self._sessions.values():
                    session.follow_options()
                return None
            case "attach":
                return self._attach(arguments["session"], fds)
            case "configure":
                settings = protocol.decode(SessionNetwork, arguments["settings"])
                return self._sessions[arguments["session"]].configure(settings)
            case "token":
                token = protocol.decode(AccessToken, arguments["token"])
                return self._take_token(token, is_answer=arguments["is_answer"])
            case "ask_again":
                return self._shared.tokens.ask_again()
            case "dial":
                return dial_for_server(self._shared, arguments["host"], arguments["port"])
            case "summarise":
                found = self._sessions.get(arguments["session"])
                return found.summary() if found else Summary()
            case "count":
                found = self._sessions.get(arguments["session"])
                return found.carried_bytes() if found else 0
            case "detach":
                found = self._sessions.pop(arguments["session"], None)
                return found.finish() if found else Summary()
        raise ValueError(f"there is no verb {verb}")

    def _attach(self, name: str, fds: list[int]) -> None:
        if len(fds) != _FDS_PER_SESSION:
            raise OSError("it is out of file descriptors. Raise the server's `ulimit -n`")
        pidfd, names = fds.pop(), fds.pop()
        sockets = Sockets(*(socket.socket(fileno=fd) for fd in fds))
        fds.clear()
        if former := self._sessions.get(name):
            former.stop()
        self._sessions[name] = GatewaySession(
            self._shared, sockets, names=names, pidfd=pidfd, on_stop=self._finish_if_unneeded
        )
