"""The one spelling of a path that is both matched and sent."""

import re
import string
import unicodedata
from urllib.parse import unquote_to_bytes

_UNRESERVED = frozenset((string.ascii_letters + string.digits + "-._~").encode())
_ESCAPE = re.compile(rb"%([0-9A-Fa-f]{2})")
_BROKEN_ESCAPE = re.compile(rb"%(?![0-9A-Fa-f]{2})")
_DISPUTED = re.compile(
    r"""
      [\x00-\x1f\x7f?\#]     # ends the path early in a server that decodes before it splits
    | [\\;]                  # a separator on Windows; a parameter that Java servers cut off
    | %(?:[0-9A-Fa-f]{2}|u)  # changes again if decoded twice
    | //                     # merged by some servers only
    """,
    re.VERBOSE,
)
_DOTS = re.compile(r"/[. ]+(?:/|\Z)")


def normalise(path: bytes) -> bytes | None:
    """RFC 3986's normal form, or None if servers would disagree on what the path names."""
    if not path.startswith(b"/") or _BROKEN_ESCAPE.search(path):
        return None
    path = _ESCAPE.sub(_normal_escape, path)
    if _disputed(path, _DISPUTED):
        return None
    path = _remove_dot_segments(path)
    # Any dots that remain hide behind an escaped slash, a space or a look-alike character.
    return None if _disputed(path, _DOTS) else path


def _normal_escape(escape: re.Match[bytes]) -> bytes:
    byte = int(escape[1], 16)
    return bytes([byte]) if byte in _UNRESERVED else escape[0].upper()


def _disputed(path: bytes, pattern: re.Pattern[str]) -> bool:
    try:
        text = unquote_to_bytes(path).decode()
    except UnicodeDecodeError:  # Such as the overlong %C0%AE, which lax decoders read as a dot.
        return True
    return bool(pattern.search(text) or pattern.search(unicodedata.normalize("NFKC", text)))


def _remove_dot_segments(path: bytes) -> bytes:
    segments = path.split(b"/")[1:]
    kept: list[bytes] = []
    for segment in segments:
        if segment == b"..":
            del kept[-1:]
        elif segment != b".":
            kept.append(segment)
    if segments[-1] in (b".", b".."):
        kept.append(b"")
    return b"/" + b"/".join(kept)
