import asyncio
import errno
import itertools
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.control import spool as spooling
from pinfold.control.spool import Chunk, Dropped, Spool
from pinfold.model.execution import Output, Stream

writes = st.lists(
    st.tuples(st.sampled_from(Stream), st.binary(min_size=1, max_size=60)), max_size=40
)


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(spooling, "SEGMENT_BYTES", 100)
    monkeypatch.setattr(spooling, "MAX_SEGMENTS", 3)
    monkeypatch.setattr(spooling, "_JOINED_BYTES", 80)
    monkeypatch.setattr(spooling, "_RECORDS_PER_READ", 3)
    monkeypatch.setattr(spooling, "_MOST_PARTS", 9)


def spread(pieces):
    """One item for each byte: its stream and value, or None where it was dropped."""
    return [
        item
        for piece in pieces
        for item in (
            [None] * piece.size if isinstance(piece, Dropped) else [(piece[0], b) for b in piece[1]]
        )
    ]


def drain(reader):
    pieces = []
    while found := reader.read():
        pieces += found
    return pieces


async def fill(spool, outputs):
    for number, (stream, data) in enumerate(outputs, 1):
        await spool.append([Output(stream, data, number)])


@given(writes, st.integers(0, 2500))
def test_from_any_cursor_each_byte_is_right_or_accounted_for(outputs, cursor):
    with tempfile.TemporaryDirectory() as scratch:
        spool = Spool(Path(scratch, "spool"))
        asyncio.run(fill(spool, outputs))
        wanted = spread(outputs)[cursor:]
        for each in (spool, Spool.load(Path(scratch, "spool"))):
            found = spread(drain(each.reader(cursor)))
            assert all(item in (None, right) for item, right in zip(found, wanted, strict=True))
            assert found[-1:] == wanted[-1:]
            assert each.disk_bytes < 3 * 175
        assert None not in spread(drain(spool.reader()))[:7]


@given(st.lists(writes.filter(bool), min_size=1, max_size=2))
def test_outputs_that_come_together_keep_their_order_and_their_last_offset(batches):
    async def append_all(spool):
        numbers = itertools.count(1)
        for batch in batches:
            await spool.append([Output(*each, next(numbers)) for each in batch])

    outputs = [*itertools.chain(*batches)]
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(append_all(Spool(Path(scratch))))
        spool = Spool.load(Path(scratch))
        assert spread(drain(spool.reader())) == spread(outputs)
        assert spool.attach_offset == len(outputs)


@given(writes.map(lambda outputs: outputs[:4]).filter(bool), st.integers(1, 13))
def test_a_torn_last_record_is_asked_for_again(outputs, lost):
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "spool")
        asyncio.run(fill(Spool(directory), outputs))
        last = max(directory.iterdir(), key=lambda path: int(path.name))
        os.truncate(last, last.stat().st_size - lost)
        spool = Spool.load(directory)
        assert spool.attach_offset == len(outputs) - 1
        asyncio.run(fill(spool, outputs[-1:]))
        assert spread(drain(spool.reader())) == spread(outputs)


@pytest.mark.anyio
@pytest.mark.parametrize(("patience_s", "holds"), [(60, True), (0, False)])
async def test_a_reader_holds_the_writer_for_as_long_as_its_patience(tmp_path, patience_s, holds):
    spool, outputs = Spool(tmp_path / "spool"), [(Stream.STDOUT, bytes([n]) * 90) for n in range(9)]
    reader = spool.reader(patience_s=patience_s)
    writing = asyncio.create_task(fill(spool, outputs))
    await asyncio.sleep(0.01)
    assert writing.done() != holds
    pieces = drain(reader)
    while not writing.done():
        await asyncio.sleep(0)
        pieces += drain(reader)
    assert (spread(pieces) == spread(outputs)) == holds


@pytest.mark.anyio
async def test_output_that_a_full_disk_refuses_is_reported_as_dropped(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "full")

    spool = Spool(tmp_path / "spool")
    await fill(spool, [(Stream.STDOUT, b"a")])
    with monkeypatch.context() as full:
        full.setattr(os, "pwritev", refuse)
        await fill(spool, [(Stream.STDOUT, b"bb"), (Stream.STDOUT, b"c")])
    await fill(spool, [(Stream.STDERR, b"d")])
    pieces = [Chunk(Stream.STDOUT, b"a", 1), Dropped(3, 4), Chunk(Stream.STDERR, b"d", 5)]
    assert drain(spool.reader()) == pieces
