"""The server drives the terminal emulator with a stream of steps, which this module encodes."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import BinaryIO

SIZE = struct.Struct("<HH")
_HEADER = struct.Struct("<BI")


class Step(IntEnum):
    """A step says what the emulator is to do with a payload."""

    RESTORE = 1
    OUTPUT = 2
    RESIZE = 3


def pack(step: Step, payload: bytes | memoryview) -> bytes:
    return _HEADER.pack(step, len(payload)) + payload


def unpack(source: BinaryIO) -> Iterator[tuple[Step, bytes]]:
    while header := source.read(_HEADER.size):
        step, length = _HEADER.unpack(header)
        yield Step(step), source.read(length)
