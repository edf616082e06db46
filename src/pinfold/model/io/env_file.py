"""Parses an `--env-file`. Values may be secrets, so no error quotes one.

Quotes work as in a shell. python-dotenv unescapes within single quotes, and `shlex` knows neither
`\\$` nor a value with spaces and no quotes, so each would change some values silently.
"""

import re
from collections.abc import Iterator

from pinfold.model.io.text_files import bad_line, read_text

_BLANK = r"[^\S\n]"
_SKIPPED = re.compile(r"(?:\s+|#.*)*+")
_START = re.compile(rf"(?P<export>export{_BLANK}+)?(?P<name>[^\s=#]*)(?P<equals>{_BLANK}*=)?")
_PIECE = r"""'[^']*'|"(?:[^"\\]|\\[\s\S])*+"|\\['"]"""
_QUOTED = re.compile(rf"""{_BLANK}*+(?=['"])(?P<value>(?:{_PIECE})*+)""")
_UNQUOTED = re.compile(rf"(?:(?!{_BLANK}#).)*+")
_END = re.compile(rf"{_BLANK}*+(?:#.*)?(?:\n|\Z)")
_ESCAPE = re.compile(r"\\([\s\S])")
_SHELL_ESCAPES = {"\\": "\\", '"': '"', "$": "$", "`": "`", "\n": ""}
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_MISREADINGS = {
    r"\A[\u2018-\u201e].*[\u2018-\u201e]\Z": "the value is in curly quotes; use straight ones, "
    "around them if they belong",
    r"\A\$'.*'\Z|\\ ": "a shell would unescape this value; put it in single quotes, as it is meant",
}


class _SyntaxError(Exception):
    """A line cannot be read. The caller adds the path and the line's number."""


def read_assignments(path: str) -> Iterator[tuple[int, str, str | None]]:
    """Yield each variable's line number, name and value. A name alone has the value None."""
    text, position, line = read_text(path), 0, 1
    while (start := _match(_SKIPPED, text, position).end()) < len(text):
        line += text.count("\n", position, start)
        try:
            name, value, position = _assignment(text, start)
        except _SyntaxError as error:
            raise bad_line(path, line, str(error)) from None
        yield line, name, value
        line += text.count("\n", start, position)


def _assignment(text: str, position: int) -> tuple[str, str | None, int]:
    """Read the assignment at `position`. Return its name, its value and where it ends."""
    found = start = _match(_START, text, position)
    if not start["equals"]:
        value = None
    elif quoted := _QUOTED.match(text, start.end()):
        found, value = quoted, "".join(map(_unquote, re.findall(_PIECE, quoted["value"])))
    else:
        found = _match(_UNQUOTED, text, start.end())
        value = found[0].strip()
        _require_plain(value, is_exported=bool(start["export"]))
    if not (end := _END.match(text, found.end())):
        raise _SyntaxError("expected KEY=VALUE, with any quote closed at its end")
    return start["name"], value, end.end()


def _unquote(piece: str) -> str:
    if piece[0] != '"':
        return piece[1:-1] if piece[0] == "'" else piece[1]
    inside = piece[1:-1]
    escaped = set(_ESCAPE.findall(inside)) - _SHELL_ESCAPES.keys()
    # As in "C:\new", or in "\d+\t", where some backslashes are plainly meant to stay.
    if escaped & _CONTROL_ESCAPES.keys() and (
        escaped - _CONTROL_ESCAPES.keys() or re.match(r"[A-Za-z]:\\[nrt]", inside)
    ):
        raise _SyntaxError(
            r"it is unclear whether \n, \r or \t is an escape here; use single quotes to keep "
            "every backslash, or double those that are to stay"
        )
    escapes = _SHELL_ESCAPES | _CONTROL_ESCAPES
    return _ESCAPE.sub(lambda found: escapes.get(found[1], found[0]), inside)


def _require_plain(value: str, *, is_exported: bool) -> None:
    """Refuse an unquoted value that was clearly not meant literally."""
    for pattern, cause in _MISREADINGS.items():
        if re.search(pattern, value):
            raise _SyntaxError(cause)
    if is_exported and re.search(r"\s[A-Za-z_]\w*=|;\Z", value):
        raise _SyntaxError("a shell would end this value early; quote it, or use a line for each")


def _match(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    """Match a pattern that also matches empty text, and so never fails."""
    found = pattern.match(text, position)
    assert found
    return found
