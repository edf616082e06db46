"""Encodes and parses tar headers (ustar, PAX and GNU long names), for archives that may be hostile.

`tarfile` does not fit. It loads an extended header of any size, follows chains of them by
recursion, keeps every member in memory, and takes a cut-off or damaged archive for a whole one.

This module opens nothing and imports little, since confined helpers load it. It checks only the
form of a header: what names, types and owners are acceptable is for each caller to decide.
"""

import enum
import re
import struct
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from pinfold.model.units import MIB, format_size

BLOCK = 512
END = bytes(2 * BLOCK)
FILE, HARD_LINK, SYMLINK, DIRECTORY, FIFO = b"0", b"1", b"2", b"5", b"6"
DEVICES = (b"3", b"4")
XATTR = b"SCHILY.xattr."
SPARSE = b"GNU.sparse."
MAX_HEADER_BYTES = MIB
"""The default limit on the total size of one entry's extended headers."""
MAX_TRAILER_BYTES = MIB
"""How many zeros may follow the end. Tapes and some tools pad to a block size of their own."""

_OLD_FILE, _CONTIGUOUS_FILE, _OLD_SPARSE_FILE = b"\0", b"7", b"S"
_WITHOUT_DATA = (HARD_LINK, SYMLINK, DIRECTORY, FIFO, *DEVICES)
_PAX, _GLOBAL_PAX = b"x", b"g"
_GNU_LONG = {b"L": b"path", b"K": b"linkpath"}
_MAX_HEADERS = 8
_NS = 1_000_000_000
_NAME_BYTES = 100
_OCTAL_LIMIT = 8**11
_USTAR = b"ustar\0"
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s6s2s80x155s12x")
_CHECKSUM = slice(148, 156)
_RECORD = re.compile(rb"([0-9]{1,19}) ([^=\0]+)=")
_PLAIN_INTEGER = re.compile(rb"[0-9]{1,19}")
_LOOSE_INTEGER = re.compile(rb"-?[0-9]{1,400}")
_TIME = re.compile(rb"(-?)([0-9]+)(?:\.([0-9]*))?")
_WITH_EXPONENT = re.compile(rb"-?[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]+")


class Quirk(enum.Flag):
    """A quirk is an oddity of other tar writers. A reader accepts only the quirks it is given."""

    NONE = 0
    LOOSE_HEADERS = 1
    """Allows signed checksums, negative or huge numbers, exponents, and forms from before ustar."""
    EMPTY_VALUES = 2
    """Allows a PAX record with no value, which then overrides nothing."""
    PADDED_RECORDS = 4
    """Allows NUL bytes after the last PAX record."""
    ANY = 7


class TarError(Exception):
    """The data is not a usable tar archive. The text is a clause that says why."""


class CutShortError(TarError):
    """The archive ends before its end marker."""

    def __init__(self) -> None:
        super().__init__("it is cut short")


class HeaderTooLargeError(TarError):
    """One entry has too many extended headers, or too large ones."""


class Header(NamedTuple):
    """A header describes one entry of an archive, with its PAX records already applied."""

    path: bytes
    kind: bytes
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    size: int
    link: bytes
    records: dict[bytes, bytes]

    @property
    def is_file(self) -> bool:
        return self.kind in (FILE, _CONTIGUOUS_FILE)

    @property
    def is_sparse(self) -> bool:
        return self.kind == _OLD_SPARSE_FILE or any(key.startswith(SPARSE) for key in self.records)

    @property
    def data_bytes(self) -> int:
        """The bytes of data that follow: 0 for a link or directory, even if it states a size."""
        return 0 if self.kind in _WITHOUT_DATA else self.size


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def private_file(name: str, content: bytes, mtime: int) -> bytes:
    """Encode a whole entry: a file that only its owner may read."""
    header = Header(name.encode(), FILE, 0o600, 0, 0, mtime * _NS, len(content), b"", {})
    return b"".join((encode(header), content, padding(len(content))))


def encode(header: Header) -> bytes:
    """Encode a header, after a PAX header if it needs one. Ids must be below 2**21."""
    records = {}
    if len(header.path) > _NAME_BYTES:
        records[b"path"] = header.path
    if len(header.link) > _NAME_BYTES:
        records[b"linkpath"] = header.link
    if header.size >= _OCTAL_LIMIT:
        records[b"size"] = b"%d" % header.size
    if header.mtime_ns % _NS or not 0 <= header.mtime_ns // _NS < _OCTAL_LIMIT:
        sign = b"-" if header.mtime_ns < 0 else b""
        records[b"mtime"] = sign + b"%d.%09d" % divmod(abs(header.mtime_ns), _NS)
    text = b"".join(_encode_record(*each) for each in (records | header.records).items())
    if not text:
        return _encode_block(header)
    pax = Header(b"PaxHeader", _PAX, 0o644, 0, 0, 0, len(text), b"", {})
    return _encode_block(pax) + text + padding(len(text)) + _encode_block(header)


def parse_header(max_bytes: int, quirks: Quirk) -> Generator[int, bytes, Header | None]:
    """Parse the next entry's headers, and return None at the first block of the end marker.

    The generator yields a byte count and is sent that many bytes, so that blocking and asynchronous
    readers can share it. Global PAX headers are dropped, as container engines drop them.
    """
    records: dict[bytes, bytes] = {}
    room, loose = max_bytes, Quirk.LOOSE_HEADERS in quirks
    for number in range(_MAX_HEADERS):
        block = yield BLOCK
        if not block.strip(b"\0") and not records and (loose or not number):
            return None
        header = decode_block(block, loose=loose)
        if header.kind not in (_PAX, _GLOBAL_PAX, *_GNU_LONG):
            return _amend(header, records, quirks)
        if (room := room - header.size) < 0:
            raise HeaderTooLargeError(f"a header is longer than {format_size(max_bytes)}")
        text = yield header.size
        yield -header.size % BLOCK
        if header.kind == _PAX:
            is_padded = Quirk.PADDED_RECORDS in quirks
            records.update(_parse_records(text.rstrip(b"\0") if is_padded else text))
        elif header.kind in _GNU_LONG:
            records[_GNU_LONG[header.kind]] = text.rstrip(b"\0")
    raise HeaderTooLargeError("an entry has too many headers")


def decode_block(block: bytes, *, loose: bool = True) -> Header:
    """Decode one 512-byte header by itself. `loose` allows `Quirk.LOOSE_HEADERS`."""
    path, *fields, checksum, kind, link, magic, _, prefix = _HEADER.unpack(block)
    summed = block[: _CHECKSUM.start] + b" " * 8 + block[_CHECKSUM.stop :]
    stated = _number(checksum, loose)
    if stated != sum(summed) and not (loose and stated == sum(memoryview(summed).cast("b"))):
        raise TarError("a header's checksum is wrong")
    mode, uid, gid, size, mtime = (_number(field, loose) for field in fields)
    if size < 0:
        raise TarError("an entry has a negative size")
    path, link, prefix = (text.partition(b"\0")[0] for text in (path, link, prefix))
    # GNU's format has a time in this place, but old versions of Go put a prefix there even so.
    if prefix and (magic == _USTAR or (loose and prefix.strip(b"01234567 "))):
        path = prefix + b"/" + path
    return Header(path, kind, mode, uid, gid, mtime * _NS, size, link, {})


class Reader:
    """Iterates over the headers in a blocking stream. `read` gives the current entry's data.

    `source(count)` must return fewer bytes only at the end of the stream. With `needs_end=False`
    the stream may also stop after any entry's data, as the layers of some images do.
    """

    def __init__(
        self,
        source: Callable[[int], bytes],
        max_header_bytes: int = MAX_HEADER_BYTES,
        *,
        needs_end: bool = True,
        quirks: Quirk = Quirk.ANY,
    ) -> None:
        self._source = source
        self._max_header_bytes = max_header_bytes
        self._needs_end = needs_end
        self._quirks = quirks
        self._unread = 0

    def __iter__(self) -> Iterator[Header]:
        while header := self._next_header():
            self._unread = header.data_bytes
            yield header
            while self.read(MIB):
                pass
            self._source(-header.data_bytes % BLOCK)

    def read(self, size: int) -> bytes:
        """Return `size` bytes of the current entry's data, or all that is left of it."""
        size = min(size, self._unread)
        self._unread -= size
        return self._exactly(size)

    def check_end(self) -> None:
        """After the last entry, make sure that the end marker is whole and nothing follows it."""
        rest = self._exactly(BLOCK) + self._source(MAX_TRAILER_BYTES)
        if rest.strip(b"\0") or len(rest) > MAX_TRAILER_BYTES:
            raise TarError("there is more after its end")

    def _next_header(self) -> Header | None:
        parser = parse_header(self._max_header_bytes, self._quirks)
        data = self._source(next(parser))
        if not data and not self._needs_end:
            return None
        if len(data) < BLOCK:
            raise CutShortError
        try:
            while True:
                data = self._exactly(parser.send(data))
        except StopIteration as finished:
            header: Header | None = finished.value
            return header

    def _exactly(self, count: int) -> bytes:
        if len(data := self._source(count) if count else b"") < count:
            raise CutShortError
        return data


def _encode_record(key: bytes, value: bytes) -> bytes:
    rest = b" %s=%s\n" % (key, value)
    # The length counts its own digits.
    return b"%d%s" % (len(rest) + len(str(len(rest) + len(str(len(rest))))), rest)


def _encode_block(header: Header) -> bytes:
    numbers = [b"%07o" % number for number in (header.mode, header.uid, header.gid)]
    numbers += [
        b"%011o" % (number if 0 <= number < _OCTAL_LIMIT else 0)
        for number in (header.size, header.mtime_ns // _NS)
    ]
    block = bytearray(
        _HEADER.pack(header.path, *numbers, b" " * 8, header.kind, header.link, _USTAR, b"00", b"")
    )
    block[_CHECKSUM] = b"%06o\0 " % sum(block)
    return bytes(block)


def _number(field: bytes, loose: bool) -> int:
    """Decode a field in octal, or in GNU's base 256, whose first byte gives the sign."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    if field[0] == 0xFF and loose:
        return int.from_bytes(field, signed=True)
    digits = field.strip(b"\0 ") or b"0"
    if loose:
        digits = digits.partition(b"\0")[0].rstrip() or b"0"
    if digits.strip(b"01234567"):
        raise TarError("a number is malformed")
    return int(digits, 8)


def _parse_records(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start < len(text):
        match = _RECORD.match(text, start)
        end = start + int(match[1]) if match else 0
        if not match or end <= match.end() or text[end - 1 : end] != b"\n":
            raise TarError("an extended header is malformed")
        yield match[2], text[match.end() : end - 1]
        start = end


def _amend(header: Header, records: dict[bytes, bytes], quirks: Quirk) -> Header:
    """Let PAX records override the header's fields."""
    loose, given = Quirk.LOOSE_HEADERS in quirks, records
    if Quirk.EMPTY_VALUES in quirks:
        given = {key: value for key, value in records.items() if value}
    path = given.get(SPARSE + b"name") or given.get(b"path", header.path)
    link = given.get(b"linkpath", header.link)
    uid = _integer(given[b"uid"], loose) if b"uid" in given else header.uid
    gid = _integer(given[b"gid"], loose) if b"gid" in given else header.gid
    size = _integer(given[b"size"], loose) if b"size" in given else header.size
    mtime_ns = _time_ns(given[b"mtime"], loose) if b"mtime" in given else header.mtime_ns
    if size < 0:
        raise TarError("an entry has a negative size")
    if (kind := header.kind) == _OLD_FILE:
        kind = DIRECTORY if loose and path.endswith(b"/") else FILE
    return Header(path, kind, header.mode, uid, gid, mtime_ns, size, link, records)


def _integer(text: bytes, loose: bool) -> int:
    if not (_LOOSE_INTEGER if loose else _PLAIN_INTEGER).fullmatch(text):
        raise TarError("a number is malformed")
    return int(text)


def _time_ns(text: bytes, loose: bool) -> int:
    # Python's own writer spells very large and very small times with an exponent. As a float, a
    # hostile one costs nothing: it becomes "inf", which is refused.
    if loose and _WITH_EXPONENT.fullmatch(text):
        text = b"%.9f" % float(text)
    if not (match := _TIME.fullmatch(text)):
        raise TarError("a number is malformed")
    sign, seconds, fraction = match.groups(b"")
    magnitude = _integer(seconds, loose) * _NS + int(fraction[:9].ljust(9, b"0"))
    return -magnitude if sign else magnitude
