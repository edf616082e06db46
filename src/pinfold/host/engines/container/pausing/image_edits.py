"""Edits the two images of a dump from which criu would restore something else than is needed.

An image is two magic numbers, a length, and a protocol buffer.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pinfold.host.engines.pausing import DumpError
from pinfold.model.units import MIB

MOST_IMAGE_BYTES = 128 * MIB
MOST_FILTERS = 1 << 16
"""Threads share their filters, but an image has a copy for each, which the server reads."""
_TOO_MUCH = "its threads have more seccomp filters in all than can be saved"
_HEADER = struct.Struct("<8sI")
_NUMBER, _BYTES = 0, 2
_FILTERS, _CODE, _NEXT = 1, 1, 2
_SETS, _MEMBERS, _HIERARCHY, _PATH = 1, 2, 1, 2
_REFER = struct.pack("=HBBI", 6, 0, 0, 0x7FC00000)
"""The instruction that returns SECCOMP_RET_USER_NOTIF."""

_Field = tuple[int, int | bytes]


def drop_referral_filters(dump: Path) -> bytes:
    """Put each thread's second seccomp filter in the place of its first, and return that second.

    The first refers calls to the guest. criu would restore it without a listener, and those calls
    would fail. So a restore installs it anew (launcher/inject.c).
    """

    second = b""

    def edit(message: bytes) -> bytes:
        nonlocal second
        encoded = [_bytes(each) for _, each in itertools.islice(_decode(message), MOST_FILTERS + 1)]
        if len(encoded) > MOST_FILTERS:
            raise DumpError(_TOO_MUCH)
        filters = [dict(_decode(each)) for each in encoded]
        nexts = {at: int(each[_NEXT]) for at, each in enumerate(filters) if _NEXT in each}
        for first in set(range(len(filters))) - set(nexts.values()):
            if first not in nexts or _REFER not in _bytes(filters[first][_CODE]):
                raise DumpError("CRIU has saved seccomp filters in a way that is new to Pinfold")
            encoded[first], second = encoded[nexts[first]], _bytes(filters[nexts[first]][_CODE])
        return _encode(*((_FILTERS, each) for each in encoded))

    if (image := dump / "seccomp.img").stat().st_size > MOST_IMAGE_BYTES:
        raise DumpError(_TOO_MUCH)
    _rewrite(image, edit)
    return second


def redirect_cgroups(dump: Path, moves: Mapping[tuple[str, str], str]) -> None:
    """Change cgroups' paths, by hierarchy and path, and leave the cgroup namespace out.

    To make that namespace, criu would enter the session's cgroup, which v2 forbids once that limits
    its children. So a restore makes it earlier (launcher/inject.c).
    """

    def edit_member(member: bytes) -> bytes:
        fields = dict(_decode(member))
        name, path = (_bytes(fields[each]).decode() for each in (_HIERARCHY, _PATH))
        return _encode((_HIERARCHY, name.encode()), (_PATH, moves.get((name, path), path).encode()))

    def edit_set(members: bytes) -> bytes:
        return _edit_each(members, _MEMBERS, edit_member)

    _rewrite(dump / "cgroup.img", lambda message: _edit_each(message, _SETS, edit_set))


def _rewrite(image: Path, edit: Callable[[bytes], bytes]) -> None:
    content = image.read_bytes()
    message = edit(content[_HEADER.size :])
    image.write_bytes(_HEADER.pack(content[:8], len(message)) + message)


def _edit_each(message: bytes, wanted: int, edit: Callable[[bytes], bytes]) -> bytes:
    fields = _decode(message)
    return _encode(*((n, edit(_bytes(value)) if n == wanted else value) for n, value in fields))


def _bytes(value: int | bytes) -> bytes:
    assert isinstance(value, bytes)
    return value


def _decode(message: bytes) -> Iterator[_Field]:
    at = 0
    while at < len(message):
        tag, at = _read_number(message, at)
        number, at = _read_number(message, at)
        if tag & 7 == _NUMBER:
            yield tag >> 3, number
        elif tag & 7 == _BYTES:
            yield tag >> 3, message[at : at + number]
            at += number
        else:
            raise DumpError("CRIU has written an image in a way that is new to Pinfold")


def _encode(*fields: _Field) -> bytes:
    return b"".join(
        _number(field << 3 | _NUMBER) + _number(value)
        if isinstance(value, int)
        else _number(field << 3 | _BYTES) + _number(len(value)) + value
        for field, value in fields
    )


def _read_number(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _number(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _number(value >> 7)
