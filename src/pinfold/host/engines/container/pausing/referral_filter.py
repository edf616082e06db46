"""Takes the filter that refers calls to the guest out of a dump's seccomp image.

criu would restore it without a listener, and those calls would fail. So a restore installs it anew
(launcher/referrals.c). It is each thread's first filter, which no program can get ahead of.

The image is two magic numbers, a length, and a protocol buffer with a list of filters. A thread
names its first filter. Each has its code, its flags and, unless it is the last, the next's index.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

from pinfold.host.engines.pausing import DumpError

_HEADER = struct.Struct("<8sI")
_FILTER = _CODE = 1
_NEXT = 2
_SIZED = 2
_REFER = struct.pack("=HBBI", 6, 0, 0, 0x7FC00000)
"""The instruction that returns SECCOMP_RET_USER_NOTIF."""


def drop_first_filters(dump: Path) -> None:
    """Put each thread's second filter in the place of its first."""
    image = dump / "seccomp.img"
    content = image.read_bytes()
    encoded = [each for _, each in _fields(content[_HEADER.size :])]
    filters = [dict(_fields(each)) for each in encoded]
    nexts = {
        at: _read_varint(each[_NEXT], 0)[0] for at, each in enumerate(filters) if _NEXT in each
    }
    for first in set(range(len(filters))) - set(nexts.values()):
        if first not in nexts or _REFER not in filters[first][_CODE]:
            raise DumpError("CRIU has saved the seccomp filters in a way that is new to Pinfold")
        encoded[first] = encoded[nexts[first]]
    tag = _varint(_FILTER << 3 | _SIZED)
    message = b"".join(tag + _varint(len(each)) + each for each in encoded)
    image.write_bytes(_HEADER.pack(content[:8], len(message)) + message)


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each field's number and value."""
    end = 0
    while end < len(message):
        tag, begin = _read_varint(message, end)
        length, end = _read_varint(message, begin)
        if tag & 7 == _SIZED:
            begin, end = end, end + length
        yield tag >> 3, message[begin:end]


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
