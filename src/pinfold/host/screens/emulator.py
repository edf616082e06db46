"""This module wraps Ghostty's terminal emulator. All use of its C interface is here."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pyghostty import Terminal, ffi, lib  # type: ignore[import-untyped]
from pyghostty.core import check, init_sized  # type: ignore[import-untyped]

from pinfold.model.units import KIB, MIB

SCROLLBACK_LINES = 1000
CANCEL = b"\x18"
_MAX_CLUSTER = 32
_OPTIONS = {
    lib.GHOSTTY_TERMINAL_OPT_SCROLLBACK_MAX_LINES: SCROLLBACK_LINES,
    lib.GHOSTTY_TERMINAL_OPT_SCROLLBACK_MAX_BYTES: 16 * MIB,
    lib.GHOSTTY_TERMINAL_OPT_CONTINUATION_MAX_BYTES: 64 * KIB,
    lib.GHOSTTY_TERMINAL_OPT_KITTY_IMAGE_STORAGE_LIMIT: 0,
}
_ATTRIBUTES = {
    "bold": 1,
    "faint": 2,
    "italic": 3,
    "blink": 5,
    "inverse": 7,
    "invisible": 8,
    "strikethrough": 9,
    "overline": 53,
}
_CURSOR_SHAPES = {
    lib.GHOSTTY_RENDER_STATE_CURSOR_VISUAL_STYLE_UNDERLINE: 4,
    lib.GHOSTTY_RENDER_STATE_CURSOR_VISUAL_STYLE_BAR: 6,
}
_SPACERS = (lib.GHOSTTY_CELL_WIDE_SPACER_HEAD, lib.GHOSTTY_CELL_WIDE_SPACER_TAIL)


class Cell(NamedTuple):
    """A cell is one character position on the screen, with its text and style."""

    text: str
    """The text, which is empty where a wide character covers the cell or did not fit in it."""
    style: str
    """SGR parameters, each after a semicolon."""


class Row(NamedTuple):
    """A row is one line of the screen, and says whether its text wraps onto the next."""

    cells: list[Cell]
    wraps: bool


class Emulator:
    """Emulates a terminal in memory, which is fed output and can then be asked about its screen."""

    def __init__(self, cols: int, rows: int) -> None:
        self._terminal = Terminal(cols, rows)
        self._handle = self._terminal._t
        self._configure()

    def feed(self, data: bytes) -> None:
        self._terminal.feed(data)

    def resize(self, cols: int, rows: int) -> None:
        self._terminal.resize(cols, rows)

    def state(self) -> bytes:
        if self.unfinished() is None:
            self.feed(CANCEL)
        return _filled(lib.ghostty_snapshot_encode_buf, self._handle[0]) or b""

    def restore(self, state: bytes) -> None:
        """Load a saved state. If this version cannot read it, the screen stays blank."""
        decoder, restored = ffi.new("GhosttySnapshotDecoder*"), ffi.new("GhosttyTerminal*")
        check(lib.ghostty_snapshot_decoder_new_buf(ffi.NULL, decoder, state, len(state)), "decode")
        retain = lib.GHOSTTY_SNAPSHOT_DECODER_OPT_RETAIN_CONTINUATION
        lib.ghostty_snapshot_decoder_set(decoder[0], retain, ffi.new("bool*", True))
        if not lib.ghostty_snapshot_decoder_decode(decoder[0], restored):
            self._handle[0] = restored[0]
            self._configure()

    def unfinished(self) -> bytes | None:
        """Return the incomplete sequence that the output ends in, or None if it is too long."""
        return _filled(lib.ghostty_terminal_continuation_buf, self._handle[0])

    def text(self) -> str:
        lines = ("".join(cell.text for cell in row.cells) for row in self.rows(scrollback=False))
        return "\n".join(line.rstrip(" ") for line in lines).rstrip("\n")

    def mode(self, number: int, *, ansi: bool = False) -> bool:
        return bool(self._terminal.mode(number, ansi))

    @property
    def height(self) -> int:
        return self._get("rows", "uint16_t")

    @property
    def cursor(self) -> tuple[int, int]:
        return self._get("cursor_x", "uint16_t"), self._get("cursor_y", "uint16_t")

    @property
    def wrap_is_pending(self) -> bool:
        return bool(self._get("cursor_pending_wrap", "bool"))

    @property
    def on_alternate_screen(self) -> bool:
        return bool(self._get("active_screen", "int"))

    @property
    def keyboard_flags(self) -> int:
        return self._get("kitty_keyboard_flags", "uint8_t")

    @property
    def pen(self) -> str:
        style = init_sized("GhosttyStyle")
        lib.ghostty_terminal_get(self._handle[0], lib.GHOSTTY_TERMINAL_DATA_CURSOR_STYLE, style)
        return _parameters(style)

    @property
    def title(self) -> str:
        found = ffi.new("GhosttyString*")
        lib.ghostty_terminal_get(self._handle[0], lib.GHOSTTY_TERMINAL_DATA_TITLE, found)
        return bytes(ffi.buffer(found.ptr, found.len)).decode(errors="replace") if found.len else ""

    @property
    def cursor_shape(self) -> int:
        """Return the cursor's shape as DECSCUSR numbers it. A block counts as the default."""
        state, shape = ffi.new("GhosttyRenderState*"), ffi.new("int*")
        check(lib.ghostty_render_state_new(ffi.NULL, state), "render")
        check(lib.ghostty_render_state_update(state[0], self._handle[0]), "render")
        key = lib.GHOSTTY_RENDER_STATE_DATA_CURSOR_VISUAL_STYLE
        lib.ghostty_render_state_get(state[0], key, shape)
        return _CURSOR_SHAPES[shape[0]] - self.mode(12) if shape[0] in _CURSOR_SHAPES else 0

    def settings(self) -> str:
        """Return the library's own redraw, our only source of margins, key modes and charsets.

        It loses colours and blank rows, so it cannot be used to draw the text.
        """
        options, formatter = (
            init_sized("GhosttyFormatterTerminalOptions"),
            ffi.new("GhosttyFormatter*"),
        )
        options.emit = lib.GHOSTTY_FORMATTER_FORMAT_VT
        options.extra.scrolling_region = options.extra.keyboard = True
        options.extra.screen.charsets = True
        new = lib.ghostty_formatter_terminal_new
        check(new(ffi.NULL, formatter, self._handle[0], options[0]), "format")
        drawn = _filled(lib.ghostty_formatter_format_buf, formatter[0]) or b""
        return drawn.decode(errors="replace")

    def rows(self, *, scrollback: bool) -> Iterator[Row]:
        cols, height = self._terminal.size
        total = self._get("total_rows", "size_t")
        first = max(0, total - height - (SCROLLBACK_LINES if scrollback else 0))
        raw, row, wraps = ffi.new("GhosttyCell*"), ffi.new("GhosttyRow*"), ffi.new("bool*")
        # A cell names its style by a number that holds only within its page.
        pages: dict[Any, dict[int, Cell]] = {}
        for y in range(first, total):
            place = self._terminal.ref(0, y, "screen")
            known, cells = pages.setdefault(place.node, {}), []
            for x in range(cols):
                place.x = x
                lib.ghostty_grid_ref_cell(place, raw)
                if (cell := known.get(raw[0])) is None:
                    kind = _of_cell(raw[0], lib.GHOSTTY_CELL_DATA_CONTENT_TAG, "int*")
                    cell = _cell(place, raw[0], kind)
                    if kind != lib.GHOSTTY_CELL_CONTENT_CODEPOINT_GRAPHEME:
                        known[raw[0]] = cell
                cells.append(cell)
            lib.ghostty_grid_ref_row(place, row)
            lib.ghostty_row_get(row[0], lib.GHOSTTY_ROW_DATA_WRAP, wraps)
            yield Row(cells, wraps[0])

    def _get(self, key: str, kind: str) -> int:
        return int(self._terminal.get(key, kind))

    def _configure(self) -> None:
        for option, value in _OPTIONS.items():
            lib.ghostty_terminal_set(self._handle[0], option, ffi.new("size_t*", value))


def _filled(function: Callable[..., int], subject: Any) -> bytes | None:
    """Call a C function that fills a buffer: once for the size, and then for the bytes."""
    size = ffi.new("size_t*")
    function(subject, ffi.NULL, 0, size)
    buffer = ffi.new("uint8_t[]", size[0] + 1)
    failed = function(subject, buffer, len(buffer), size)
    return None if failed else bytes(ffi.buffer(buffer, size[0]))


def _of_cell(raw: int, key: int, pointer: str) -> Any:
    found = ffi.new(pointer)
    lib.ghostty_cell_get(raw, key, found)
    return found[0]


def _cell(place: Any, raw: int, kind: int) -> Cell:
    if _of_cell(raw, lib.GHOSTTY_CELL_DATA_WIDE, "int*") in _SPACERS:
        return Cell("", "")
    if kind == lib.GHOSTTY_CELL_CONTENT_BG_COLOR_PALETTE:
        return Cell(
            " ", _indexed(40, _of_cell(raw, lib.GHOSTTY_CELL_DATA_COLOR_PALETTE, "uint8_t*"))
        )
    if kind == lib.GHOSTTY_CELL_CONTENT_BG_COLOR_RGB:
        colour = _of_cell(raw, lib.GHOSTTY_CELL_DATA_COLOR_RGB, "GhosttyColorRgb*")
        return Cell(" ", _direct(40, colour))
    points, count = ffi.new("uint32_t[]", _MAX_CLUSTER), ffi.new("size_t*")
    if lib.ghostty_grid_ref_graphemes(place, points, _MAX_CLUSTER, count):
        points[0], count[0] = _of_cell(raw, lib.GHOSTTY_CELL_DATA_CODEPOINT, "uint32_t*"), 1
    style = init_sized("GhosttyStyle")
    lib.ghostty_grid_ref_style(place, style)
    shown = (chr(p) for p in points[0 : count[0]] if p >= 0xA0 or 0x20 <= p < 0x7F)
    return Cell("".join(shown) or " ", _parameters(style))


def _parameters(style: Any) -> str:
    found = [f";{code}" for name, code in _ATTRIBUTES.items() if getattr(style, name)]
    if style.underline:
        found.append(";4" if style.underline == 1 else f";4:{style.underline}")
    for base, colour in ((30, style.fg_color), (40, style.bg_color), (50, style.underline_color)):
        if colour.tag == lib.GHOSTTY_STYLE_COLOR_PALETTE:
            found.append(_indexed(base, colour.value.palette))
        elif colour.tag == lib.GHOSTTY_STYLE_COLOR_RGB:
            found.append(_direct(base, colour.value.rgb))
    return "".join(found)


def _indexed(base: int, index: int) -> str:
    if index >= 16 or base == 50:
        return f";{base + 8};5;{index}"
    return f";{base + index}" if index < 8 else f";{base + 52 + index}"


def _direct(base: int, colour: Any) -> str:
    return f";{base + 8};2;{colour.r};{colour.g};{colour.b}"
