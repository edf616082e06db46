"""Relays between the local terminal and one in a sandbox, until either has had enough."""

import os
import re
import select
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, Queue, SimpleQueue
from typing import Literal, NamedTuple

from pinfold.cli.attached import catching_signals
from pinfold.cli.outcome import OWN_FAILURE
from pinfold.cli.terminal.keys import DEFAULT_DETACH_KEY, detach_pattern
from pinfold.cli.terminal.local import Display, local_size, raw_keyboard, require_support
from pinfold.model.errors import PinfoldError
from pinfold.model.units import KIB
from pinfold.sdk.commands.results import CommandInterruptedError
from pinfold.sdk.records import Reason
from pinfold.sdk.terminals.terminal import Terminal

_POLL_SECONDS = 0.05
_READ_BYTES = 16 * KIB
_QUEUED_READS = 1024
_SIGNAL_KEYS = {2: b"\x03", 3: b"\x1c"}
"""SIGINT and SIGQUIT, which come as signals when the keyboard is not ours."""
_END_OF_INPUT = b"\x04"


class Ending(NamedTuple):
    how: Literal["exited", "detached", "stopped"]
    """The program ended; this client left it running; or the session ended under it."""
    code: int
    """To exit with: the program's; 125 if stopped; on detaching 0, or 128 plus a signal."""
    reason: Reason | None = None


def attach(
    terminal: Terminal,
    *,
    clipboard: bool = False,
    detach_key: str = DEFAULT_DETACH_KEY,
    stdin: bool = True,
) -> Ending:
    """Call it from the main thread. The local terminal is restored however this ends.

    Raises `UnavailableError` if the server stays out of reach, and then the program runs on.
    """
    require_support()
    key = detach_pattern(detach_key) if os.isatty(0) else None
    display, size = Display(clipboard=clipboard), local_size()
    terminal.attach(size=size)
    with ExitStack() as stack:
        signals = stack.enter_context(catching_signals())
        stack.callback(terminal.detach)
        if stdin:
            stack.enter_context(raw_keyboard())
        stack.callback(display.restore)
        relay = _Relay(terminal, display, size, key, stdin=stdin)
        stack.callback(relay.stop)
        while not relay.output_has_ended():
            if not signals.empty() and isinstance(number := signals.get(), int):
                if number not in _SIGNAL_KEYS:
                    return Ending("detached", 128 + number)
                relay.type(_SIGNAL_KEYS[number])
            if not relay.attend_keyboard():
                return Ending("detached", 0 if relay.has_keyboard else 128 + signal.SIGHUP)
    try:
        return Ending("exited", terminal.wait(), terminal.info.command.exit_reason)
    except CommandInterruptedError as error:
        return Ending("stopped", OWN_FAILURE, error.command.exit_reason)


class _Relay:
    """Whatever may block has a thread, so that the detach key and signals always work."""

    def __init__(
        self,
        terminal: Terminal,
        display: Display,
        size: tuple[int, int] | None,
        key: re.Pattern[bytes] | None,
        *,
        stdin: bool,
    ) -> None:
        self.has_keyboard = stdin
        self._is_tty = os.isatty(0)
        self._terminal = terminal
        self._size = size
        self._key = key
        self._at_line_start = True
        self._stopped = threading.Event()
        self._errands: Queue[Callable[[], None] | None] = Queue()
        self._outcome: SimpleQueue[Exception | None] = SimpleQueue()
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._sender.start()
        threading.Thread(target=self._show, args=(display,), daemon=True).start()

    def output_has_ended(self) -> bool:
        try:
            failure = self._outcome.get_nowait()
        except Empty:
            return False
        if failure:
            raise failure
        return True

    def attend_keyboard(self) -> bool:
        """Wait a moment for keys and a new size. False once the user has left."""
        listening = self.has_keyboard and self._errands.qsize() < _QUEUED_READS
        ready, _, _ = select.select([0] if listening else [], [], [], _POLL_SECONDS)
        if (size := local_size()) and size != self._size:
            self._size = size
            self._errands.put(partial(self._terminal.resize, *size))
        if not ready:
            return True
        try:
            data = os.read(0, _READ_BYTES)
        except BlockingIOError:
            return True
        except OSError:
            data = b""
        if not data:
            self.has_keyboard = False
            if not self._is_tty:  # Within a line, the first only sends that line.
                self.type(_END_OF_INPUT * (1 if self._at_line_start else 2))
            return not self._is_tty
        self._at_line_start = data.endswith(b"\n")
        pressed = self._key.search(data) if self._key else None
        self.type(data[: pressed.start()] if pressed else data)
        return not pressed

    def type(self, data: bytes) -> None:
        self._errands.put(partial(self._terminal.write, data))

    def stop(self) -> None:
        """What was typed just before gets a moment to go out."""
        self._errands.put(None)
        self._sender.join(0.5)
        self._stopped.set()

    def _send(self) -> None:
        while (errand := self._errands.get()) and not self._stopped.is_set():
            with suppress(PinfoldError):  # Reading meets the same cause, and reports it.
                errand()

    def _show(self, display: Display) -> None:
        try:
            while not self._stopped.is_set() and (data := self._terminal.read()):
                display.show(data)
            self._outcome.put(None)
        except Exception as failure:
            self._outcome.put(failure)
