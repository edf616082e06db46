"""This module splits QEMU's migration stream into a machine's memory and the rest of its state.

The memory becomes a sparse file, which restored machines map. The rest is still a stream that QEMU
can load. The host writes both, so no QEMU ever has a dump open for writing. The stream is hostile:
it only chooses what goes where in the memory's file, and is otherwise copied, up to a limit.

QEMU's migration/savevm.c and migration/ram.c define the format.
"""

import os
import re
import socket
import struct

from pinfold.model.units import MIB

PAGE_BYTES = 4096
MOST_STATE_BYTES = 64 * MIB
"""The firmware and the devices take under 1 MiB."""

_MAGIC = b"QEVM\0\0\0\3"
_START, _PART, _END, _CONFIGURATION, _COMMAND = 1, 2, 3, 7, 8
_ZEROES, _SIZES, _PAGE, _END_OF_PAGES, _SAME_BLOCK = 0x02, 0x04, 0x08, 0x10, 0x20
_RAM = b"\3ram"
"""With its length, the name of both the stream's section and the block that qemu.py makes."""
_FOOTER_BYTES = 5
_WORD = struct.Struct(">Q")
_ZEROES_RECORD = struct.Struct(">Qx")
_PAGE_RECORD_BYTES = _WORD.size + PAGE_BYTES
_RUN_OF_ZEROES = re.compile(rb"(?:.{7}\x22\0)++", re.DOTALL)
_BUFFER_BYTES = MIB


class StreamError(Exception):
    """The stream is not what QEMU sends for a stopped machine."""


def split_stream(source: socket.socket, memory: int, memory_bytes: int) -> bytes:
    """Read a stream, write its memory to `memory`, which is all holes, and return the rest.

    It blocks. Shut `source` down to end it early.
    """
    return _Splitter(source, memory, memory_bytes).split()


def read_stream(source: socket.socket) -> bytes:
    """Read a stream that QEMU sends without the memory. It blocks as `split_stream` does."""
    with source.makefile("rb") as stream:
        if len(state := stream.read(MOST_STATE_BYTES + 1)) > MOST_STATE_BYTES:
            raise StreamError("its devices' state is too large")
    return state


class _Splitter:
    def __init__(self, source: socket.socket, memory: int, memory_bytes: int) -> None:
        self._source = source
        self._memory = memory
        self._memory_bytes = memory_bytes
        self._state = bytearray()
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._at = self._end = 0
        self._block = b""
        self._written_to = 0
        """All of the file from here on is still a hole."""
        # A device may change a few pages after they were sent, which are then sent again.
        self._pages_left = 2 * memory_bytes // PAGE_BYTES

    def split(self) -> bytes:
        if self._keep(len(_MAGIC)) != _MAGIC:
            raise StreamError("it has an unknown format")
        kind = None
        while kind != _END:
            kind = self._number(1)
            if kind == _CONFIGURATION:
                self._keep(self._number(4))
            elif kind == _COMMAND:
                self._keep(2)
                self._keep(self._number(2))
            elif kind in (_START, _PART, _END):
                self._section(kind)
            else:
                raise StreamError("it has an unknown section")
        # Only the devices' state follows.
        while self._at < self._end or self._receive():
            self._keep(self._end - self._at)
        return bytes(self._state)

    def _section(self, kind: int) -> None:
        self._keep(4)
        if kind == _START and not self._keep(len(_RAM) + 8).startswith(_RAM):
            raise StreamError("it has an unknown section")
        while self._record():
            pass
        self._keep(_FOOTER_BYTES)

    def _record(self) -> bool:
        """Take one record, or a run of the memory's. Return False at the section's end."""
        header = self._take(_WORD.size)
        offset, flags = _place_and_flags(int.from_bytes(header))
        if flags in (_END_OF_PAGES, _SIZES):
            self._add(header)
            while flags == _SIZES and offset > 0:
                self._keep(self._number(1))
                offset -= self._number(8)
            return flags == _SIZES
        if flags & ~_SAME_BLOCK not in (_ZEROES, _PAGE):
            raise StreamError("it has an unknown kind of page")
        if not flags & _SAME_BLOCK:
            length = self._take(1)
            self._block = length + self._take(length[0])
            header += self._block
        content = self._take(PAGE_BYTES if flags & _PAGE else 1)
        if self._block != _RAM:
            self._add(header + content)
        elif flags & _PAGE:
            pages: list[bytes | memoryview] = [content, *self._pages_after(offset)]
            self._count(len(pages))
            self._write(offset, pages)
        else:
            self._clear(offset)
        return True

    def _pages_after(self, offset: int) -> list[memoryview]:
        """Take the pages that follow on from `offset`, as far as they have arrived."""
        pages = []
        word = offset | _PAGE | _SAME_BLOCK
        while self._at + _PAGE_RECORD_BYTES <= self._end:
            word += PAGE_BYTES
            if _WORD.unpack_from(self._buffer, self._at)[0] != word:
                break
            self._at += _PAGE_RECORD_BYTES
            pages.append(self._buffer[self._at - PAGE_BYTES : self._at])
        return pages

    def _clear(self, offset: int) -> None:
        """Take an empty page and those right after it. They are most of a large machine."""
        run = _RUN_OF_ZEROES.match(self._buffer, self._at, self._end)
        records = run[0] if run else b""
        self._at += len(records)
        words = [offset, *(word for (word,) in _ZEROES_RECORD.iter_unpack(records))]
        self._count(len(words))
        if min(words) < self._written_to:
            for place, _ in map(_place_and_flags, words):
                if place < self._written_to:
                    self._write(place, [bytes(PAGE_BYTES)])

    def _write(self, offset: int, pages: list[bytes | memoryview]) -> None:
        if (end := offset + len(pages) * PAGE_BYTES) > self._memory_bytes:
            raise StreamError("it has a page outside the machine's memory")
        self._written_to = max(self._written_to, end)
        while offset < end:
            # A write is short only where the filesystem is full, which the next one then reports.
            done = os.pwritev(self._memory, pages, offset) // PAGE_BYTES
            pages, offset = pages[done:], offset + done * PAGE_BYTES

    def _count(self, pages: int) -> None:
        self._pages_left -= pages
        if self._pages_left < 0:
            raise StreamError("it has more pages than the machine")

    def _number(self, size: int) -> int:
        return int.from_bytes(self._keep(size))

    def _keep(self, size: int) -> bytes:
        self._add(taken := self._take(size))
        return taken

    def _add(self, data: bytes) -> None:
        self._state += data
        if len(self._state) > MOST_STATE_BYTES:
            raise StreamError("its devices' state is too large")

    def _take(self, size: int) -> bytes:
        while self._end - self._at < size:
            if size > _BUFFER_BYTES or not self._receive():
                raise StreamError("it ends early")
        self._at += size
        return bytes(self._buffer[self._at - size : self._at])

    def _receive(self) -> int:
        left = self._end - self._at
        self._buffer[:left] = self._buffer[self._at : self._end]
        count = self._source.recv_into(self._buffer[left:])
        self._at, self._end = 0, left + count
        return count


def _place_and_flags(word: int) -> tuple[int, int]:
    return word - word % PAGE_BYTES, word % PAGE_BYTES
