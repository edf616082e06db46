"""This module makes the bytes that bring a real terminal to an emulator's state.

The bytes are generated from the state, not copied from the output, so no terminal query repeats.
"""

import itertools
import re

from pinfold.host.screens.emulator import CANCEL, Cell, Emulator, Row
from pinfold.model.protocol.screens import (
    ALTERNATE_SCREENS,
    MODES_OFF,
    MODES_ON,
    PLAIN_KEYS,
    PLAIN_MODES,
)

_BLANK = Cell(" ", "")
_ORIGIN_MODE = 6
_MAX_TITLE = 256
_REGION = re.compile(r"\x1b\[(\d+);\d+r")
_MARGINS = re.compile(r"\x1b\[(\d+);\d+s")
_KEYS_AND_CHARSETS = re.compile(r"\x1b\[>4;\dm|\x1b[()*+][0AB]|\x0e")
# The cursor is saved first, since leaving the alternate screen restores it even if that is off.
_PRELUDE = f"\x1b7{PLAIN_KEYS}\x1b[?1049l\x1b8{PLAIN_MODES}\r\x1b[J"


def paint(emulator: Emulator) -> bytes:
    """Return bytes that redraw the screen from the cursor down. Discard the emulator afterwards."""
    unfinished = emulator.unfinished() or b""
    rows = list(emulator.rows(scrollback=True))
    drawn, settings = _draw(rows), _settings(emulator, rows)
    alternate = emulator.on_alternate_screen
    emulator.feed(CANCEL)
    drawn += _saved_cursor(emulator)
    if alternate:
        mode = next((each for each in ALTERNATE_SCREENS if emulator.mode(each)), 1049)
        emulator.feed(f"\x1b[?{mode}l".encode())
        beneath = _draw(list(emulator.rows(scrollback=True))) + _keyboard(emulator)
        drawn = f"{beneath}{_cursor(emulator)}\x1b[?{mode}h\x1b[0m\x1b[H\x1b[J{drawn}"
    return f"{_PRELUDE}{drawn}{settings}".encode() + unfinished


def _draw(rows: list[Row]) -> str:
    """Draw rows. Lines that wrapped are left to wrap again, so that they reflow and copy as one."""
    parts = []
    continues = False
    for index, (cells, wraps) in enumerate(rows):
        last = index == len(rows) - 1
        # A wide character that did not fit may have been erased since, and then forces no wrap.
        wraps = wraps and not last and not _ends_short(cells, rows[index + 1].cells)
        end = len(cells)
        while not wraps and end > continues and cells[end - 1] == _BLANK:
            end -= 1
        parts.append(_styled(cells[:end]))
        if continues and end < len(cells):
            parts.append("\x1b[K")  # A wrap fills the new line with the pen's background.
        if not (wraps or last):
            parts.append("\r\n")
        continues = wraps
    return "".join(parts)


def _ends_short(cells: list[Cell], following: list[Cell]) -> bool:
    gap = len(cells) > 1 and not cells[-1].text and cells[-2].text.isascii()
    return gap and bool(following[1].text)


def _styled(cells: list[Cell]) -> str:
    runs = itertools.groupby((cell for cell in cells if cell.text), key=lambda cell: cell.style)
    texts = ((style, "".join(cell.text for cell in run)) for style, run in runs)
    return "".join(f"\x1b[0{style}m{text}\x1b[0m" if style else text for style, text in texts)


def _settings(emulator: Emulator, rows: list[Row]) -> str:
    """Restore the modes, margins and cursor, in an order in which none disturbs another."""
    described = emulator.settings()
    region, margins = _REGION.search(described), _MARGINS.search(described)
    parts = [f"\x1b[?{mode}h" for mode in MODES_OFF if emulator.mode(mode)]
    parts += [found[0] for found in (region, margins) if found]
    top, left = (
        int(found[1]) - 1 if found and emulator.mode(_ORIGIN_MODE) else 0
        for found in (region, margins)
    )
    x, y = emulator.cursor
    if emulator.wrap_is_pending:  # Only printing in the last column brings that about.
        cells = rows[y - emulator.height].cells
        x -= bool(x and not cells[x].text)
        parts += [_move(x - left, y - top), _styled([cells[x]])]
    else:
        parts.append(_move(x - left, y - top))
    parts += [f"\x1b[0{emulator.pen}m", _keyboard(emulator), *_KEYS_AND_CHARSETS.findall(described)]
    parts += [f"\x1b[?{mode}l" for mode in MODES_ON if not emulator.mode(mode)]
    parts += [f"\x1b[{mode}h" for mode in (4, 20) if emulator.mode(mode, ansi=True)]
    if emulator.mode(66):
        parts.append("\x1b=")
    if shape := emulator.cursor_shape:
        parts.append(f"\x1b[{shape} q")
    if title := "".join(filter(str.isprintable, emulator.title[:_MAX_TITLE])):
        parts.append(f"\x1b]2;{title}\x1b\\")
    return "".join(parts)


def _saved_cursor(emulator: Emulator) -> str:
    emulator.feed(b"\x1b8")
    return f"{_cursor(emulator)}\x1b7\x1b[0m"


def _cursor(emulator: Emulator) -> str:
    return f"{_move(*emulator.cursor)}\x1b[0{emulator.pen}m"


def _keyboard(emulator: Emulator) -> str:
    # The flags are pushed rather than set, since the program will pop them.
    return f"\x1b[>{emulator.keyboard_flags}u" if emulator.keyboard_flags else ""


def _move(x: int, y: int) -> str:
    return f"\x1b[{max(y, 0) + 1};{max(x, 0) + 1}H"
