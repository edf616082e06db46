"""Parses and formats durations and sizes as people type and read them."""

import re
import time

from pinfold.model.errors import InvalidRequestError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
TIB = 1 << 40

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS

_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{1,9})?)"
_DURATION_UNITS = {"d": DAY_MS, "h": HOUR_MS, "m": MINUTE_MS, "s": SECOND_MS, "ms": 1}
_DURATION_PART = rf"{_NUMBER} ?(ms|[dhms]) ?"
_SIZE_UNITS = {"t": TIB, "g": GIB, "m": MIB, "k": KIB, "": 1}


def now_ms() -> int:
    """Return the time in epoch milliseconds, the unit of every stored time."""
    return time.time_ns() // 1_000_000


def parse_duration(text: str) -> int:
    """Return the milliseconds in `90s`, `10m` or `1h30m`. A bare number is seconds."""
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    if not re.fullmatch(f"(?:{_DURATION_PART})+", spelled):
        raise InvalidRequestError(f"{text!r} is not a duration. Write it like 30s, 10m or 1h30m.")
    parts = re.findall(_DURATION_PART, spelled)
    return round(sum(float(number) * _DURATION_UNITS[unit] for number, unit in parts))


def parse_size(text: str) -> int:
    """Return the bytes in `512M`, `2G` or `2GiB`. Units are powers of 1024; no unit is bytes."""
    match = re.fullmatch(rf"{_NUMBER} ?(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise InvalidRequestError(f"{text!r} is not a size. Write it like 512M or 2G.")
    return round(float(match[1]) * _SIZE_UNITS[match[2] or ""])


def format_duration(milliseconds: int) -> str:
    """Spell the two largest units of a duration: `1h30m`, `45s`."""
    if milliseconds < SECOND_MS:
        return f"{milliseconds}ms"
    parts: list[str] = []
    for unit in "dhms":
        count, milliseconds = divmod(milliseconds, _DURATION_UNITS[unit])
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def format_size(size: int) -> str:
    """Spell a size with at most one decimal: `1.5G`, `512M`, `12B`."""
    for unit, scale in _SIZE_UNITS.items():
        if unit and size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + unit.upper()
    return f"{size}B"
