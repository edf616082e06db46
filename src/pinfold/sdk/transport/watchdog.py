"""Tells a slow call from a server that has stopped answering.

No timeout can: a create may wait for room, and a command may be silent for days. So a silent call
triggers health checks on another connection, and keeps waiting for as long as the server
answers them. A call that is answered promptly triggers none.
"""

import math
import threading
import time
from collections import defaultdict
from pathlib import Path

from pinfold.model.home import ProcessState, find_server, process_state
from pinfold.sdk.transport.backends.blocking import BlockingBackend, finish
from pinfold.sdk.transport.backends.contract import (
    ReadTimeoutError,
    Request,
    TransportError,
    UnresponsiveError,
)
from pinfold.sdk.transport.backends.origin import Origin

_ASK_AFTER_SECONDS = 2
_ASK_AGAIN_SECONDS = 10
_PATIENCE_SECONDS = 12
_STOPPED_PATIENCE_SECONDS = 5
"""How long to wait for a server on this machine that a signal or a debugger has stopped."""
_UNDER_WAY_PATIENCE_SECONDS = 30
"""How long to wait on a call that the server has accepted, where giving up may lose work."""
_BUSY_PATIENCE_SECONDS = 120
"""How long to wait for a local server whose process is busy, or waiting for a CPU or the disk."""


class Watchdog:
    """Decides when the silence of one call means that its server has stopped answering.

    It counts ticks and reads no clock, so that time for which this process was itself suspended
    is not held against the server.
    """

    def __init__(self, origin: Origin, home: Path, *, patience: float = 0) -> None:
        self._origin = origin
        self._home = home
        self._patience = patience
        self._answers = _health_checks[origin].answers
        self._under_way = False
        self._silent = self._idle = 0
        self._process: ProcessState | None = None

    def note_progress(self, *, answered: bool) -> None:
        """Note that bytes have moved. Only an answer shows that the server accepted the call."""
        self._silent = self._idle = 0
        self._under_way |= answered

    def tick(self) -> None:
        """Count a second of silence, and raise if the server seems dead. This never blocks."""
        checks = _health_checks[self._origin]
        if checks.answers != self._answers:
            self._answers = checks.answers
            self.note_progress(answered=True)
        self._silent += 1
        if self._silent < (_ASK_AGAIN_SECONDS if self._under_way else _ASK_AFTER_SECONDS):
            self._idle += 1
            return
        checks.ask(self._origin)
        before, now = self._process, self._local_process()
        self._process = now
        self._idle += not (now and now.has_worked_since(before))
        stopped = bool(now and now.is_stopped)
        if self._under_way:
            patience = max(_UNDER_WAY_PATIENCE_SECONDS, self._patience)
        else:
            patience = _STOPPED_PATIENCE_SECONDS if stopped else _PATIENCE_SECONDS
        if self._idle >= patience or self._silent >= max(_BUSY_PATIENCE_SECONDS, patience):
            raise UnresponsiveError(self._verdict())

    def _local_process(self) -> ProcessState | None:
        server = find_server(self._home)
        is_ours = server and Origin.parse(server.url) == self._origin
        return process_state(server.pid) if server and is_ours else None

    def _verdict(self) -> str:
        fact = f"The server at {self._origin} does not answer"
        if self._process is None:
            return f"{fact}. Check the network, and `pinfold server status` on its machine."
        cause = ": its process is suspended" if self._process.is_stopped else ""
        return f"{fact}{cause}. `pinfold server restart` replaces it, and sandboxes keep running."


def check_health(origin: Origin, watchdog: Watchdog | None) -> None:
    """Raise `ReadTimeoutError` unless the server answers. It takes no token.

    Any answer will do, even a refused connection: a server that shuts down ends its own calls.
    """
    headers = {"User-Agent": "pinfold", "Connection": "close"}
    timeout = None if watchdog else _BUSY_PATIENCE_SECONDS
    request = Request("GET", "/health", headers, None, timeout, watchdog)
    try:
        finish(finish(BlockingBackend().send(origin, request)).close())
    except ReadTimeoutError:
        raise
    except TransportError as error:
        # Other failures, such as running out of descriptors, do not mean that the server is down.
        if isinstance(error.__cause__, TimeoutError):
            raise UnresponsiveError(f"The server at {origin} does not answer: {error}.") from error


class _HealthChecks:
    """Runs one server's health checks. All calls share them, so many waits cost as much as one.

    There is no lock, which a signal or a fork could leave held. A race costs one more check.
    """

    def __init__(self) -> None:
        self.answers = 0
        self._asked_at = -math.inf

    def ask(self, origin: Origin) -> None:
        """Start a check unless one is recent. An earlier one may be stuck on its connection."""
        if time.monotonic() - self._asked_at >= _ASK_AGAIN_SECONDS / 2:
            self._asked_at = time.monotonic()
            asking = threading.Thread(target=self._ask, args=(origin,), name="pinfold", daemon=True)
            try:
                asking.start()
            except RuntimeError:  # This process may have no more threads, or is exiting.
                self.answers += 1

    def _ask(self, origin: Origin) -> None:
        try:
            check_health(origin, None)
        except TransportError:
            return
        self.answers += 1
        self._asked_at = -math.inf


_health_checks: defaultdict[Origin, _HealthChecks] = defaultdict(_HealthChecks)
