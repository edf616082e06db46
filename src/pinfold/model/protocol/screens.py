"""Defines the terminal sizes, login shell and modes that the server and its clients agree on."""

MAX_COLS = 1000
MAX_ROWS = 500

LOGIN_SHELL = (
    "/bin/sh",
    "-c",
    'while IFS=: read -r n _ _ _ _ _ s; do [ "$n" = "$USER" ] && break; done </etc/passwd; '
    "case $s in */nologin|*/false) s=;; esac; "
    '[ -x "$s" ] || s=/bin/sh; SHELL=$s exec "$s" -l',
)

MODES_ON = (7, 25)
"""Private modes that a terminal starts with: wrapping, and a visible cursor."""
MODES_OFF = (1, 5, 6, 9, 45, 69, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 1016, 2004, 2031, 2048)
"""Private modes that programs turn on: cursor keys, margins, mouse, focus, paste and reports."""
ALTERNATE_SCREENS = (1049, 1047, 47)

PLAIN_KEYS = "\x1b>\x1b[>4m\x1b[<99u\x1b[=0;1u"
"""This ends the application keypad, modifyOtherKeys and kitty's protocol on the current screen."""

PLAIN_MODES = "".join(
    (
        "\x1b[?2026l\x1b]8;;\x1b\\\x1b7\x1b[r",
        *(f"\x1b[?{mode}l" for mode in MODES_OFF),
        PLAIN_KEYS,
        # The resets above may move the cursor. Restoring it may restore modes, so set those after.
        "\x1b8",
        *(f"\x1b[?{mode}h" for mode in MODES_ON),
        "\x1b[4l\x1b[20l\x1b[0 q\x1b[0m\x1b(B\x1b)B\x0f",
    )
)
"""This sequence undoes the modes that a program set, and leaves the text and the cursor alone."""
