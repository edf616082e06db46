"""The server controls the gateway with JSON objects and descriptors, over a Unix socket."""

import asyncio
import contextlib
import dataclasses
import json
import os
import socket
import struct
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from pinfold.host.network.settings import Summary
from pinfold.model.egress.policy import Connection

VERSION = 2
"""The version of the messages and the wiring. A server replaces a gateway that has another."""
LISTENER_FD = 3

T = TypeVar("T")
Message = dict[str, Any]

_LENGTH = struct.Struct("!I")
_LARGEST_MESSAGE = 64 << 20
_MOST_FDS = 8


@dataclasses.dataclass(eq=False)
class ControlConnection:
    """Runs one end of the control socket. `on_message` owns its fds; `on_close` runs once."""

    _socket: socket.socket
    _on_message: Callable[[Message, list[int]], None]
    _on_close: Callable[[], None]

    def __post_init__(self) -> None:
        self.closed = False
        self._outgoing: deque[tuple[memoryview, list[int]]] = deque()
        self._incoming = bytearray()
        self._incoming_fds: list[int] = []
        self._loop = asyncio.get_running_loop()
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket.fileno(), self._read)

    @property
    def congested(self) -> bool:
        return bool(self._outgoing)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Queue a message whole, so no cancellation can tear it. The caller keeps `fds`."""
        if self.closed:
            return
        body = encode(message)
        frame = memoryview(_LENGTH.pack(len(body)) + body)
        sent = 0
        # Most messages go at once, and need no copies of their descriptors.
        with contextlib.suppress(OSError):
            sent = 0 if self._outgoing else socket.send_fds(self._socket, [frame], fds)
        if sent < len(frame):
            self._outgoing.append((frame[sent:], [] if sent else [os.dup(fd) for fd in fds]))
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
        # Never read past the end of a message, so that descriptors arrive with their own.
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


def encode(message: object) -> bytes:
    """Return JSON in which each dataclass is an object of its fields."""
    return json.dumps(message, default=_fields).encode()


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}


def decode(kind: type[T], data: Any) -> T:
    """Rebuild a dataclass from its JSON. This checks no types, so the sender must be trusted."""
    return kind(**{name: _decode_field(kind.__annotations__[name], data[name]) for name in data})


def _decode_field(kind: Any, data: Any) -> Any:
    if data is None:
        return None
    if get_origin(kind) is UnionType:  # Each is some type or None.
        kind = get_args(kind)[0]
    if get_origin(kind) is tuple:
        return tuple(_decode_field(get_args(kind)[0], each) for each in data)
    return decode(kind, data) if isinstance(kind, type) and dataclasses.is_dataclass(kind) else data


def decode_summary(data: Any) -> Summary:
    connections = [Connection(**each) for each in data["connections"]]
    return Summary(connections, int(data["sent_bytes"]), int(data["received_bytes"]))
