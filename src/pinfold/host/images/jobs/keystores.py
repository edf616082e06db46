"""Removes entries from Java's trust stores, in the two forms to which `guest/keystore.c` adds."""

import hashlib
from collections.abc import Callable

Unwanted = Callable[[bytes], bool]

_JKS_HEADER = b"\xfe\xed\xfe\xed\0\0\0\2"
_JKS_DIGEST_PREFIX = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
_JKS_TRUSTED_CERTIFICATE = 2
_OCTETS, _SEQUENCE, _CONTENT, _LONG_LENGTH = 0x04, 0x30, 0xA0, 0x80
_OID_DATA = bytes.fromhex("06092a864886f70d010701")
_DATA = ((_SEQUENCE, _OID_DATA), (_CONTENT, b""), (_OCTETS, b""), (_SEQUENCE, b""))
_AROUND_BAGS = ((_SEQUENCE, b"\2\1\3"), *_DATA, *_DATA)
"""The tag and the first bytes of each element around a PKCS #12 store's entries (RFC 7292)."""


def without_entries(store: bytes, is_unwanted: Unwanted) -> bytes:
    """Return a store without some entries. One in any other form is returned as it is."""
    try:
        return (_from_jks if store.startswith(_JKS_HEADER) else _from_pkcs12)(store, is_unwanted)
    except ValueError:
        return store


class _Reader:
    """Reads a store from its start, and raises ValueError past its end."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.at = 0

    def take(self, size: int) -> bytes:
        if size > len(self._data) - self.at:
            raise ValueError("cut short")
        self.at += size
        return self._data[self.at - size : self.at]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def skip_field(self, width: int) -> None:
        self.take(self.number(width))

    def der_length(self, tag: int) -> int:
        if self.number(1) != tag:
            raise ValueError("another element")
        length = self.number(1)
        return length if length < _LONG_LENGTH else self.number(length - _LONG_LENGTH)


def _from_jks(store: bytes, is_unwanted: Unwanted) -> bytes:
    reader, kept = _Reader(store), []
    reader.take(len(_JKS_HEADER))
    for _ in range(reader.number(4)):
        start, tag, chain = reader.at, reader.number(4), 1
        reader.skip_field(2)  # The alias, which a date follows.
        reader.take(8)
        if tag != _JKS_TRUSTED_CERTIFICATE:
            reader.skip_field(4)
            chain = reader.number(4)
        for _ in range(chain):
            reader.skip_field(2)
            reader.skip_field(4)
        if not is_unwanted(entry := store[start : reader.at]):
            kept.append(entry)
    if store[reader.at :] != _jks_digest(store[: reader.at]):
        raise ValueError("another password")
    body = _JKS_HEADER + len(kept).to_bytes(4) + b"".join(kept)
    return body + _jks_digest(body)


def _jks_digest(body: bytes) -> bytes:
    return hashlib.sha1(_JKS_DIGEST_PREFIX + body, usedforsecurity=False).digest()


def _from_pkcs12(store: bytes, is_unwanted: Unwanted) -> bytes:
    reader, kept = _Reader(store), []
    for tag, prefix in _AROUND_BAGS:
        if reader.der_length(tag) != len(store) - reader.at or reader.take(len(prefix)) != prefix:
            raise ValueError("encrypted, or with a MAC")
    while (start := reader.at) < len(store):
        reader.take(reader.der_length(_SEQUENCE))
        if not is_unwanted(bag := store[start : reader.at]):
            kept.append(bag)
    content = b"".join(kept)
    for tag, prefix in reversed(_AROUND_BAGS):
        length = len(content := prefix + content)
        width = 0 if length < _LONG_LENGTH else (length.bit_length() + 7) // 8
        spelled = bytes([_LONG_LENGTH + width]) + length.to_bytes(width) if width else [length]
        content = bytes([tag, *spelled]) + content
    return content
