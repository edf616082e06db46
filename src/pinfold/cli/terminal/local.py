"""The terminal that this process runs in: taken over, and put back as it was."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pinfold.cli import stdio
from pinfold.cli.terminal.screening import Screener
from pinfold.model.errors import InvalidRequestError
from pinfold.model.screens import ALTERNATE_SCREENS, MAX_COLS, MAX_ROWS, PLAIN_KEYS, PLAIN_MODES

_SWITCH = re.compile(
    rb"\x1b\[\?(?:\d+;)*(%b)(?:;\d+)*([hl])" % "|".join(map(str, ALTERNATE_SCREENS)).encode()
)
_TAIL_BYTES = 64
_STALL_SECONDS = 2.0


def local_size() -> tuple[int, int] | None:
    for descriptor in (1, 0, 2):
        with suppress(OSError):
            cols, rows = os.get_terminal_size(descriptor)
            if cols and rows:
                return min(cols, MAX_COLS), min(rows, MAX_ROWS)
    return None


def require_support() -> None:
    if sys.platform == "win32":
        raise InvalidRequestError(
            "Terminals need Linux or macOS on this side. On Windows, use WSL."
        )


@contextmanager
def raw_keyboard() -> Iterator[None]:
    """Every key, Ctrl-C included, arrives as it is pressed."""
    if sys.platform == "win32" or not os.isatty(0):
        yield
        return
    import termios
    import tty

    saved = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        with suppress(termios.error):  # It may have hung up.
            termios.tcsetattr(0, termios.TCSANOW, saved)


class Display:
    """Standard output. One thread may `show` while another restores."""

    def __init__(self, *, clipboard: bool) -> None:
        self._screener = Screener(clipboard=clipboard)
        self._turn = threading.Lock()
        self._restored = False
        self._alternate: bytes | None = None
        self._tail = b""

    def show(self, data: bytes) -> None:
        data = self._screener.feed(data)
        with self._turn:
            if self._restored:
                return
            seen = self._tail + data
            for mode, action in _SWITCH.findall(seen):
                self._alternate = mode if action == b"h" else None
            self._tail = seen[-_TAIL_BYTES:]
            stdio.write("stdout", data)

    def restore(self) -> None:
        """A terminal that has stopped reading is given up on."""
        self._restored = True
        if os.isatty(1):
            resetting = threading.Thread(target=self._reset, daemon=True)
            resetting.start()
            resetting.join(_STALL_SECONDS)

    def _reset(self) -> None:
        with self._turn, suppress(OSError):
            # Only if it is on: leaving moves the cursor to where it was last saved.
            leave = self._alternate and PLAIN_KEYS.encode() + b"\x1b[?%bl" % self._alternate
            stdio.write("stdout", (leave or b"") + PLAIN_MODES.encode())
