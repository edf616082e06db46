"""The gateway's memory: windows that grow for those who read, and bounds on those who do not."""

import asyncio
import contextlib
import os
import socket
import struct
import threading

import pytest
from h2.connection import H2Connection

from pinfold.host.network import Limits
from pinfold.host.network.broker import new_authority
from pinfold.model.egress.policy import Domain, Rule
from pinfold.model.units import KIB, MIB
from tests.support.network import ECHO_PORT, PUBLIC
from tests.support.standin import ALLOW_ALL, allow, echoes, eventually, read_to_end, request
from tests.system.network.gauges import resident_bytes, socket_bytes

pytestmark = pytest.mark.anyio

BROKERED = allow(Domain("app.test", (Rule(headers={"X-Key": "top-secret"}),)))
HEADS = {
    "http": b"HTTP/1.1 200 OK\r\nContent-Length: 4194304\r\n\r\n",
    "websocket": b"HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    + b"\x82\x7f"
    + (4 * MIB).to_bytes(8),
}


def sending(size, head=b""):
    """A server that answers anything with that much."""

    def answer(peer):
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 * KIB)
        peer.recv(4096)
        peer.sendall(head)
        for _ in range(size // (16 * KIB)):
            peer.sendall(bytes(16 * KIB))

    return answer


def ask(box, port):
    """For an answer of which the sandbox's own socket takes next to nothing."""
    stream = box.socket()
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 * KIB)
    stream.connect((PUBLIC, port))
    stream.send(b"\0")
    return stream


def offered_window(stream):
    """By its peer. The field is tcpi_snd_wnd."""
    return struct.unpack_from("I", stream.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 232), 228)[0]


def widest_window(internet, box):
    """That the gateway offers a server during one download. It is what fills a long path."""
    windows = []

    def answer(peer):
        peer.recv(1)
        for _ in range(48):
            peer.sendall(bytes(MIB))
            windows.append(offered_window(peer))

    stream = box.connect(PUBLIC, internet.serve(0, answer))
    stream.send(b"\0")
    assert len(read_to_end(stream)) == 48 * MIB
    return max(windows)


async def brokered_box(rig, **settings):
    certificate, key = new_authority("sandbox")
    box = await rig.box(BROKERED, ca_cert_pem=certificate, ca_key_pem=key, **settings)
    return box, certificate


async def test_a_download_gets_a_wide_window_among_idle_connections(rig, internet):
    box = await rig.box(ALLOW_ALL, buffer_bytes=128 * MIB)
    assert all(echoes(box.connect(PUBLIC, ECHO_PORT)) for _ in range(100))
    assert widest_window(internet, box) > 2 * MIB


@pytest.mark.parametrize("upload", [False, True], ids=["download", "upload"])
async def test_past_its_bound_a_sandbox_loses_connections_and_its_neighbour_nothing(
    rig, internet, upload
):
    hog, neighbour = await rig.box(ALLOW_ALL, buffer_bytes=4 * MIB), await rig.box(ALLOW_ALL)
    over = threading.Event()
    port = internet.serve(0, (lambda _: over.wait(60)) if upload else sending(MIB))
    for _ in range(200):
        with contextlib.suppress(ConnectionError):
            stream = ask(hog, port)
            if upload:
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 256 * KIB)
                stream.send(bytes(512 * KIB))
    cut, *_ = await eventually(lambda: hog.log(rule="buffer limit"))
    assert "held over 4M" in cut.detail
    await eventually(lambda: MIB < socket_bytes(rig.gateway_pid) < 4 * MIB)
    await eventually(lambda: rig.uncharged.of(hog.name) >= socket_bytes(rig.gateway_pid))
    assert widest_window(internet, neighbour) > 2 * MIB
    assert not await neighbour.log(rule="buffer limit")
    over.set()


async def test_past_the_bound_on_all_those_with_the_most_lose_connections(rig, internet):
    await rig.open(limits=Limits(all_buffer_bytes=8 * MIB))
    modest, *hogs = [await rig.box(ALLOW_ALL) for _ in range(6)]
    port = internet.serve(0, sending(256 * KIB))
    waiting = [ask(modest, port) for _ in range(3)]
    for hog in hogs * 40:
        ask(hog, port)

    async def reasons():
        return [entry.detail for hog in hogs for entry in await hog.log(rule="buffer limit")]

    assert "had the most when all connections held over 8M" in "".join(await eventually(reasons))
    await eventually(lambda: socket_bytes(rig.gateway_pid) < 8 * MIB)
    assert [len(read_to_end(stream)) for stream in waiting] == [256 * KIB] * 3


async def test_what_a_finished_connection_has_yet_to_deliver_is_counted_and_arrives(rig, internet):
    box = await rig.box(ALLOW_ALL)
    before = len(os.listdir(f"/proc/{rig.gateway_pid}/fd"))
    stream = ask(box, internet.serve(0, sending(32 * KIB)))
    stream.shutdown(socket.SHUT_WR)
    await eventually(lambda: box.log(open=False))
    await eventually(lambda: rig.uncharged.of(box.name) > 16 * KIB)
    assert len(read_to_end(stream)) == 32 * KIB
    await eventually(lambda: not rig.uncharged.of(box.name))
    assert len(os.listdir(f"/proc/{rig.gateway_pid}/fd")) <= before


@pytest.mark.parametrize("kind", HEADS)
async def test_brokered_answers_that_nobody_reads_are_bounded_and_counted(own_rig, internet, kind):
    box, authority = await brokered_box(own_rig, buffer_bytes=16 * MIB)
    port = internet.serve(0, sending(4 * MIB, HEADS[kind]), tls=True)
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n" if kind == "websocket" else b""
    question = request(f"app.test:{port}").replace(b"Connection: keep-alive\r\n", upgrade)

    def stall():
        with contextlib.suppress(OSError):
            stream = box.secure(box.connect("app.test", port), "app.test", authority)
            stream.sendall(question)
            return stream.recv(12)

    def grown():
        return resident_bytes(own_rig.gateway_pid) - before + socket_bytes(own_rig.gateway_pid)

    assert stall() == HEADS[kind][:12]
    before = resident_bytes(own_rig.gateway_pid)
    # Unbounded, these would hold about 80M. The gateway measures five times a second, and a
    # process seldom shrinks, so they come in bursts that are small however fast the machine is.
    for _ in range(9):
        for _ in range(10):
            stall()
        await asyncio.sleep(0.2)
    await eventually(lambda: box.log(rule="buffer limit"))
    await eventually(lambda: own_rig.uncharged.of(box.name) > 8 * MIB)
    assert grown() < 48 * MIB


async def test_http2_streams_that_never_end_are_counted_with_their_headers(rig, internet):
    box, authority = await brokered_box(rig, buffer_bytes=4 * MIB)
    over = threading.Event()
    port = internet.serve(0, lambda _: over.wait(60))
    stream = box.secure(box.connect("app.test", port), "app.test", authority, protocols=["h2"])
    http = H2Connection()
    http.initiate_connection()
    head = {":method": "GET", ":scheme": "https", ":authority": f"app.test:{port}", ":path": "/"}
    # After the first, each of these takes one byte to send.
    headers = [*head.items(), *[("x-filler", "x" * 300)] * 150]
    for number in range(1, 200, 2):
        http.send_headers(number, headers)
    stream.sendall(http.data_to_send())
    await eventually(lambda: box.log(rule="buffer limit"))
    over.set()
