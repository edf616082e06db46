"""PAX headers, and the words that archives of trees add to them.

`tarfile` does not fit: it keeps every member, trusts a header's stated length, takes a cut-off
stream for a whole one, and writes no sparse files.
"""

import struct
from typing import BinaryIO, NamedTuple

from pinfold.model.errors import InvalidRequestError, TooLargeError

BLOCK = 512
FILE, HARD_LINK, SYMLINK, DIRECTORY, FIFO = b"0", b"1", b"2", b"5", b"6"
DEVICES = (b"3", b"4")

XATTR = b"SCHILY.xattr."
SPARSE = b"GNU.sparse."
KIND = b"PINFOLD.kind"
REDIRECT = b"PINFOLD.redirect"
SAME_START = b"PINFOLD.same"
SHARED = b"PINFOLD.shared"
SHARED_INODE = b"inode"
MOST_RECORD_BYTES = 32 << 20
WHITEOUT_PREFIX = ".wh."
OPAQUE_NAME = ".wh..wh..opq"
OPAQUE_XATTR = "trusted.overlay.opaque"
REDIRECT_XATTR = "trusted.overlay.redirect"

_RECORDS, _GLOBAL_RECORDS = b"x", b"g"
_GNU_LONG = {b"L": b"path", b"K": b"linkpath"}
_MOST_PREAMBLES = 8
_MOST_PADDING_BYTES = 1 << 20
_NS = 1_000_000_000
_NAME_BYTES = 100
_OCTAL_LIMIT = 8**11
_USTAR = b"ustar\x0000"
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s80x155s12x")
_CHECKSUM = slice(148, 156)


class Header(NamedTuple):
    path: bytes
    kind: bytes
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    size: int
    link: bytes
    records: dict[bytes, bytes]


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def xattr_key(name: bytes) -> bytes:
    return XATTR + name.replace(b"%", b"%25").replace(b"=", b"%3D")


def xattr_name(key: bytes) -> bytes:
    return key.removeprefix(XATTR).replace(b"%3D", b"=").replace(b"%25", b"%")


def encode(header: Header) -> bytes:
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
    text = b"".join(_record(*each) for each in (records | header.records).items())
    if not text:
        return _block(header)
    preamble = Header(b"PaxHeader", _RECORDS, 0o644, 0, 0, 0, len(text), b"", {})
    return _block(preamble) + text + padding(len(text)) + _block(header)


def _record(key: bytes, value: bytes) -> bytes:
    rest = b" %s=%s\n" % (key, value)
    # The length counts its own digits.
    return b"%d%s" % (len(rest) + len(str(len(rest) + len(str(len(rest))))), rest)


def _block(header: Header) -> bytes:
    numbers = [b"%07o" % number for number in (header.mode, header.uid, header.gid)]
    numbers += [
        b"%011o" % (number if 0 <= number < _OCTAL_LIMIT else 0)
        for number in (header.size, header.mtime_ns // _NS)
    ]
    block = bytearray(
        _HEADER.pack(header.path, *numbers, b" " * 8, header.kind, header.link, _USTAR, b"")
    )
    block[_CHECKSUM] = b"%06o\0 " % sum(block)
    return bytes(block)


class Reader:
    """Raises ValueError for what is not tar."""

    def __init__(self, stream: BinaryIO, most_record_bytes: int = MOST_RECORD_BYTES) -> None:
        self._stream = stream
        self._most_record_bytes = most_record_bytes

    def read(self, count: int) -> bytes:
        data = self._stream.read(count)
        if len(data) < count:
            raise InvalidRequestError("The archive is cut short. Export or upload it again.")
        return data

    def next_header(self) -> Header | None:
        """None at the end. The caller reads the entry's data and padding."""
        records: dict[bytes, bytes] = {}
        for preambles in range(_MOST_PREAMBLES):
            block = self.read(BLOCK)
            if not block.strip(b"\0") and not preambles:
                self._read_end()
                return None
            header = _decode(block)
            if header.kind not in (_RECORDS, _GLOBAL_RECORDS, *_GNU_LONG):
                return _amend(header, records)
            if header.size > (most := self._most_record_bytes):
                raise TooLargeError(f"A header in the archive is over {most} bytes.")
            text = self.read(header.size)
            self.read(-header.size % BLOCK)
            if header.kind == _RECORDS:
                records = _parse_records(text) | records
            elif header.kind in _GNU_LONG:
                records[_GNU_LONG[header.kind]] = text.rstrip(b"\0")
        raise ValueError("too many headers for one entry")

    def _read_end(self) -> None:
        rest = self.read(BLOCK) + self._stream.read(_MOST_PADDING_BYTES)
        if rest.strip(b"\0") or len(rest) > _MOST_PADDING_BYTES:
            raise ValueError("there is more after its end")


def decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 19:
        raise ValueError("a number is malformed")
    return int(digits)


def _decode(block: bytes) -> Header:
    path, *fields, checksum, kind, link, magic, prefix = _HEADER.unpack(block)
    if _number(checksum) != sum(block) - sum(checksum) + sum(b" " * 8):
        raise ValueError("a header's checksum is wrong")
    mode, uid, gid, size, mtime = map(_number, fields)
    path, link, prefix = (text.partition(b"\0")[0] for text in (path, link, prefix))
    if prefix and magic == _USTAR:
        path = prefix + b"/" + path
    return Header(
        path, FILE if kind == b"\0" else kind, mode, uid, gid, mtime * _NS, size, link, {}
    )


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    digits = field.strip(b"\0 ") or b"0"
    if digits.strip(b"01234567"):
        raise ValueError("a number is malformed")
    return int(digits, 8)


def _parse_records(text: bytes) -> dict[bytes, bytes]:
    records = {}
    start = 0
    while start < len(text):
        digits = text[start : start + 20].partition(b" ")[0]
        end = start + decimal(digits)
        key, equals, value = text[start + len(digits) + 1 : end].partition(b"=")
        if not equals or not value.endswith(b"\n") or end > len(text):
            raise ValueError("an extended header is malformed")
        records[key] = value[:-1]
        start = end
    return records


def _amend(header: Header, records: dict[bytes, bytes]) -> Header:
    return header._replace(
        path=records.get(SPARSE + b"name") or records.get(b"path", header.path),
        link=records.get(b"linkpath", header.link),
        uid=decimal(records[b"uid"]) if b"uid" in records else header.uid,
        gid=decimal(records[b"gid"]) if b"gid" in records else header.gid,
        size=decimal(records[b"size"]) if b"size" in records else header.size,
        mtime_ns=_time_ns(records[b"mtime"]) if b"mtime" in records else header.mtime_ns,
        records=records,
    )


def _time_ns(text: bytes) -> int:
    seconds, _, fraction = text.removeprefix(b"-").partition(b".")
    magnitude = decimal(seconds) * _NS + decimal(fraction[:9].ljust(9, b"0"))
    return -magnitude if text.startswith(b"-") else magnitude
