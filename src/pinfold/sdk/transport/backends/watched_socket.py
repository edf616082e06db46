"""A blocking socket whose waits are broken into ticks for a watchdog."""

import io
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from pinfold.sdk.transport.backends.contract import TICK_SECONDS, Watch

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class WatchedSocket(io.RawIOBase):
    """For one request. Closing it leaves the socket open.

    `socket.makefile` and `sendall` would not do: neither can go on after a timeout.
    """

    def __init__(
        self, connection: socket.socket, timeout: float | None, watch: Watch | None
    ) -> None:
        self._connection = connection
        self._timeout = timeout
        self._watch = watch
        self._step = min(TICK_SECONDS, timeout or TICK_SECONDS)
        connection.settimeout(self._step)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        return self._patiently(lambda: self._connection.recv_into(buffer), reading=True)

    def sendall(self, data: bytes) -> None:
        left = memoryview(data)

        def send() -> int:
            return self._connection.send(left)

        while left:
            left = left[self._patiently(send, reading=False) :]

    def _patiently(self, transfer: Callable[[], int], *, reading: bool) -> int:
        waited = 0.0
        while True:
            try:
                count = transfer()
            except TimeoutError as error:
                waited += self._step
                # With an errno it is the kernel's verdict on the connection.
                if error.errno is not None or (self._timeout and waited >= self._timeout):
                    raise
                if self._watch:
                    self._watch.tick()
                self._set_step(self._timeout - waited if self._timeout else TICK_SECONDS)
            else:
                if waited:
                    self._set_step(self._timeout or TICK_SECONDS)
                if self._watch:
                    self._watch.note_progress(answered=reading)
                return count

    def _set_step(self, most: float) -> None:
        self._step = min(TICK_SECONDS, most)
        self._connection.settimeout(self._step)
