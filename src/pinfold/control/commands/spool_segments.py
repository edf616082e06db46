"""This module defines the files of a spool.

A segment is named by its cursor, the count of output bytes before it. It holds records of a header
and data.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.model.machine.execution import Output, Stream
from pinfold.model.units import MIB

_JOINED_BYTES = MIB
_MOST_PARTS = 256
RECORD = struct.Struct("<BIQ")
"""A record's header has the stream, the data's length, and where to attach to the guest next."""
Parts = list[bytes | bytearray | memoryview]


@dataclass(slots=True)
class Segment:
    """A segment is one file of a spool, which holds the output from the cursor `start` on."""

    start: int
    path: Path
    file_bytes: int = 0


def as_records(outputs: Sequence[Output]) -> Parts:
    """Pack outputs as records, joining neighbours of one stream, since each record costs time."""
    parts: Parts = []
    header_at, length, stream = 0, 0, None
    for output in outputs:
        if output.stream != stream or length + len(output.data) > _JOINED_BYTES:
            header_at, length, stream = len(parts), 0, output.stream
            parts.append(b"")
        length += len(output.data)
        parts[header_at] = RECORD.pack(output.stream, length, output.end)
        parts.append(output.data)
    return parts if len(parts) <= _MOST_PARTS else [b"".join(parts)]


def headers(block: bytes | memoryview) -> Iterator[tuple[Stream, int, int]]:
    """Yield the header of each record that begins in `block`. The last one's data may not fit."""
    offset = 0
    while offset + RECORD.size <= len(block):
        stream, length, end = RECORD.unpack_from(block, offset)
        # After a crash of the machine, a file's end may be missing or all zeroes.
        if stream not in (Stream.STDOUT, Stream.STDERR):
            return
        yield Stream(stream), length, end
        offset += RECORD.size + length
