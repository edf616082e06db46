"""Misdirection, smuggling and floods."""

import asyncio
import contextlib
import ssl

import pytest
from h2 import events
from h2.errors import ErrorCodes

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.keys import Authority
from pinfold.model.egress.policy import Reply, Rule
from tests.support.upstreams import Listener, server_context
from tests.unit.host.network.broker.rig import CA, CA_KEY, HOST, INJECT, client_context

pytestmark = pytest.mark.anyio

GET = "GET / HTTP/1.1\r\nHost: HOST\r\n"
POST = "POST / HTTP/1.1\r\nHost: HOST\r\n"
REFUSED = [
    (421, "GET / HTTP/1.1\r\nHost: other.test\r\n"),
    (421, "GET / HTTP/1.1\r\nHost: localhost:1\r\n"),
    (421, "GET / HTTP/1.1\r\nHost: HOST@other.test\r\n"),
    (421, "GET SCHEME://other.test/ HTTP/1.1\r\nHost: HOST\r\n"),
    (400, GET + "Host: other.test\r\n"),
    (400, "GET / HTTP/1.0\r\n"),
    (400, "GET @other.test/ HTTP/1.1\r\nHost: HOST\r\n"),
    (400, "GET /a#/../b HTTP/1.1\r\nHost: HOST\r\n"),
    (405, "CONNECT HOST HTTP/1.1\r\nHost: HOST\r\n"),
    (405, "TRACE / HTTP/1.1\r\nHost: HOST\r\n"),
    (405, "track / HTTP/1.1\r\nHost: HOST\r\n"),
    (405, POST + "X-HTTP-Method-Override: TRACE\r\n"),
    (400, POST + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n"),
    (400, POST + "Content-Length: 1\r\nContent-Length: 2\r\n"),
    (501, POST + "Transfer-Encoding: xchunked\r\n"),
    (400, GET + "A: b\x01c\r\n"),
    (431, GET + "A: b\r\n" * limits.HEADER_COUNT),
    (431, GET + f"A: {'b' * limits.HEAD_SIZE}\r\n"),
]


@pytest.mark.parametrize("tls", [True, False])
async def test_bad_requests_are_refused_before_any_dial(start, tls):
    rig = await start(rules=[INJECT] if tls else [], tls=tls)
    for status, head in REFUSED:
        output = await rig.raw(head.replace("SCHEME", "https" if tls else "http") + "\r\n")
        assert output.startswith(b"HTTP/1.1 %d" % status), head[:80]
        assert b"pinfold: " in output
    assert not rig.dialled


async def test_every_request_of_a_connection_is_held_to_the_host(start):
    rig = await start(rules=(), tls=False)
    upgrade = "Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n"
    output = await rig.raw(GET + upgrade + "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n")
    assert b"HTTP/1.1 421" in output
    assert [call.all("upgrade") for call in rig.calls] == [[]]


async def test_a_refused_websocket_opens_no_tunnel(start):
    rig = await start()
    upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    assert b"HTTP/1.1 405" in await rig.raw(GET + upgrade + "TRACE" + GET[3:] + "\r\n")
    assert len(rig.calls) == 1


async def test_the_handshake_must_name_the_host(start):
    rig = await start()
    context = client_context()
    context.check_hostname = False
    with pytest.raises((ssl.SSLError, ConnectionError)):
        await asyncio.open_connection(
            "127.0.0.1", rig.port, ssl=context, server_hostname="other.test"
        )


async def test_http2_cannot_misdirect_or_smuggle(start):
    rig = await start()
    attempts = [
        {"authority": "other.test"},
        {"headers": [("host", "other.test")]},
        {"scheme": "http"},
        {"method": "TRACE"},
        {"method": "GET / HTTP/1.1"},
        {"path": "/ HTTP/1.1"},
        {"path": "https://other.test/"},
        {"headers": [("a", "b\r\nHost: other.test")]},
        {"headers": [("a(b", "c")]},
        {"headers": [("transfer-encoding", "chunked")]},
        {"headers": [("content-length", "5")]},
        {"headers": [("content-length", "+0")]},
        {"headers": [("a", "b" * 4000)] * 20},
    ]
    for attempt in attempts:
        client = await rig.http2()
        client.request(**attempt)
        assert await client.outcome() in (None, 400, 405, 421), attempt
    assert not rig.dialled


async def test_a_body_cannot_outrun_or_fall_short_of_its_length(start, back):
    rig = await start(back=back)
    for data in (b"12345GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n", b"1"):
        client = await rig.http2()
        stream = client.request([("content-length", "5")], end=False)
        client.http.send_data(stream, data)
        client.http.send_headers(stream, [("a", "b")], end_stream=True)
        assert await client.outcome() in (None, 400)
    assert "/smuggled" not in [call.target for call in rig.calls]


async def test_no_secret_follows_a_body_that_the_server_may_have_ignored(start):
    rig = await start()
    client = rig.client()
    await client.request("GET", "/", content=b"POST /comments HTTP/1.1\r\n")
    await client.get("/")
    assert rig.upstream.connections == 2


async def test_rapid_resets_end_the_connection(start):
    client = await (await start(back="2")).http2()
    for _ in range(limits.RESET_BURST * 5):
        client.http.reset_stream(client.request(end=False))
    ending = await client.next(events.ConnectionTerminated)
    assert ending.error_code == ErrorCodes.ENHANCE_YOUR_CALM


async def test_streams_are_limited(start):
    client = await (await start(back="2")).http2()
    for _ in range(limits.STREAMS + 1):
        client.request(end=False)
    assert await client.outcome() is None


async def test_endless_continuation_frames_end_the_connection(start):
    client = await (await start()).http2()
    frames = [(16384).to_bytes(3) + bytes([kind, 0, 0, 0, 0, 1]) for kind in (1, 9, 9, 9, 9)]
    client.writer.write(client.http.data_to_send() + bytes(16384).join([*frames, b""]))
    ending = await client.next(events.ConnectionTerminated)
    assert ending.error_code == ErrorCodes.ENHANCE_YOUR_CALM


async def test_a_flood_lets_the_loop_turn(start, monkeypatch):
    monkeypatch.setattr(limits, "TURN_TIME", 0)
    rig = await start(rules=[Rule(reply=Reply(204))], tls=False)
    chunks = "Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n" + "1\r\nx\r\n" * 2000
    flood = asyncio.create_task(rig.raw(POST + chunks + "0\r\n\r\n"))
    turns = 0
    while not flood.done():
        turns += 1
        await asyncio.sleep(0)
    assert turns > 2000


@pytest.mark.parametrize(
    ("limit", "sent"),
    [("HANDSHAKE_TIME", None), ("HEAD_TIME", "GET /"), ("IDLE_TIME", GET + "\r\n")],
)
async def test_a_silent_connection_is_closed(start, monkeypatch, limit, sent):
    monkeypatch.setattr(limits, limit, 0.05)
    rig = await start(lambda call: asyncio.Event().wait(), (), tls=sent is None)
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    writer.write((sent or "").replace("HOST", HOST).encode())
    with contextlib.suppress(ConnectionError):
        assert await reader.read() == b""
    writer.close()


@pytest.mark.parametrize("cause", ["cancelled", "client left"])
async def test_the_end_of_one_side_cuts_the_other(start, back, cause):
    asked, cut = asyncio.Event(), asyncio.Event()

    async def wait(reader, writer):
        with contextlib.suppress(OSError):
            while await reader.read(1 << 16):
                asked.set()
        cut.set()

    context = server_context(HOST, ["h2" if back == "2" else "http/1.1"])
    rig = await start(upstream=Listener(wait, context))
    client = await rig.http2()
    client.request()
    client.writer.write(client.http.data_to_send())
    await asked.wait()
    (rig.serving[0].cancel if cause == "cancelled" else client.writer.close)()
    await cut.wait()
    await asyncio.wait(rig.serving)


def test_the_cache_of_leaves_is_bounded(monkeypatch):
    monkeypatch.setattr(limits, "CACHED_LEAVES", 2)
    authority = Authority(CA, CA_KEY)
    kept, dropped = authority.context("a.test"), authority.context("10.0.0.1")
    assert authority.context("a.test") is kept
    authority.context("a" * 63 + ".long.test")
    assert authority.context("a.test") is kept
    assert authority.context("10.0.0.1") is not dropped
