"""What QEMU sends when a machine is saved is hostile input."""

import contextlib
import os
import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.host.engines.microvm import migration
from pinfold.host.engines.microvm.migration import PAGE_BYTES, StreamError

PAGES = 600
SIZE = PAGES * PAGE_BYTES
FOOTER = b"\x7e\0\0\0\2"
END_OF_PAGES = (0x10).to_bytes(8) + FOOTER
OPENING = (
    b"QEVM\0\0\0\3\7\0\0\0\7microvm\1\0\0\0\2\3ram\0\0\0\0\0\0\0\4"
    + (SIZE + PAGE_BYTES | 4).to_bytes(8)
    + (b"\3ram" + SIZE.to_bytes(8) + b"\4bios" + PAGE_BYTES.to_bytes(8))
    + END_OF_PAGES
)
LAST_SECTION = b"\x08\0\x0b\0\0\3\0\0\0\2"
DEVICES = b"\4 the devices"


def page(number, fill, block=b""):
    flags = (0x08 if fill else 0x02) | (0 if block else 0x20)
    name = bytes([len(block)]) + block if block else b""
    content = bytes([fill]) * PAGE_BYTES if fill else b"\0"
    return (number * PAGE_BYTES | flags).to_bytes(8) + name + content


def stream_of(*records):
    return OPENING + LAST_SECTION + b"".join(records) + END_OF_PAGES + DEVICES


@contextlib.contextmanager
def sent(data):
    ours, theirs = socket.socketpair()

    def send():
        with theirs, contextlib.suppress(BrokenPipeError, ConnectionResetError):
            theirs.sendall(data)

    (sender := threading.Thread(target=send)).start()
    try:
        yield ours
    finally:
        ours.close()
        sender.join()


def split(data):
    with sent(data) as source, open(os.memfd_create("memory"), "r+b") as memory:
        memory.truncate(SIZE)
        state = migration.split_stream(source, memory.fileno(), SIZE)
        return state, memory.read(), os.fstat(memory.fileno()).st_blocks * 512


runs = st.tuples(st.integers(0, PAGES - 1), st.integers(1, 290), st.sampled_from([0, 0, 1, 0x22]))


@given(st.lists(runs, max_size=4))
def test_each_page_is_as_it_was_last_sent(runs):
    expected, records = bytearray(SIZE), [page(0, 0, b"ram")]
    for first, count, fill in runs:
        for number in range(first, min(first + count, PAGES)):
            records.append(page(number, fill))
            expected[number * PAGE_BYTES : (number + 1) * PAGE_BYTES] = bytes([fill]) * PAGE_BYTES
    firmware = page(0, 7, b"bios")
    state, memory, _ = split(stream_of(*records, firmware))
    assert memory == expected
    assert state == stream_of(firmware)


def test_empty_pages_take_no_room():
    records = (page(number, number % 100 == 0) for number in range(1, PAGES))
    assert split(stream_of(page(0, 1, b"ram"), *records))[2] == 6 * PAGE_BYTES


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"QEVM\0\0\0\4", "unknown format"),
        (OPENING + b"\x55", "unknown section"),
        (OPENING + LAST_SECTION + page(0, 1, b"ram")[:-1], "ends early"),
        (b"QEVM\0\0\0\3\7\xff\xff\xff\xff", "ends early"),
        (stream_of((0x40).to_bytes(8)), "unknown kind of page"),
        (stream_of(page(PAGES, 1, b"ram")), "outside the machine's memory"),
        (stream_of(page(PAGES - 1, 1, b"ram"), page(PAGES, 1)), "outside the machine's memory"),
        (stream_of(page(0, 1, b"ram") * (2 * PAGES + 1)), "more pages than the machine"),
        (stream_of(page(0, 0, b"ram"), page(5, 0) * (2 * PAGES)), "more pages than the machine"),
        (stream_of(page(0, 1, b"bios") * 300), "too large"),
        (stream_of() + bytes(1 << 20), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_stream_is_refused(data, cause, monkeypatch):
    monkeypatch.setattr(migration, "MOST_STATE_BYTES", 1 << 20)
    with pytest.raises(StreamError, match=cause):
        split(data)


def test_a_stream_without_memory_has_the_same_limit(monkeypatch):
    monkeypatch.setattr(migration, "MOST_STATE_BYTES", 10)
    with sent(bytes(10)) as source:
        assert migration.read_stream(source) == bytes(10)
    with sent(bytes(11)) as source, pytest.raises(StreamError, match="too large"):
        migration.read_stream(source)
