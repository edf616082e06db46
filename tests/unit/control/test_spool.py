import asyncio
import errno
import itertools
import math
import os
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.control.commands import spool as spooling
from pinfold.control.commands import spool_holds, spool_reader, spool_segments
from pinfold.control.commands.spool import Spool
from pinfold.control.commands.spool_holds import Hold
from pinfold.control.commands.spool_reader import Chunk, Dropped, SpoolReader
from pinfold.model.machine.execution import Output, Stream

writes = st.lists(
    st.tuples(st.sampled_from(Stream), st.binary(min_size=1, max_size=60)), max_size=40
)


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(spooling, "SEGMENT_BYTES", 100)
    monkeypatch.setattr(spooling, "MAX_SEGMENTS", 4)
    monkeypatch.setattr(spooling, "_RETRY_S", 0.01)
    monkeypatch.setattr(spool_segments, "_JOINED_BYTES", 80)
    monkeypatch.setattr(spool_reader, "_RECORDS_PER_READ", 3)
    monkeypatch.setattr(spool_segments, "_MOST_PARTS", 9)
    monkeypatch.setattr(spool_reader, "_SKIMMED_BYTES", 30)
    monkeypatch.setattr(spool_reader, "_LEAST_RANGE_BYTES", 10)


def spread(pieces):
    """One item for each byte: its stream and value, or None where it was dropped."""
    return [
        item
        for piece in pieces
        for item in (
            [None] * piece.size if isinstance(piece, Dropped) else [(piece[0], b) for b in piece[1]]
        )
    ]


def reading(spool, cursor=0, *, patience_s=math.inf, name=None):
    return SpoolReader(spool, Hold(cursor, patience_s, name))


def drain(reader, most=1000):
    pieces = []
    while found := reader.read(most):
        assert sum(len(each.data) for each in found if isinstance(each, Chunk)) <= most
        pieces += found
    return pieces


async def fill(spool, outputs):
    for number, (stream, data) in enumerate(outputs, 1):
        await spool.append([Output(stream, data, number)])


def lines(count):
    return [(Stream.STDOUT, bytes([number]) * 90) for number in range(count)]


async def held_up(writing):
    await asyncio.wait([writing], timeout=0.05)
    return not writing.done()


@given(writes, st.integers(0, 2500), st.integers(1, 200))
def test_from_any_cursor_each_byte_is_right_or_accounted_for(outputs, cursor, most):
    with tempfile.TemporaryDirectory() as scratch:
        spool = Spool(Path(scratch, "spool"))
        asyncio.run(fill(spool, outputs))
        wanted = spread(outputs)[cursor:]
        for each in (spool, Spool.load(Path(scratch, "spool"))):
            found = spread(drain(reading(each, cursor), most))
            assert all(item in (None, right) for item, right in zip(found, wanted, strict=True))
            assert found[-1:] == wanted[-1:]
            assert each.disk_bytes < 400 + 175
        assert None not in spread(drain(reading(spool)))[:7]


@given(writes, st.integers(0, 500), st.integers(0, 2500), st.integers(1, 200))
def test_chunks_taken_from_their_files_are_those_that_reading_gives(outputs, cursor, end, most):
    with tempfile.TemporaryDirectory() as scratch:
        spool = Spool(Path(scratch, "spool"))
        asyncio.run(fill(spool, outputs))
        reader, pieces = reading(spool, cursor), []
        while reader.cursor < min(end, spool.cursor):
            with reader.stored(most, end=end) as stored:
                if stored:
                    assert len(stored.data) <= most
                    pieces.append(Chunk(stored.stream, stored.data.read(), stored.cursor))
                else:
                    pieces += reader.read(most, end=end)
            assert pieces[-1].cursor == reader.cursor == reader.hold.cursor
        assert spread(pieces) == spread(drain(reading(spool, cursor)))[: max(end - cursor, 0)]


@pytest.mark.anyio
async def test_a_stored_chunk_outlives_its_segment(tmp_path):
    await fill(spool := Spool(tmp_path), lines(2))
    with reading(spool, patience_s=0).stored(1000) as stored:
        assert spool.drop_segment()
        assert stored.data.read() == bytes(90)


@pytest.mark.anyio
async def test_a_record_that_a_crash_cut_short_is_not_sent_from_its_file(tmp_path):
    await fill(Spool(tmp_path), lines(1))
    os.truncate(tmp_path / "0", 50)
    with reading(Spool.load(tmp_path, exit_cursor=90)).stored(1000) as stored:
        assert stored is None


@pytest.mark.anyio
async def test_a_reader_may_resume_beyond_a_record_that_a_crash_cut_short(tmp_path):
    await fill(Spool(tmp_path), [(Stream.STDOUT, bytes(60)), (Stream.STDERR, bytes(60))])
    os.truncate(tmp_path / "0", 50)
    assert drain(reading(Spool.load(tmp_path, exit_cursor=120), 70)) == [Dropped(50, 120)]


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
        assert spread(drain(reading(spool))) == spread(outputs)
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
        assert spread(drain(reading(spool))) == spread(outputs)


@pytest.mark.anyio
@pytest.mark.parametrize(("patience_s", "holds"), [(60, True), (0, False)])
async def test_a_reader_holds_the_writer_for_as_long_as_its_patience(tmp_path, patience_s, holds):
    spool, outputs = Spool(tmp_path / "spool"), lines(12)
    reader = reading(spool, patience_s=patience_s)
    writing = asyncio.create_task(fill(spool, outputs))
    await asyncio.sleep(0.01)
    assert writing.done() != holds
    pieces = drain(reader)
    while not writing.done():
        await asyncio.sleep(0)
        pieces += drain(reader)
    assert (spread(pieces) == spread(outputs)) == holds


@pytest.mark.anyio
async def test_what_was_sent_is_kept_until_it_is_confirmed(tmp_path):
    spool, outputs = Spool(tmp_path), lines(7)
    lost = reading(spool, name="r")
    writing = asyncio.create_task(fill(spool, outputs))
    assert await held_up(writing)
    drain(lost)
    lost.close(cut_off=True)
    assert await held_up(writing)
    pieces = drain(again := reading(spool, name="r"))
    spool.holds.confirm("r", again.cursor, done=False)
    await writing
    assert spread(pieces + drain(again)) == spread(outputs)


@pytest.mark.anyio
@pytest.mark.parametrize("restart", [False, True])
async def test_a_reader_that_never_comes_back_is_given_up(tmp_path, monkeypatch, restart):
    grace = "STALLED_GRACE_S" if restart else "RECONNECT_GRACE_S"
    monkeypatch.setattr(spool_holds, grace, 1)
    spool = Spool(tmp_path)
    reading(spool, name="r").close(cut_off=True)
    if restart:
        spool = Spool.load(tmp_path)
        spool.holds.restore(time.monotonic())
    writing = asyncio.create_task(fill(spool, lines(12)))
    assert await held_up(writing)
    await asyncio.wait_for(writing, 30)
    assert not (tmp_path / spool_holds.NOTE).exists()


@pytest.mark.anyio
async def test_a_spool_that_has_dropped_everything_still_knows_its_place(tmp_path):
    await fill(spool := Spool(tmp_path), lines(3))
    while spool.drop_segment():
        pass
    loaded = Spool.load(tmp_path)
    assert (loaded.cursor, loaded.attach_offset) == (270, 3)
    await fill(loaded, [(Stream.STDERR, b"a")])
    assert drain(reading(loaded)) == [Dropped(270, 270), Chunk(Stream.STDERR, b"a", 271)]


@pytest.mark.anyio
@pytest.mark.parametrize("ending", [False, True])
async def test_a_full_disk_holds_a_command_up_unless_it_is_ending(tmp_path, monkeypatch, ending):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "full")

    spool = Spool(tmp_path / "spool")
    await fill(spool, [(Stream.STDOUT, b"a")])
    with monkeypatch.context() as full:
        full.setattr(os, "pwritev", refuse)
        writing = asyncio.create_task(fill(spool, [(Stream.STDOUT, b"bbc")]))
        assert await held_up(writing)
        if ending:
            spool.hurry()
            await writing
    await writing
    await fill(spool, [(Stream.STDERR, b"d")])
    middle = Dropped(3, 4) if ending else Chunk(Stream.STDOUT, b"bbc", 4)
    pieces = [Chunk(Stream.STDOUT, b"a", 1), middle, Chunk(Stream.STDERR, b"d", 5)]
    assert drain(reading(spool)) == pieces
