"""This module keeps a session from timing out while it is in use.

A session always has a deadline, which the supervisor extends as far as the session's needs ask.
With an idle time, every use needs that much more. Without one, only a few uses need anything.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pinfold.control.commands.command import CommandHandle
from pinfold.control.settings import Settings
from pinfold.model.records import Reason, Session
from pinfold.model.units import SECOND_MS, format_duration, now_ms

MARGIN_S = 60
"""The time that a session has left after its last use, so that the next call finds it running."""
_LEAST_SLACK_S = 0.25


class Need(NamedTuple):
    """A need says how long from now the session should last."""

    seconds: float
    slack_s: float = 0
    """The extra time that an extension adds, so that a lasting need takes few extensions."""


class KeepAlive:
    """Collects one session's needs, from which the supervisor extends its timeout."""

    def __init__(self, settings: Settings, session: Callable[[], Session]) -> None:
        self.idle_ms: int | None = None
        self.changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """A future that is resolved, and replaced, when the supervisor should look at once."""
        self._session = session
        self._longest_ms = settings.limits.timeout
        self._margin_s = min(MARGIN_S, settings.defaults.timeout / SECOND_MS / 2)
        self._needs: dict[object, Callable[[], Need]] = {}
        self._promised_until = -math.inf
        self._traffic_bytes = 0

    def change_idle(self, idle_ms: int | None) -> None:
        """Switch to another idle time, and forget what was promised under the last."""
        self.idle_ms, self._promised_until = idle_ms, -math.inf
        self._announce()

    def note_use(self) -> None:
        """Start the idle time afresh."""
        self._promise(self._need_of_use())

    def note_traffic(self, total_bytes: int) -> None:
        """Count it as a use if the session's own connections have carried anything more."""
        if total_bytes != self._traffic_bytes:
            self._traffic_bytes = total_bytes
            self.note_use()

    def expect_command(self) -> None:
        """Extend a default timeout briefly, until a command that keeps the session alive starts."""
        self._promise(self._need_of_waiter(0))

    def hold_for(self, command: CommandHandle) -> Callable[[], None]:
        """Count what a running command needs, until the returned function is called."""
        return self._hold(functools.partial(self._need_of_command, command))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the session from being idle during a block. A fixed timeout still holds."""
        release = self._hold(self._need_of_use)
        try:
            yield
        finally:
            release()

    def attended(self) -> contextlib.AbstractContextManager[None]:
        """Keep the session running while someone is connected to it, whatever its timeout."""
        return self.held(lambda: self._need_of_use() if self.idle_ms else Need(MARGIN_S, MARGIN_S))

    @contextlib.contextmanager
    def held(self, need: Callable[[], Need]) -> Iterator[None]:
        """Count `need` during a block, and have the deadline show it at once."""
        release = self._hold(need)
        self._announce()
        try:
            yield
        finally:
            release()

    def extension_ms(self) -> int:
        """Return what to add to the session's timeout now, which is usually nothing."""
        session = self._session()
        left_s = (session.deadline - now_ms()) / 1000
        needs = [Need(self._promised_until - time.monotonic())]
        needs += (need() for need in self._needs.values())
        wanted_s = max(
            (
                need.seconds + max(need.slack_s, _LEAST_SLACK_S)
                for need in needs
                if need.seconds > max(left_s, 0)
            ),
            default=left_s,
        )
        return max(0, min(round(1000 * (wanted_s - left_s)), self._longest_ms - session.timeout_ms))

    def is_overdue(self) -> bool:
        """Return whether the deadline has passed, and nothing in the session extends it."""
        return now_ms() >= self._session().deadline and not self.extension_ms()

    def reason_to_stop(self) -> Reason:
        """Say why the session stops at its deadline."""
        timeout_ms = self._session().timeout_ms
        if self.idle_ms and timeout_ms < self._longest_ms:
            return Reason("idle", f"It was idle for {format_duration(self.idle_ms)}.")
        return Reason("timeout", f"It reached its timeout of {format_duration(timeout_ms)}.")

    def _need_of_use(self, ago_s: float = 0) -> Need:
        return Need(self.idle_ms / SECOND_MS - ago_s if self.idle_ms else 0)

    def _need_of_waiter(self, ago_s: float) -> Need:
        """Return what a default timeout needs if someone last relied on a command `ago_s` ago."""
        if not self._session().timeout_is_default:
            return Need(0)
        return Need(self._margin_s - ago_s, 0 if ago_s else self._margin_s)

    def _need_of_command(self, command: CommandHandle) -> Need:
        record, spool = command.record, command.spool
        if record.service:
            return Need(0)
        unawaited_s = 0 if record.keeps_alive else spool.holds.unawaited_for_s()
        if not self.idle_ms:
            return self._need_of_waiter(unawaited_s)
        if record.terminal:  # A shell that was left at its prompt runs for ever, and does nothing.
            return self._need_of_use(min(unawaited_s, time.monotonic() - spool.appended_at))
        return self._need_of_use()

    def _hold(self, need: Callable[[], Need]) -> Callable[[], None]:
        """Count `need` until the returned function is called. Its final value is then promised."""
        self._needs[key := object()] = need

        def release() -> None:
            if self._needs.pop(key, None):
                self._promise(need())

        return release

    def _promise(self, need: Need) -> None:
        self._promised_until = max(self._promised_until, time.monotonic() + need.seconds)

    def _announce(self) -> None:
        self.changed.set_result(None)
        self.changed = asyncio.get_running_loop().create_future()
