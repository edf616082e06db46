"""Rates. What comes too fast waits in the kernel's bounded queues, where it costs no time."""

import asyncio
import math
import socket
import time
from collections.abc import Callable

_BURST_S = 2
_SHORTEST_PAUSE_S = 0.01
_PAUSE_AFTER_ERROR_S = 0.1


class Rate:
    def __init__(self, per_second: Callable[[], float], burst_s: float = _BURST_S) -> None:
        self._per_second = per_second
        self._burst_s = burst_s
        self._paid_until = -math.inf

    def spend(self) -> float:
        """Count one event, and return how long to wait before the next."""
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now - self._burst_s) + 1 / self._per_second()
        return max(0, self._paid_until - now)


class PacedReader:
    """Calls `read` for one item in each turn of the loop, so that sessions take turns."""

    def __init__(
        self, source: socket.socket, rate: Rate, read: Callable[[socket.socket], None]
    ) -> None:
        self._source = source
        self._rate = rate
        self._read = read
        self._pause: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        source.setblocking(False)
        self._resume()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._source.fileno())
        self._source.close()

    def _resume(self) -> None:
        self._loop.add_reader(self._source.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        delay = self._rate.spend()
        try:
            self._read(self._source)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError:
            # Out of descriptors or memory, with the socket still readable.
            delay = _PAUSE_AFTER_ERROR_S
        if delay:
            self._loop.remove_reader(self._source.fileno())
            self._pause = self._loop.call_later(max(delay, _SHORTEST_PAUSE_S), self._resume)
