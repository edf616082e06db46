"""This module keeps a session from timing out while commands and terminals are using it."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pinfold.model.records import Session
from pinfold.model.units import now_ms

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

    def __init__(self, longest_ms: int) -> None:
        self._longest_ms = longest_ms
        self._needs: dict[object, Callable[[], Need]] = {}
        self._promised_until = -math.inf

    def promise(self, need: Need) -> None:
        self._promised_until = max(self._promised_until, time.monotonic() + need.seconds)

    def hold(self, need: Callable[[], Need]) -> Callable[[], None]:
        """Count `need` until the returned function is called. Its final value is then promised."""
        self._needs[key := object()] = need

        def release() -> None:
            if self._needs.pop(key, None):
                self.promise(need())

        return release

    @contextlib.contextmanager
    def held(self, need: Callable[[], Need]) -> Iterator[None]:
        release = self.hold(need)
        try:
            yield
        finally:
            release()

    def attended(self) -> contextlib.AbstractContextManager[None]:
        """Keep the session running while someone is connected to it, whatever its timeout."""
        return self.held(lambda: Need(MARGIN_S, MARGIN_S))

    def extension_ms(self, session: Session) -> int:
        """Return what to add to the session's timeout now, which is usually nothing."""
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
