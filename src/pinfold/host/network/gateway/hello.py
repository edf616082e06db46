"""The server name in a TLS ClientHello.

Whatever two parsers could read differently is an error, since the server's reading counts.
"""

_HANDSHAKE = 0x16
_CLIENT_HELLO = 1
_SERVER_NAME = 0
_HOST_NAME = 0
_RECORD_HEADER = 5
_LONGEST_RECORD = 1 << 14
_MOST_RECORDS = 512
_MOST_EXTENSIONS = 128


class IncompleteError(Exception):
    """More bytes may yet make it whole."""


def server_name(stream: bytes) -> bytes | None:
    """From the start of a stream. Raises ValueError if that is not a well-formed ClientHello."""
    hello = _Reader(_first_message(stream))
    hello.take(2 + 32)  # version and random
    for length_bytes in (1, 2, 1):  # session id, cipher suites and compression methods
        hello.vector(length_bytes)
    if not hello:
        return None
    extensions = hello.last_vector(2)
    found: dict[int, _Reader] = {}
    while extensions:
        kind = extensions.number(2)
        if kind in found or len(found) == _MOST_EXTENSIONS:
            raise ValueError("a repeated extension, or too many")
        found[kind] = extensions.vector(2)
    if _SERVER_NAME not in found:
        return None
    names = found[_SERVER_NAME].last_vector(2)
    if names.number(1) != _HOST_NAME:
        raise ValueError("an unknown kind of server name")
    name = names.last_vector(2)
    return name.take(len(name))


def _first_message(stream: bytes) -> bytes:
    message, at = bytearray(), 0
    for _ in range(_MOST_RECORDS):
        header = stream[at : at + _RECORD_HEADER]
        if len(header) < _RECORD_HEADER:
            raise IncompleteError
        length = int.from_bytes(header[3:])
        if header[0] != _HANDSHAKE or not 0 < length <= _LONGEST_RECORD:
            raise ValueError("not a handshake record")
        at += _RECORD_HEADER + length
        if at > len(stream):
            raise IncompleteError
        message += stream[at - length : at]
        if message[0] != _CLIENT_HELLO:
            raise ValueError("not a ClientHello")
        if len(message) >= (end := 4 + int.from_bytes(message[1:4])):
            if len(message) > end:
                raise ValueError("another message in the same record")
            return bytes(message[4:])
    raise ValueError("too many records")


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __len__(self) -> int:
        return len(self._data) - self._at

    def take(self, count: int) -> bytes:
        if count > len(self):
            raise ValueError("a length that overruns")
        self._at += count
        return self._data[self._at - count : self._at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def vector(self, length_bytes: int) -> "_Reader":
        return _Reader(self.take(self.number(length_bytes)))

    def last_vector(self, length_bytes: int) -> "_Reader":
        vector = self.vector(length_bytes)
        if self:
            raise ValueError("bytes left over")
        return vector
