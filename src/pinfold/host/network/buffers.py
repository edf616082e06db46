"""This module bounds the memory that the gateway holds for connections and sessions.

Bounds are kept in two ways. First, a socket's receive window starts small and doubles as data
passes. Windows come out of a pool, and none takes more than it leaves free. This loses no data, and
is the only limit that ordinary programs meet. Second, the memory really held is measured, in the
kernel and in the gateway, and past a bound the connections that hold the most are reset.
"""

import asyncio
import contextlib
import fcntl
import socket
import struct
import termios
import time
from collections.abc import Callable, Iterator

from pinfold.host.network.settings import Limits
from pinfold.host.network.wiring import RESET_ON_CLOSE, SO_BUF_LOCK
from pinfold.model.units import KIB, MIB, format_size

LEAST_WINDOW = 16 * KIB
_MOST_WINDOW = 8 * MIB
_MOST_STEP = MIB
_POOL_SHARE = 1 / 8
"""The share of a bound that windows get. A stalled socket holds up to twice its window, and its
peer a step or two more."""
_ASSURED_POOL = 4 * MIB
"""The bytes that a session can have for its windows, however much the others took."""
_PROVEN_BYTES, _KEPT_FOR_PROVEN = 384 * KIB, MIB
"""A connection that has carried _PROVEN_BYTES, more than the sandbox's own socket holds, is really
being read. Its window may then take _KEPT_FOR_PROVEN more from the pool."""
_SOCKET_BYTES = 6 * KIB
"""The size of the kernel's structures and ours, for a socket with nothing in it."""
_NOT_WORTH_WAITING_FOR = 4 * KIB
_TICK_S = 0.2
_IDLE_S = 1

_SO_MEMINFO = 55
_MEMINFO = struct.Struct("=I16xI")
"""This picks what is queued to be read, and to be sent, out of SO_MEMINFO."""
_RCVBUF_LOCKED = 2


class GatewayBudget:
    """Bounds the memory of all sessions together. It measures only while a socket is busy."""

    def __init__(
        self, limits: Callable[[], Limits], on_measured: Callable[[], None] = lambda: None
    ) -> None:
        self.limits = limits
        self.budgets: set[SessionBudget] = set()
        self.granted = 0
        self._on_measured = on_measured
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._timer = None
        for budget in self.budgets:
            if budget.accounts:
                budget.measure()
        most = self.limits().all_buffer_bytes
        excess = sum(budget.held for budget in self.budgets) - most
        while excess > 0:
            largest = max(self.budgets, key=lambda budget: budget.held)
            before = largest.held
            reason = f"This sandbox had the most when all {_held_over(most)}"
            largest.cut_down_to(max(before - excess, before * 3 // 4), reason)
            excess -= before - largest.held
        self._on_measured()


def _held_over(limit: int) -> str:
    return (
        f"connections held over {format_size(limit)} in the gateway, so the fullest were cut. "
        "Read them sooner, or open fewer at once."
    )


class SessionBudget:
    """Tracks and bounds one session's part of the gateway's memory."""

    def __init__(self, total: GatewayBudget) -> None:
        self.total = total
        self.asked: int | None = None
        """The session's own bound, if it has one."""
        self.held = 0
        self.granted = 0
        self.accounts: set[ConnectionAccount] = set()
        self.busy: set[ConnectionAccount] = set()
        """The accounts whose memory may have changed. The rest cost nothing to track."""
        self.wide: set[SocketBuffer] = set()
        """The sockets whose windows have taken something from the pool."""
        self.lingering = 0
        self.closed = False
        total.budgets.add(self)

    @property
    def limit(self) -> int:
        most = self.total.limits().all_buffer_bytes // 2
        return min(self.asked or most, most)

    @property
    def free(self) -> int:
        """Return what is left of the pool for windows. It can be negative."""
        left_by_all = self.total.limits().all_buffer_bytes * _POOL_SHARE - self.total.granted
        pool = min(self.limit * _POOL_SHARE, max(left_by_all, _ASSURED_POOL))
        return int(pool) - self.granted

    def measure(self) -> None:
        for account in list(self.busy):
            account.measure()
        if self.held > self.limit:
            self.cut_down_to(self.limit, f"The sandbox's {_held_over(self.limit)}")
        if self.granted > self.free:
            for buffer in list(self.wide):
                buffer.give_back_if_idle()

    def cut_down_to(self, most: int, reason: str) -> None:
        for account in sorted(self.accounts, key=lambda each: -each.held):
            if self.held <= most:
                break
            account.cut(reason)

    def close(self) -> None:
        """Stop counting, and close lingering sockets. The kernel times out their unsent data."""
        self.closed = True
        self.total.budgets.discard(self)
        for account in list(self.accounts):
            for buffer in [each for each in account.buffers if each.lingers]:
                buffer.release()
        self.total.wake()


class ConnectionAccount:
    """Tracks the memory of one connection from a sandbox, and of the sockets opened for it."""

    def __init__(
        self,
        budget: SessionBudget,
        client: socket.socket,
        on_cut: Callable[[str], None] | None = None,
    ) -> None:
        """Open the account. `on_cut` is given the reason for a cut, and must get `close` called."""
        self.budget = budget
        self.held = 0
        self.buffers: set[SocketBuffer] = set()
        self._charged = 0
        self._on_cut = on_cut
        budget.accounts.add(self)
        self.client = SocketBuffer(self, client)

    def mark_busy(self) -> None:
        if self in self.budget.accounts:
            self.budget.busy.add(self)
            self.budget.total.wake()

    @contextlib.contextmanager
    def charged(self, size: int) -> Iterator[None]:
        """Count `size` bytes that belong to no socket during the block."""
        self._charged += size
        self.mark_busy()
        try:
            yield
        finally:
            self._charged -= size
            self.mark_busy()

    def measure(self) -> None:
        now = time.monotonic()
        self._hold(self._charged + sum(buffer.measure(now) for buffer in list(self.buffers)))
        if not self.buffers:
            self.forget()
        elif all(buffer.at_rest for buffer in self.buffers):
            self.budget.busy.discard(self)
        else:
            self.mark_busy()

    def cut(self, reason: str) -> None:
        """Reset the connection's sockets, which frees what they hold."""
        for buffer in list(self.buffers):
            buffer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
            if buffer.lingers:
                buffer.release()
        self.forget()
        if self._on_cut:
            self._on_cut(reason)

    def close(self) -> None:
        self._on_cut = None
        for buffer in list(self.buffers):
            buffer.close()

    def forget(self) -> None:
        if self in self.budget.accounts:
            self._hold(0)
            self.budget.total.wake()
            self.budget.accounts.remove(self)
            self.budget.busy.discard(self)

    def _hold(self, held: int) -> None:
        if self in self.budget.accounts:
            self.budget.held += held - self.held
            self.held = held


class SocketBuffer:
    """Owns one socket, sizes its window, and measures the memory that its data takes."""

    def __init__(self, account: ConnectionAccount, stream: socket.socket) -> None:
        self.socket = stream
        self.lingers = False
        self.at_rest = False
        self._outside_kernel: Callable[[], int] = lambda: 0
        self.mark_busy = account.mark_busy
        self._account = account
        self._budget = account.budget
        self._window = 0
        self._passed = self._resized_at = 0
        self._active_at = time.monotonic()
        self._unsent_limit = 0
        account.buffers.add(self)
        account.mark_busy()

    @property
    def slack(self) -> int:
        """Return how many bytes read from this socket may queue in the destination socket."""
        return max(LEAST_WINDOW, self._window // 2)

    @property
    def step(self) -> int:
        """Return how many bytes to read from the socket at once, which may then have to be kept."""
        return min(self.slack, _MOST_STEP)

    def busy_connections(self) -> int:
        """Count the session's busy connections, this one included."""
        return max(len(self._budget.busy), 1)

    def start(self) -> None:
        """Start sizing the receive window ourselves. Call it after the greeting was peeked at."""
        self._resize(LEAST_WINDOW)
        self.limit_unsent(LEAST_WINDOW)

    def also_count(self, held: Callable[[], int]) -> None:
        """Count what the socket's reader keeps in this process. Call `mark_busy` as that grows."""
        self._outside_kernel = held

    def passed(self, count: int) -> None:
        """Note that `count` bytes were read, and grow or shrink the window to suit."""
        self._passed += count
        self._active_at = time.monotonic()
        self.mark_busy()
        window = self._window
        # Resize after a quarter of a window, ahead of TCP's own doubling, which takes a whole one.
        if not window or self._passed < self._resized_at + window // 4:
            return
        self._resized_at = self._passed
        free = self._budget.free + (_KEPT_FOR_PROVEN if self._passed > _PROVEN_BYTES else 0)
        if window < _MOST_WINDOW and 2 * window <= free:
            # Grow faster while the pool has room, as the peer sees a change a round trip late.
            self._resize(min((4 if 32 * window <= free else 2) * window, _MOST_WINDOW))
        elif window > max(2 * free, LEAST_WINDOW):
            self._shrink(max(window // 2, LEAST_WINDOW))

    def limit_unsent(self, most: int) -> None:
        """Limit what waits to be sent, but not what is in flight, so a long path stays full."""
        if most != self._unsent_limit:
            self._unsent_limit = most
            with contextlib.suppress(OSError):  # Not every stream socket is TCP.
                self.socket.setsockopt(socket.SOL_TCP, socket.TCP_NOTSENT_LOWAT, most)

    def measure(self, now: float) -> int:
        if self.lingers and (
            self._unsent() <= _NOT_WORTH_WAITING_FOR
            or self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            or now > self._active_at + self._budget.total.limits().idle_s
        ):
            self.release()
            return 0
        queued = sum(self._queued())
        # Before `start` nobody reads it, so data can arrive unannounced.
        self.at_rest = bool(self._window) and not queued and now > self._active_at + _IDLE_S
        return _SOCKET_BYTES + queued + self._outside_kernel()

    def give_back_if_idle(self) -> None:
        if time.monotonic() > self._active_at + _IDLE_S:
            self._shrink(LEAST_WINDOW)

    def close(self) -> None:
        """Close the socket. If much is unsent, half-close it and keep counting until it drains."""
        if self.lingers or self not in self._account.buffers:
            return
        linger = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, len(RESET_ON_CLOSE))
        watched = not self._budget.closed and self._account in self._budget.accounts
        if linger == RESET_ON_CLOSE or not watched or self._unsent() <= _NOT_WORTH_WAITING_FOR:
            self.release()
            return
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        self.lingers, self._outside_kernel = True, lambda: 0
        self._active_at = time.monotonic()
        self._budget.lingering += 1
        self.mark_busy()

    def release(self) -> None:
        self._grant(0)
        self._budget.lingering -= self.lingers
        self.lingers, self._outside_kernel = False, lambda: 0
        self._account.buffers.remove(self)
        self.socket.close()
        if self._account.buffers:
            self.mark_busy()
        else:
            self._account.forget()

    def _queued(self) -> tuple[int, int]:
        info = self.socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size)
        unread, unsent = _MEMINFO.unpack(info)
        return unread, unsent

    def _unsent(self) -> int:
        return int(struct.unpack("=i", fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))[0])

    def _shrink(self, window: int) -> None:
        """Shrink the window, unless more than that is unread and so must stay counted."""
        if self._queued()[0] <= window:
            self._resize(window)

    def _resize(self, window: int) -> None:
        stream, level = self.socket, socket.SOL_SOCKET
        with contextlib.suppress(OSError):  # Not every stream socket is TCP.
            if window < self._window:
                stream.setsockopt(level, socket.SO_RCVBUF, window)
            # SO_RCVBUF stops at the host's rmem_max, usually 208K. But the kernel makes room for a
            # low-water mark up to its own limit for TCP, and leaves that room afterwards.
            stream.setsockopt(level, SO_BUF_LOCK, 0)
            stream.setsockopt(level, socket.SO_RCVLOWAT, window)
            stream.setsockopt(level, socket.SO_RCVLOWAT, 1)
            stream.setsockopt(level, SO_BUF_LOCK, _RCVBUF_LOCKED)
            stream.setsockopt(socket.SOL_TCP, socket.TCP_WINDOW_CLAMP, 2 * window)
        self._grant(window)

    def _grant(self, window: int) -> None:
        """Charge a window to the pool. LEAST_WINDOW is free, so idle connections take nothing."""
        change = max(window, LEAST_WINDOW) - max(self._window, LEAST_WINDOW)
        self._budget.granted += change
        self._budget.total.granted += change
        self._window = window
        (self._budget.wide.add if window > LEAST_WINDOW else self._budget.wide.discard)(self)
