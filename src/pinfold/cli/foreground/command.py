"""Runs a command in a sandbox as if it were local, with this process's streams and signals."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from pinfold.cli.output import stdio
from pinfold.cli.output.display import notify
from pinfold.cli.output.outcome import BROKEN_PIPE
from pinfold.cli.output.stdio import ScreenedOutput
from pinfold.model.errors import PinfoldError
from pinfold.sdk.commands.command import SIGKILL, Command, Output
from pinfold.sdk.records import CommandInfo

GRACE_SECONDS = 5.0
"""How long a command gets to end by itself once this process is told to terminate."""
KILL_PRESSES = 3
KILL_PRESSES_SECONDS = 5.0
"""The time within which KILL_PRESSES presses of Ctrl-C kill the command."""

_POLL_SECONDS = 0.25
_LINUX_NUMBERS = {"SIGHUP": 1, "SIGINT": 2, "SIGQUIT": 3, "SIGTERM": 15}
_TERMINATING = (_LINUX_NUMBERS["SIGHUP"], _LINUX_NUMBERS["SIGTERM"])

Event = int | Command | CommandInfo | Exception
"""An event is a caught signal, the started command, its end, or a failure to relay output."""


@contextmanager
def catching_signals() -> Iterator[SimpleQueue[Event]]:
    """Queue the signals that would end this process, so that none cuts set-up or clean-up short.

    Pressing Ctrl-C repeatedly still raises `KeyboardInterrupt`.
    """
    events: SimpleQueue[Event] = SimpleQueue()
    presses: list[float] = []

    def catch(number: int, frame: object) -> None:
        if number == signal.SIGINT:
            now = time.monotonic()
            presses[:] = [*(each for each in presses if now - each < KILL_PRESSES_SECONDS), now]
            if len(presses) == KILL_PRESSES:
                presses.clear()
                raise KeyboardInterrupt
            if len(presses) == KILL_PRESSES - 1:
                with suppress(OSError):
                    stdio.write("stderr", b"\npinfold: Press Ctrl-C again to kill the command.\n")
        events.put(_LINUX_NUMBERS[signal.Signals(number).name])

    numbers = [getattr(signal, name) for name in _LINUX_NUMBERS if hasattr(signal, name)]
    # What the caller ignores, as `nohup` does SIGHUP, stays ignored.
    previous = {
        number: signal.signal(number, catch)
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield events
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_in_foreground(
    stream: AbstractContextManager[Output], events: SimpleQueue[Event], *, clipboard: bool
) -> int:
    """Run the command of `stream` until it exits or is killed, and return the code to exit with.

    Output is relayed by a thread, so that a reader that has stalled cannot hold up a signal.
    """
    if code := signalled(events):
        return code
    _in_background(lambda: _relay(stream, events, ScreenedOutput(clipboard=clipboard)))
    command: Command | None = None
    unsent: list[int] = []
    give_up: tuple[float, int] | None = None
    try:
        while give_up is None or time.monotonic() < give_up[0]:
            match _next(events):
                case int(number):
                    unsent.append(number)
                    if number in _TERMINATING and give_up is None:
                        give_up = time.monotonic() + GRACE_SECONDS, 128 + number
                case Command() as started:
                    command = started
                case CommandInfo() as ended:
                    return _report(ended)
                case BrokenPipeError():
                    return BROKEN_PIPE
                case Exception() as failure:
                    raise failure
            while command and unsent:
                _in_background(partial(_forward, command, unsent.pop(0)))
    except KeyboardInterrupt:
        give_up = 0, 128 + signal.SIGINT
    if command:
        command.kill(SIGKILL, scope="all")
    return give_up[1]


def signalled(events: SimpleQueue[Event]) -> int | None:
    """Return the code to exit with if a signal came before the command was started."""
    with suppress(Empty):
        if isinstance(early := events.get_nowait(), int):
            return 128 + early
    return None


def _next(events: SimpleQueue[Event]) -> Event | None:
    # Poll: handlers run only in this thread, which a signal sent to another thread does not wake.
    with suppress(Empty):
        return events.get(timeout=_POLL_SECONDS)
    return None


def _relay(
    stream: AbstractContextManager[Output], events: SimpleQueue[Event], screened: ScreenedOutput
) -> None:
    try:
        with stream as output:
            events.put(output.command)
            for chunk in output:
                screened.write(chunk.stream, chunk.data)
        events.put(output.command.info)
    except Exception as failure:
        events.put(failure)


def _forward(command: Command, number: int) -> None:
    try:
        command.kill(number)
    except PinfoldError as error:
        notify(f"Could not pass on signal {number}: {error.message}")


def _report(ended: CommandInfo) -> int:
    if ended.exit_reason:
        notify(ended.exit_reason.message)
    assert ended.exit_code is not None
    return ended.exit_code


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()
