"""Holds a terminal's WebSocket open, and connects again whenever it breaks."""

import json
import threading
from contextlib import ExitStack, suppress
from urllib.parse import urlencode

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from pinfold.model.errors import (
    NotFoundError,
    SandboxPausedError,
    SandboxStoppedError,
    UnavailableError,
)
from pinfold.model.units import MIB
from pinfold.sdk.session import SESSION, SESSION_EXTRAS
from pinfold.sdk.transport.api import CONNECTION_LOST, Call, error_from_record, error_from_response
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.backends.origin import WEBSOCKET_OPEN_SECONDS, websocket_options
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import blocking_api
from pinfold.sdk.values import Json, present

_PATH = "/pinfold/v1/interactive"
_BUFFERED_BYTES = MIB // 4
_PING_SECONDS = 15.0


class Attachment:
    """An attachment is one client's connection to a terminal, with a bounded buffer of output.

    It has a thread of its own and every method blocks, so it serves the sync and the async client.
    """

    def __init__(
        self,
        client: Client,
        session_id: str,
        terminal_id: str,
        size: tuple[int, int] | None,
        cursor: int | None,
    ) -> None:
        self.size = size
        self._api = blocking_api(client)
        self._session_id = session_id
        self._terminal_id = terminal_id
        self._cursor = cursor
        """The output offset to resume from, or None until the screen has been redrawn."""
        self._changed = threading.Condition()
        self._socket: ClientConnection | None = None
        self._output = bytearray()
        self._over = False
        self._failure: Exception | None = None
        self._has_raised = False
        self._start(None)

    def reconnect_after_pause(self) -> None:
        """Open a connection that a pause ended. That resumes only once the pause was raised."""
        with self._changed:
            if isinstance(pause := self._failure, SandboxPausedError):
                untold = None if self._has_raised else pause
                self._over, self._failure, self._has_raised = False, None, False
                self._start(untold)

    def await_connection(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._socket or self._output or self._over)
            if self._failure:
                raise self._failure

    def await_output(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._output or self._over, timeout)

    def take(self) -> bytes | None:
        """Take the output so far, without waiting: None if there is none, `b""` at its end."""
        with self._changed:
            data, self._output = bytes(self._output), bytearray()
            self._changed.notify_all()
            if not data and self._failure:
                self._has_raised = True
                raise self._failure
            return data if data or self._over else None

    def send(self, message: bytes | str) -> bool:
        """Send a message, and return False if the connection is down."""
        if socket := self._socket:
            with suppress(WebSocketException, OSError):
                socket.send(message)
                return True
        return False

    def resize(self, size: tuple[int, int]) -> None:
        """Change this client's size. If the connection is down, the next one opens with it."""
        self.size = size
        self.send(json.dumps({"type": "resize", **self._dimensions()}))

    def close(self) -> None:
        with self._changed:
            self._over, socket = True, self._socket
            self._output.clear()
            self._changed.notify_all()
        if socket:
            socket.close()

    def _start(self, pause: SandboxPausedError | None) -> None:
        threading.Thread(
            target=self._run, args=[pause], name="pinfold-terminal", daemon=True
        ).start()

    def _dimensions(self) -> Json:
        return dict(zip(("cols", "rows"), self.size or (), strict=False))

    def _ticket(self) -> str:
        def ask() -> str:
            path = f"{SESSION.format(session=self._session_id)}/interactive"
            return str(
                finish(self._api.json(Call("POST", path, body={}, idempotent=True)))["token"]
            )

        try:
            return ask()
        except SandboxStoppedError:
            self._follow_session(resume=True)
            return ask()

    def _follow_session(self, *, resume: bool) -> bool:
        """Learn the terminal's session, which each pause changes, and say if it is yet to end."""
        path = f"{SESSION_EXTRAS.format(session=self._session_id)}/terminals/{self._terminal_id}"
        try:
            answer = finish(self._api.json(Call("GET", path, {"resume": resume})))
        except NotFoundError as error:
            raise SandboxStoppedError(error.message) from None
        self._session_id = (command := answer["terminal"]["command"])["sessionId"]
        return command["exitCode"] is None

    def _run(self, pause: SandboxPausedError | None) -> None:
        failure: Exception | None = None
        try:
            self._stay_connected(pause)
        except Exception as error:
            # After a stop the terminal's command has ended too, and its exit reason has the cause.
            if isinstance(error, SandboxPausedError) or not isinstance(error, SandboxStoppedError):
                failure = error
        finally:
            with self._changed:
                self._over, self._failure = True, failure
                self._changed.notify_all()

    def _stay_connected(self, pause: SandboxPausedError | None) -> None:
        backoff = self._api.backoff()
        while not self._over:
            if pause:
                is_running = self._follow_session(resume=False)
                if is_running and self._session_id == pause.details.get("sessionId"):
                    raise pause
            ticket, pause = self._ticket(), None
            try:
                with ExitStack() as stack:
                    socket = self._connect(stack, ticket)
                    backoff.note_progress()
                    self._receive(socket)
                    return
            except SandboxPausedError as error:
                pause = error
            except UnavailableError as error:
                finish(backoff.wait_or_raise(error))
            except (WebSocketException, OSError) as error:
                message = f"Lost the connection to the terminal ({error})."
                finish(backoff.wait_or_raise(UnavailableError(message, code=CONNECTION_LOST)))

    def _connect(self, stack: ExitStack, ticket: str) -> ClientConnection:
        origin, _ = self._api.client._endpoint()
        try:
            socket: ClientConnection = stack.enter_context(
                connect(
                    **websocket_options(origin, f"{_PATH}?{urlencode({'token': ticket})}"),
                    ping_interval=_PING_SECONDS,
                    ping_timeout=_PING_SECONDS,
                    close_timeout=1,
                )
            )
        except InvalidStatus as error:
            raise error_from_response(error.response.status_code, error.response.body) from None
        size = self.size
        opening = present(type="attach", id=self._terminal_id, cursor=self._cursor)
        socket.send(json.dumps({**opening, **self._dimensions()}))
        if (answer := json.loads(socket.recv(WEBSOCKET_OPEN_SECONDS)))["type"] == "error":
            raise error_from_record(answer["error"])
        with self._changed:
            self._socket = socket
            stack.callback(setattr, self, "_socket", None)
            self._changed.notify_all()
        if self.size and self.size != size:
            self.resize(self.size)
        return socket

    def _receive(self, socket: ClientConnection) -> None:
        """Buffer the output until the program has ended, or this attachment is closed."""
        while not self._over:
            if isinstance(message := socket.recv(), bytes):
                self._keep(message)
                continue
            match json.loads(message):
                case {"type": "redraw"}:
                    self._cursor = None
                case {"type": "output", "cursor": cursor}:
                    self._cursor = cursor
                case {"type": "error", "error": error}:
                    raise error_from_record(error)
                case {"type": "exit"}:
                    return

    def _keep(self, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._output) < _BUFFERED_BYTES or self._over)
            if not self._over:
                self._output += data
            self._changed.notify_all()
        if self._cursor is not None:
            self._cursor += len(data)
