"""A restored screen, beside tmux's own rendering of the same bytes."""

import random
import re

import pytest

from pinfold.host.screens.emulator import Emulator
from pinfold.host.screens.painting import paint
from tests.support.tmux import MODES, settles

COLS, ROWS = 40, 12
WORDS = ["plain ", "żółć ", "a much longer run of words that has to wrap somewhere ", "\r\n", "\t"]
PENS = ["0", "1", "3", "4", "7", "31", "92", "44", "38;5;200", "48;2;1;2;3", "39;49"]
SWITCHES = ["?1h", "?1l", "?25l", "?25h", "?1002h", "?1006h", "?2004h"]


def scribble(chance, count):
    def piece():
        row, col = chance.randint(1, ROWS), chance.randint(1, COLS)
        return chance.choice(
            [
                *chance.choices(WORDS, k=4),
                "\r\n",
                f"\x1b[{chance.choice(PENS)}m",
                f"\x1b[{row};{col}H",
                # Terminals differ on what these do while a wrap is pending.
                f"\x1b[{col}G\x1b[{chance.choice(['K', '1K', '2X', '2P', 'S'])}",
                f"\x1b[{chance.choice(SWITCHES)}",
            ]
        )

    return "".join(piece() for _ in range(count))


def story(seed):
    chance = random.Random(seed)
    text = "\x1b[H\x1b[J" + scribble(chance, 120) + "\x1b[5G"
    if seed % 2:
        text += "\x1b[?1049h\x1b=\x1b[H" + scribble(chance, 60)
    return (text + f"\x1b[3;9r\x1b[{seed % ROWS + 1}H\x1b[2K日本語 e\u0301").encode()


def cells(window):
    """Each visible character with the attributes in force, however tmux spells their changes."""
    emulator = Emulator(COLS, ROWS)
    emulator.feed(window.text("-e", "-N").replace("\n", "\r\n").encode())
    rows = emulator.rows(scrollback=False)
    return [[(x, c) for x, c in enumerate(row.cells) if c.text.strip()] for row in rows]


def rendered(tmux, path, data):
    path.write_bytes(data + b"\x1b]2;drawn\a")
    window = tmux.open(f"stty raw -echo; cat {path}; exec cat", (COLS, ROWS))
    settles(lambda: window.state("pane_title"), {"pane_title": "drawn"})
    return window.text(), cells(window), window.state(f"{MODES} cursor_x cursor_y")


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 100), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_painted_screen_is_the_one_that_tmux_draws(tmux, tmp_path, seeds):
    for seed in seeds:
        data, emulator = story(seed), Emulator(COLS, ROWS)
        cut = random.Random(seed).randrange(len(data))
        emulator.feed(data[:cut])
        resumed = Emulator(COLS, ROWS)
        resumed.restore(emulator.state())
        resumed.feed(data[cut:])
        painted = paint(resumed)
        for sequel in (b"", b"\x1b[r\x1b[?1049lmore" if seed % 2 else b"\r\nmore"):
            theirs = rendered(tmux, tmp_path / "raw", data + sequel)
            assert rendered(tmux, tmp_path / "painted", painted + sequel) == theirs, seed


def repainted(data):
    first, second = Emulator(COLS, ROWS), Emulator(COLS, ROWS)
    first.feed(data)
    second.feed(painted := paint(first))
    return painted, second


@pytest.mark.parametrize("cut", range(1, 12))
def test_output_may_stop_anywhere(cut):
    data = "\x1b[31m日本".encode() + b"!"
    _, second = repainted(b"x" * COLS + data[:cut])
    second.feed(data[cut:])
    assert second.text() == "x" * COLS + "\n日本!"
    assert second.pen == ";31"


def test_modes_title_backgrounds_and_scrollback_come_back():
    lines = b"".join(b"%d\r\n" % number for number in range(300))
    modes = b"\x1b[?1004h\x1b[?2004h\x1b[>5u\x1b[>4;2m\x1b]0;my title\a\x1b[6 q\x1b[44m\x1b[K"
    painted, second = repainted(lines + modes)
    assert lines in painted
    assert all(map(second.mode, (1004, 2004)))
    assert (second.keyboard_flags, second.title, second.cursor_shape) == (5, "my title", 6)
    assert "\x1b[>4;2m" in second.settings()
    assert {cell.style for cell in [*second.rows(scrollback=False)][-1].cells} == {";44"}


def test_no_query_is_asked_again():
    painted, _ = repainted(b"a\x1b[6n\x1b[c\x1b[>q\x1b[?u\x1b]11;?\a\x1bP+q544e\x1b\\\x05b")
    assert b"ab" in painted
    assert not re.search(rb"6n|\[c|>q|\?u|;\?|\+q|\x05", painted)
