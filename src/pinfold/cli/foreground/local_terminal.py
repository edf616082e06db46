"""Takes over the terminal that this process runs in, and puts it back as it was."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pinfold.cli.output import stdio
from pinfold.cli.output.screening import Screener
from pinfold.model.errors import InvalidRequestError
from pinfold.model.protocol.screens import (
    ALTERNATE_SCREENS,
    MAX_COLS,
    MAX_ROWS,
    PLAIN_KEYS,
    PLAIN_MODES,
)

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
    """Have every key, Ctrl-C included, arrive on stdin as it is pressed."""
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
    """Shows a terminal's output, and later undoes the modes that it set.

    One thread may call `show` while another calls `restore`.
    """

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
        """Reset the terminal's modes, but give up on a terminal that has stopped reading."""
        self._restored = True
        if os.isatty(1):
            resetting = threading.Thread(target=self._reset, daemon=True)
            resetting.start()
            resetting.join(_STALL_SECONDS)

    def _reset(self) -> None:
        with self._turn, suppress(OSError):
            # Leave the alternate screen only if it is on, since leaving also moves the cursor.
            leave = self._alternate and PLAIN_KEYS.encode() + b"\x1b[?%bl" % self._alternate
            stdio.write("stdout", (leave or b"") + PLAIN_MODES.encode())
