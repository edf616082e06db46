"""The framing from both ends: any way of cutting the stream works, and nonsense harms nothing."""

import asyncio
import contextlib
import io
import itertools
import os
import random
import re
import signal
import socket
import stat
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.host.guest import wire
from pinfold.host.guest.link import FRAMES_PER_TURN, Guest, new_channel_number
from pinfold.host.guest.wire import Frame, FrameDecoder, Kind, SpawnFlag
from pinfold.model.errors import PinfoldError
from pinfold.model.machine.execution import FileEntry, Identity, Program
from tests.support.checkout import CHECKOUT

pytestmark = pytest.mark.anyio

CAT = Program(["/bin/cat"], Identity("app"), "/", {}, stdin=True)
cuts = st.lists(st.integers(1, 300), min_size=1, max_size=20)
numbers = st.integers(0, 3) | st.integers(0, 200) | st.integers(0, 2**64 - 1)


def pieces(data, sizes):
    for size in itertools.cycle(sizes):
        if not data:
            return
        yield data[:size]
        data = data[size:]


def frames_from(connection):
    decoder = FrameDecoder()
    while count := connection.recv_into(decoder.space()):
        yield from decoder.advance(count)


def test_both_ends_define_the_same_constants():
    header = (CHECKOUT / "guest/wire.h").read_text()
    kinds = header[header.index("enum kind") : header.index("enum spawn_flag")]
    assert {n: int(v) for n, v in re.findall(r"(\w+) = (\d+),", kinds)} == dict(Kind.__members__)
    for name in ("MAX_REQUEST_BYTES", "MAX_EVENT_BYTES", "OUTPUT_WINDOW", "INPUT_WINDOW"):
        number, shift = re.search(rf"{name} \((\d+)u << (\d+)\)", header).groups()
        assert int(number) << int(shift) == getattr(wire, name)


@pytest.mark.slow
def test_the_guest_builds_for_arm64(tmp_path):
    output = f"b.Path('{tmp_path}/guest')"
    build = f"import hatch_build as b; b.compile_program('guest', 'aarch64', {output})"
    subprocess.run([sys.executable, "-c", build], cwd=CHECKOUT, check=True)
    assert (tmp_path / "guest").read_bytes()[18] == 183  # EM_AARCH64


@given(st.lists(st.builds(Frame, st.integers(0, 99), numbers, numbers, st.binary())), cuts)
def test_the_host_decodes_frames_however_they_are_cut(frames, sizes):
    decoder, decoded = FrameDecoder(), []
    for piece in pieces(b"".join(frame.encode() for frame in frames), sizes):
        source = io.BytesIO(piece)
        while count := source.readinto(decoder.space()):
            decoded += decoder.advance(count)
    assert decoded == frames


async def test_the_guest_decodes_frames_however_they_are_cut(guest, bench):
    @settings(max_examples=40)
    @given(st.lists(st.binary(min_size=1, max_size=2000), max_size=8), cuts)
    def check(chunks, sizes):
        number, offsets = new_channel_number(), itertools.accumulate(map(len, chunks), initial=0)
        frames = [Frame(Kind.SPAWN, number, 0, wire.spawn_request(CAT, SpawnFlag(0)))]
        frames += [Frame(Kind.INPUT, number, *each) for each in zip(offsets, chunks, strict=False)]
        frames += [Frame(Kind.END_INPUT, number)]
        with bench.dial() as connection:
            for piece in pieces(b"".join(frame.encode() for frame in frames), sizes):
                connection.sendall(piece)
            answers = itertools.takewhile(lambda f: f.kind != Kind.EXITED, frames_from(connection))
            echoed = b"".join(frame.payload for frame in answers if frame.kind == Kind.STDOUT)
        assert echoed == b"".join(chunks)

    check()


async def test_an_upload_is_whole_however_its_frames_are_cut(guest, bench):
    """Part of it goes to the pipe as it arrives, and part waits in the guest for room there."""
    unpack = Program(["pinfold-guest", "unpack", "/tmp", "0"], CAT.identity, "/", {}, stdin=True)
    content = random.Random(2).randbytes(400_000)
    entry = wire.upload_entry(FileEntry("file", stat.S_IFREG | 0o644, len(content)))
    large_cuts = st.lists(st.integers(1, 30) | st.integers(1, 300_000), max_size=6)

    @settings(max_examples=20)
    @given(large_cuts, large_cuts)
    def check(frame_sizes, sizes):
        number = new_channel_number()
        chunks = [*pieces(entry + content + wire.END_OF_UPLOAD, [*frame_sizes, 50_000])]
        offsets = itertools.accumulate(map(len, chunks), initial=0)
        frames = [Frame(Kind.INPUT, number, *each) for each in zip(offsets, chunks, strict=False)]
        with bench.dial() as connection:
            request = wire.spawn_request(unpack, SpawnFlag.APPLET)
            connection.sendall(Frame(Kind.SPAWN, number, 0, request).encode())
            answers = frames_from(connection)
            next(frame for frame in answers if frame.kind == Kind.STARTED)
            for piece in pieces(b"".join(frame.encode() for frame in frames), [*sizes, 50_000]):
                connection.sendall(piece)
            next(frame for frame in answers if frame.kind == Kind.EXITED)
        assert (bench.work / "file").read_bytes() == content
        (bench.work / "file").unlink()

    check()


async def test_no_page_of_the_host_reaches_an_applet_that_is_not_hidden(guest, bench, tmp_path):
    """A process could take it from the applet's pipe and keep it, outside its memory limit.

    A page that is sent from a file shows whether it was copied, since it changes with the file.
    """
    unpack = Program(["pinfold-guest", "unpack", "/tmp", "0"], CAT.identity, "/", {}, stdin=True)
    size, source = 40_000, tmp_path / "source"
    source.write_bytes(b"a" * size)
    entry = wire.upload_entry(FileEntry("file", stat.S_IFREG | 0o644, size))
    with bench.dial() as connection, source.open("r+b", buffering=0) as file:
        answers = frames_from(connection)

        def send(kind, offset, payload):
            connection.sendall(Frame(kind, 1, offset, payload).encode())

        send(Kind.SPAWN, 0, wire.spawn_request(unpack, SpawnFlag.APPLET))
        next(frame for frame in answers if frame.kind == Kind.STARTED)
        send(Kind.SIGNAL, 0, wire.SIGNAL_REQUEST.pack(signal.SIGSTOP, 0))
        send(Kind.INPUT, 0, entry)
        connection.sendall(wire.HEADER.pack(Kind.INPUT, size, 1, len(entry)))
        connection.sendfile(file)
        all_taken = wire.INPUT_STATE.pack(end := len(entry) + size, end, False)
        next(frame for frame in answers if frame.payload == all_taken)
        os.pwrite(file.fileno(), b"b" * size, 0)
        send(Kind.SIGNAL, 0, wire.SIGNAL_REQUEST.pack(signal.SIGCONT, 0))
        send(Kind.INPUT, end, wire.END_OF_UPLOAD)
        next(frame for frame in answers if frame.kind == Kind.EXITED)
    assert set((bench.work / "file").read_bytes()) == set(b"a")


async def test_input_that_a_lost_link_cut_short_goes_on_from_its_last_byte(guest, bench):
    with bench.dial() as connection:
        connection.sendall(
            Frame(Kind.SPAWN, 1, 0, wire.spawn_request(CAT, SpawnFlag.DURABLE)).encode()
            + Frame(Kind.INPUT, 1, 0, b"one two").encode()[:-3]
        )
        next(frame for frame in frames_from(connection) if frame.kind == Kind.STDOUT)
    link = await bench.connect()
    channel = link.attach(1, 0)
    await channel.write(b"one two", offset=0)
    channel.end_input()
    *outputs, _ = [event async for event in channel.events()]
    link.close()
    assert b"".join(each.data for each in outputs) == b"one two"


spawns = st.builds(
    lambda flags, argc, envc, strings: (
        wire.SPAWN_REQUEST.pack(flags, argc, envc, 0, 0, 1, argc % 3, 0, 0, 0) + strings
    ),
    st.sampled_from([0, 2, 4, 6]),
    st.integers(0, 3) | st.just(2**32 - 1),
    st.integers(0, 3) | st.just(2**32 - 1),
    st.lists(st.sampled_from([b"app", b"/", b"/bin/cat", b"", b"A=b"]), max_size=7).map(b"\0".join),
)
requests = st.builds(
    Frame, st.integers(0, 12), st.integers(0, 3), numbers, st.binary(max_size=40) | spawns
).map(Frame.encode)


async def test_the_guest_survives_any_requests(guest, bench):
    @settings(max_examples=300)
    @given(st.booleans(), st.lists(requests | st.binary(max_size=60), max_size=8))
    def check(with_channel, nonsense):
        opening = Frame(Kind.SPAWN, 1, 0, wire.spawn_request(CAT, SpawnFlag(0))).encode()
        with bench.dial() as connection, contextlib.suppress(ConnectionError):
            connection.sendall(opening * with_channel + b"".join(nonsense))
            connection.shutdown(socket.SHUT_WR)
            list(frames_from(connection))
        with bench.dial() as connection:
            assert next(frames_from(connection))[:3] == (Kind.HELLO, 0, wire.VERSION)

    check()


@st.composite
def guest_talk(draw):
    """Mostly in order, or nothing would get past the first check."""
    data, offset = b"", 0
    for _ in range(draw(st.integers(0, 6))):
        kind = draw(st.sampled_from([k for k in Kind if k >= Kind.HELLO]) | st.integers(0, 99))
        payload = draw(
            st.sampled_from([0, 8, 16, 24]).flatmap(lambda n: st.binary(min_size=n, max_size=n))
        )
        data += Frame(kind, 1, draw(st.just(offset) | numbers), payload).encode()
        offset += wire.HEADER.size + len(payload)
    return data + draw(st.binary(max_size=30))


async def _against(talk):
    """Run a command on a guest that says `talk` and hangs up. Returns why the link ended."""
    ours, theirs = socket.socketpair()
    faults = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
    theirs.sendall(Frame(Kind.HELLO, 0, wire.VERSION).encode())
    guest = await Guest.connect(ours)
    running = asyncio.create_task(guest.run(1, CAT))
    await asyncio.sleep(0)
    with theirs:
        theirs.setblocking(False)
        with contextlib.suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(theirs, talk)
            theirs.shutdown(socket.SHUT_WR)
        reason = await guest.closed
    with contextlib.suppress(PinfoldError):
        async for _ in (await running).events():
            pass
    assert faults == []
    return reason


@settings(max_examples=300)
@given(guest_talk())
def test_the_host_survives_any_guest(talk):
    assert asyncio.run(_against(talk)).startswith("its first process")


def test_the_host_holds_no_more_than_a_window_of_output():
    size = wire.HEADER.size + wire.MAX_EVENT_BYTES
    flood = [Frame(Kind.STARTED, 1)] + [
        Frame(Kind.STDOUT, 1, wire.HEADER.size + n * size, bytes(wire.MAX_EVENT_BYTES))
        for n in range(8)
    ]
    assert "past the window" in asyncio.run(_against(b"".join(f.encode() for f in flood)))


async def test_a_flood_of_tiny_frames_is_taken_in_turns():
    count, size = 20 * FRAMES_PER_TURN, wire.HEADER.size + 1
    flood = [Frame(Kind.STDOUT, 1, wire.HEADER.size + n * size, b"x") for n in range(count)]
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(Frame(Kind.HELLO, 0, wire.VERSION).encode())
        guest = await Guest.connect(ours)
        channel = guest.attach(1, 0)
        theirs.sendall(b"".join(frame.encode() for frame in [Frame(Kind.STARTED, 1), *flood]))
        batches = []
        while sum(batches) < count:
            batches.append(len(await channel.receive()))
        guest.close()
    assert max(batches) <= 2 * FRAMES_PER_TURN


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_gathering_ends_and_loses_nothing_when_no_more_comes(hangs_up):
    talk = [Frame(Kind.STARTED, 1), Frame(Kind.STDOUT, 1, wire.HEADER.size, b"last")]
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(Frame(Kind.HELLO, 0, wire.VERSION).encode())
        guest = await Guest.connect(ours)
        channel = guest.attach(1, 0)
        theirs.sendall(b"".join(frame.encode() for frame in talk))
        if hangs_up:
            theirs.shutdown(socket.SHUT_WR)
            await guest.closed
        await asyncio.wait_for(channel.gather(), 20)
        assert [output.data for output in await channel.receive()] == [b"last"]
        guest.close()


async def test_reports_of_culled_daemons_cannot_pile_up():
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(Frame(Kind.HELLO, 0, wire.VERSION).encode())
        guest = await Guest.connect(ours)
        theirs.sendall(b"".join(Frame(Kind.CULLED, number).encode() for number in range(1, 50)))
    await guest.closed
    assert [number async for number in guest.culled()] == [1]


def test_the_host_refuses_a_huge_frame_before_it_arrives():
    assert "a frame of" in asyncio.run(_against(wire.HEADER.pack(Kind.STDOUT, 2**31, 1, 0)))


@pytest.mark.parametrize("version", [1, wire.VERSION])
async def test_a_guest_that_says_nothing_holds_a_stop_only_for_its_grace(version):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(Frame(Kind.HELLO, 0, version).encode())
        guest = await Guest.connect(ours)
        await asyncio.wait_for(guest.terminate(50), 20)
        assert next(frames_from(theirs)).kind == (Kind.SPAWN if version == 1 else Kind.TERMINATE)
        guest.close()
