"""Keeps a sandbox's output from reaching the clipboard or the files of whoever watches it.

Programs do that with control strings (OSC, DCS, APC and their kin), and terminals keep inventing
more. So each string is held until it is whole, and passes only if it is known to be harmless.
Terminals disagree about malformed ones, so nothing else that could open a string is let through.
"""

import codecs
import re

from pinfold.model.units import MIB

MAX_STRING_BYTES = 8 * MIB

_C1_OPENERS = "\x90\x98\x9d\x9e\x9f\udc90\udc98\udc9d\udc9e\udc9f"
_OPENERS = "]P_^X"
_SUSPECT = re.compile(f"\x1b(?:[{re.escape(_OPENERS)}]|(?![ -~]))|[{_C1_OPENERS}]")
_END = re.compile("[\x07\x18\x1a\x1b\x9c\udc9c]")
_TEXT = "[^\x00-\x1f\x7f-\x9f\udc80-\udc9f]*"
_HARMLESS = re.compile(
    "|".join(
        (
            # Titles, colours, links, the directory, the pointer, prompt marks and notifications.
            rf"\](?:[0-24578]|1[0-9]|2[12]|66|99|10[45]|11[0-9]|133|633|777;notify)(?:;{_TEXT})?",
            rf"\]9;(?:4(?:;[0-9]*)*|(?![0-9]+(?:;|$)){_TEXT})",
            # Questions about capabilities and settings, and sixel pictures.
            r"P[0-9;]*[+$]?q[ -~\r\n]*",
            # kitty's pictures, unless they name a file to read.
            r"_G(?:(?:t=d|[A-Za-su-z]=[-\w]+),?)*+(?:;[A-Za-z0-9+/=]*)?",
        )
    ),
    re.ASCII,
)
_COPY = re.compile(r"\](?:52;[cpqs0-7]*;|1337;Copy=:)[A-Za-z0-9+/=]*")


class Screener:
    """Removes unsafe control strings from output, which may arrive in pieces of any size.

    With `clipboard`, the output may write the clipboard. It may never read it.
    """

    def __init__(self, *, clipboard: bool = False) -> None:
        self._clipboard = clipboard
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._held = ""
        """An escape whose meaning depends on what comes next."""
        self._string: list[str] | None = None
        self._string_length = 0

    def feed(self, data: bytes) -> bytes:
        text, self._held = self._held + self._decoder.decode(data), ""
        if text.endswith("\x1b"):
            text, self._held = text[:-1], "\x1b"
        passed, position = [], 0
        while position < len(text):
            found = (_SUSPECT if self._string is None else _END).search(text, position)
            before = text[position : found.start() if found else None]
            position = found.end() if found else len(text)
            if self._string is None:
                passed += [before, self._begin(found[0]) if found else ""]
                continue
            self._string_length += len(before)
            if self._string_length <= MAX_STRING_BYTES:
                self._string.append(before)
            if found and text.startswith("\x1b\\", found.start()):
                position += 1
                passed.append(self._finish("\x1b\\"))
            elif found:
                position -= found[0] == "\x1b"  # This escape begins the next sequence.
                passed.append(self._finish(found[0]))
        return "".join(passed).encode(errors="surrogateescape")

    def _begin(self, suspect: str) -> str:
        if len(suspect) == 2:
            self._string, self._string_length = [suspect[1]], 0
            return ""
        return "" if suspect == "\x1b" else "\ufffd"

    def _finish(self, terminator: str) -> str:
        string, self._string = "".join(self._string or ()), None
        # To a terminal, a bell ends only an OSC.
        whole = terminator == "\x1b\\" or (terminator == "\x07" and string[0] == "]")
        if not whole or self._string_length > MAX_STRING_BYTES:
            return ""
        allowed = _HARMLESS.fullmatch(string) or (self._clipboard and _COPY.fullmatch(string))
        return f"\x1b{string}{terminator}" if allowed else ""
