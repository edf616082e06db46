"""Starts a terminal in a sandbox, and relays between it and the local one."""

import os
import re
import select
import shlex
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, Queue, SimpleQueue
from typing import Any, NamedTuple

from pinfold.cli.foreground.command import catching_signals
from pinfold.cli.foreground.local_terminal import Display, local_size, raw_keyboard, require_support
from pinfold.cli.options.terminal import AttachFlags, detach_pattern
from pinfold.cli.output.display import notify
from pinfold.cli.output.outcome import OWN_FAILURE
from pinfold.model.errors import PinfoldError, SandboxPausedError, UnavailableError
from pinfold.model.units import KIB
from pinfold.sdk.commands.results import CommandInterruptedError
from pinfold.sdk.records import Reason
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.terminals.terminal import Terminal

_USUAL_TERM = "xterm-256color"
_TERMINFO = ("/usr/share/terminfo", "/lib/terminfo", "/etc/terminfo")


def start_terminal(
    sandbox: Sandbox, argv: Sequence[str] | None, env: dict[str, str] | None = None, **options: Any
) -> Terminal:
    """Start a terminal of the local one's size and kind. `options` go to `Terminals.start`."""
    require_support()
    variables = {"TERM": _known_term(sandbox)}
    if colours := os.environ.get("COLORTERM"):
        variables["COLORTERM"] = colours
    size = local_size() or (80, 24)
    return sandbox.terminals.start(argv, size=size, env=variables | (env or {}), **options)


def _known_term(sandbox: Sandbox) -> str:
    """Return the local TERM if the sandbox has a description of it, and otherwise xterm's."""
    term = os.environ.get("TERM", "")
    if term != _USUAL_TERM and re.fullmatch(r"\w[\w.+-]{0,63}", term):
        for directory in _TERMINFO:
            if sandbox.files.exists(f"{directory}/{term[0]}/{term}"):
                return term
    return _USUAL_TERM


def attach_and_report(
    terminal: Terminal, flags: AttachFlags, way_back: str | None, *, stdin: bool = True
) -> int:
    """Attach to a terminal, say how that ended, and return the code to exit with.

    `way_back` is the command that attaches again. It is None if the sandbox ends with this process,
    and then there is no detach key either.
    """
    advice = f" `{way_back}` returns to it." if way_back else ""
    detach_key = flags.detach_key if way_back else "none"
    try:
        ending = _attach(terminal, clipboard=flags.clipboard, detach_key=detach_key, stdin=stdin)
    except UnavailableError as error:
        _fresh_line()
        raise UnavailableError(f"{error.message} The terminal may still run.{advice}") from error
    except SandboxPausedError as error:
        _fresh_line()
        raise SandboxPausedError(f"The sandbox is paused.{advice}") from error
    if ending.reason or (ending.detached and way_back):
        _fresh_line()
        notify(ending.reason.message if ending.reason else f"Detached.{advice}")
    return ending.code


def attach_command(sandbox: str, terminal: Terminal) -> str:
    """Return the `pinfold attach` command that leads back to a terminal."""
    own_name = terminal.info.name if terminal.info.raw["own"] else None
    return shlex.join(("pinfold", "attach", sandbox, own_name or terminal.id))


def _fresh_line() -> None:
    if os.isatty(2):
        os.write(2, b"\r\n\x1b[J")


_POLL_SECONDS = 0.05
_READ_BYTES = 16 * KIB
_QUEUED_READS = 1024
_SIGNAL_KEYS = {2: b"\x03", 3: b"\x1c"}
"""The keys to type for SIGINT and SIGQUIT, which arrive as signals unless the keyboard is raw."""
_END_OF_INPUT = b"\x04"


class _Ending(NamedTuple):
    """Says how an attachment ended: the program or its session did, or this client detached."""

    code: int
    """The program's exit code; 125 if the session ended; on detaching 0, or 128 plus a signal."""
    reason: Reason | None = None
    detached: bool = False


def _attach(terminal: Terminal, *, clipboard: bool, detach_key: str, stdin: bool) -> _Ending:
    """Relay until the program ends or the user leaves, then restore the local terminal.

    Call it from the main thread. It raises `UnavailableError` if the server stays out of reach.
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
                    return _Ending(128 + number, detached=True)
                relay.type(_SIGNAL_KEYS[number])
            if not relay.poll_keyboard():
                return _Ending(0 if relay.has_keyboard else 128 + signal.SIGHUP, detached=True)
    try:
        return _Ending(terminal.wait(), terminal.info.command.exit_reason)
    except CommandInterruptedError as error:
        return _Ending(OWN_FAILURE, error.command.exit_reason)


class _Relay:
    """Carries keys to a terminal, and its output back.

    Whatever may block has a thread, so that the detach key and signals always work.
    """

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
        self._outgoing: Queue[Callable[[], None] | None] = Queue()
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

    def poll_keyboard(self) -> bool:
        """Wait a moment for keys and a new size. Return False once the user has left."""
        listening = self.has_keyboard and self._outgoing.qsize() < _QUEUED_READS
        ready, _, _ = select.select([0] if listening else [], [], [], _POLL_SECONDS)
        if (size := local_size()) and size != self._size:
            self._size = size
            self._outgoing.put(partial(self._terminal.resize, *size))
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
            if not self._is_tty:  # Within a line, the first Ctrl-D only sends that line.
                self.type(_END_OF_INPUT * (1 if self._at_line_start else 2))
            return not self._is_tty
        self._at_line_start = data.endswith(b"\n")
        pressed = self._key.search(data) if self._key else None
        self.type(data[: pressed.start()] if pressed else data)
        return not pressed

    def type(self, data: bytes) -> None:
        self._outgoing.put(partial(self._terminal.write, data))

    def stop(self) -> None:
        """Stop relaying, after a moment in which the last keys can still go out."""
        self._outgoing.put(None)
        self._sender.join(0.5)
        self._stopped.set()

    def _send(self) -> None:
        while (send := self._outgoing.get()) and not self._stopped.is_set():
            with suppress(PinfoldError):  # The reading thread gets the same error, and reports it.
                send()

    def _show(self, display: Display) -> None:
        try:
            while not self._stopped.is_set() and (data := self._terminal.read()):
                display.show(data)
            self._outcome.put(None)
        except Exception as failure:
            self._outcome.put(failure)
