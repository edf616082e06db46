"""The control connection between the server and the gateway: JSON objects, with descriptors."""

import asyncio
import json
import os
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

VERSION = 2
"""Of the messages and the wiring. A server replaces a gateway that has another."""
LISTENER_FD = 3

Message = dict[str, Any]

_LENGTH = struct.Struct("!I")
_LARGEST_MESSAGE = 64 << 20
_MOST_FDS = 8


class Channel:
    """`on_message` owns the descriptors that it gets. `on_close` is called once."""

    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[Message, list[int]], None],
        on_close: Callable[[], None],
    ) -> None:
        self.closed = False
        self._socket = connection
        self._on_message = on_message
        self._on_close = on_close
        self._outgoing: deque[tuple[memoryview, list[int]]] = deque()
        self._incoming = bytearray()
        self._incoming_fds: list[int] = []
        self._loop = asyncio.get_running_loop()
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self._read)

    @property
    def congested(self) -> bool:
        return bool(self._outgoing)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Never waits, so no cancellation can tear a message. The caller keeps its descriptors."""
        if self.closed:
            return
        body = json.dumps(message).encode()
        frame = memoryview(_LENGTH.pack(len(body)) + body)
        self._outgoing.append((frame, [os.dup(fd) for fd in fds]))
        if len(self._outgoing) == 1:
            self._write()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        close_all(self._incoming_fds)
        while self._outgoing:
            close_all(self._outgoing.pop()[1])
        self._on_close()

    def _write(self) -> None:
        while self._outgoing:
            frame, fds = self._outgoing[0]
            try:
                sent = socket.send_fds(self._socket, [frame], fds)
            except BlockingIOError:
                self._loop.add_writer(self._socket.fileno(), self._write)
                return
            except OSError:
                self.close()
                return
            close_all(fds)
            self._outgoing.popleft()
            if sent < len(frame):
                self._outgoing.appendleft((frame[sent:], []))
        self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        # Never past the end of a message, so that descriptors arrive with their own.
        try:
            while missing := self._missing():
                data, fds, _, _ = socket.recv_fds(self._socket, min(missing, 1 << 18), _MOST_FDS)
                self._incoming += data
                self._incoming_fds += fds
                if not data or len(self._incoming_fds) > _MOST_FDS:
                    raise ConnectionResetError
            message = json.loads(self._incoming[_LENGTH.size :])
            if not isinstance(message, dict):
                raise ValueError("not an object")
        except BlockingIOError:
            return
        except (OSError, ValueError, RecursionError):
            self.close()
            return
        fds, self._incoming_fds, self._incoming = self._incoming_fds, [], bytearray()
        self._on_message(message, fds)

    def _missing(self) -> int:
        if len(self._incoming) < _LENGTH.size:
            return _LENGTH.size - len(self._incoming)
        length: int = _LENGTH.unpack_from(self._incoming)[0]
        if length > _LARGEST_MESSAGE:
            raise ValueError("too long")
        return _LENGTH.size + length - len(self._incoming)


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
