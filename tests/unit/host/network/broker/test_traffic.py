"""Honest traffic passes, from real clients, in every mix of versions."""

import asyncio
import base64
import gzip
import json
import random

import pytest
from h2 import events
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from pinfold.host.network.broker import limits
from pinfold.model.egress.policy import Rule
from tests.support.upstreams import Listener, git_app, server_context
from tests.unit.host.network.broker.rig import BEARER, HOST, INJECT, SECRET, client_context, run

pytestmark = pytest.mark.anyio


async def mirror(call):
    await call.start(200, [])
    while piece := await call.pieces.get():
        await call.send(piece)
    await call.end(call.trailers)


async def test_curl_gets_a_secret_added_and_never_sees_it(start, front, back):
    rig = await start(back=back)
    output = await rig.curl("/a?q=1", "-i", f"--http{front}", "-H", "Authorization: mine")
    assert output.startswith(f"HTTP/{front} 200".encode())
    assert SECRET.encode() not in output
    assert output.count(b"*" * len(BEARER)) == 2
    [call] = rig.calls
    assert (call.version, call.target, call.all("authorization")) == (back, "/a?q=1", [BEARER])
    assert rig.log.up > 0
    assert rig.log.down > len(BEARER)


@pytest.mark.parametrize("header", ["Expect: 100-continue", "Transfer-Encoding: chunked"])
async def test_large_bodies_pass_both_ways(start, front, back, header):
    async def app(call):
        await call.reply(await call.body())

    rig = await start(app, back=back)
    data = random.Random(1).randbytes(5 << 20)
    options = [f"--http{front}", "-H", header, "--expect100-timeout", "600", "--data-binary", "@-"]
    assert await rig.curl("/", *options, stdin=data) == data


async def test_connections_are_kept_alive(start, front, back):
    rig = await start(back=back)
    client = rig.client(front)
    for method in ("GET", "HEAD", "POST", "GET"):
        response = await client.request(method, "/", content=b"x" if method == "POST" else None)
        assert response.status_code == 200
    assert (len(rig.serving), rig.upstream.connections) == (1, 1)


async def test_streams_run_side_by_side(start, back):
    everyone = asyncio.Barrier(40)

    async def app(call):
        await everyone.wait()
        await call.reply(call.target.encode())

    rig = await start(app, back=back)
    client = rig.client("2")
    responses = await asyncio.gather(*(client.get(f"/{n}") for n in range(40)))
    assert [response.text for response in responses] == [f"/{n}" for n in range(40)]
    assert rig.upstream.connections == (1 if back == "2" else 40)


async def test_an_event_arrives_before_the_next_is_sent(start, front, back, monkeypatch):
    monkeypatch.setattr(limits, "HOLD_TIME", 3600)
    seen = asyncio.Queue()

    async def app(call):
        await call.start(200, [("content-type", "text/event-stream")])
        for number in range(3):
            await call.send(b"data: %d sk-\n\n" % number)
            await seen.get()
        await call.end([])

    rig = await start(app, back=back)
    async with rig.client(front).stream("GET", "/") as response:
        async for piece in response.aiter_raw():
            assert piece.endswith(b" sk-\n\n")
            seen.put_nowait(piece)


async def test_a_stream_without_line_breaks_is_not_held_for_good(start):
    async def app(call):
        await call.start(200, [])
        await call.send(b"prompt> " + SECRET[:9].encode())

    rig = await start(app, back="2")
    async with rig.client().stream("GET", "/") as response:
        assert await anext(response.aiter_raw()) == b"prompt> "


async def test_grpc_converses_and_keeps_its_trailers(start, back, monkeypatch):
    monkeypatch.setattr(limits, "HOLD_TIME", 3600)

    async def app(call):
        await call.start(200, [("content-type", "application/grpc")])
        while piece := await call.pieces.get():
            await call.send(piece)
        await call.end([("grpc-status", "0"), ("grpc-message", SECRET), *call.trailers])

    rig = await start(app, back=back)
    client = await rig.http2()
    stream = client.request([("te", "trailers")], end=False)
    for text, expected in [(SECRET[:5], SECRET[:5]), (SECRET, "*" * len(SECRET))]:
        prefix = len(text).to_bytes(5)
        client.http.send_data(stream, prefix + text.encode())
        assert (await client.next(events.DataReceived)).data == prefix + expected.encode()
    client.http.send_headers(stream, [("x-sum", "7")], end_stream=True)
    trailers = dict((await client.next(events.TrailersReceived)).headers)
    assert trailers == {b"grpc-status": b"0", b"grpc-message": b"*" * len(SECRET), b"x-sum": b"7"}
    assert rig.calls[0].header("te") == "trailers"


async def test_trailers_pass_over_http1(start, back):
    rig = await start(mirror, back=back)
    output = await rig.raw(
        "POST / HTTP/1.1\r\nHost: HOST\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
        "2\r\nhi\r\n0\r\nx-sum: 7\r\nAuthorization: mine\r\nX-HTTP-Method: DELETE\r\n\r\n"
    )
    assert output.endswith(b"0\r\nx-sum: 7\r\n\r\n")
    assert rig.calls[0].trailers == [("x-sum", "7")]


async def test_a_client_that_does_not_read_stalls_the_server(start, front, back):
    sent, stalled = 0, asyncio.Event()

    async def app(call):
        nonlocal sent
        await call.start(200, [])
        try:
            while sent < 256 << 20:
                await asyncio.wait_for(call.send(bytes(1 << 16)), 0.25)
                sent += 1 << 16
        finally:
            stalled.set()

    rig = await start(app, back=back)
    async with rig.client(front).stream("GET", "/"):
        await stalled.wait()
    assert sent < 64 << 20


async def test_node_fetch(start):
    async def app(call):
        body = gzip.compress(call.header("authorization").encode() + await call.body())
        await call.reply(body, headers=[("content-encoding", "gzip")])

    rig = await start(app, back="2")
    script = (
        f"fetch('{rig.url}', {{method: 'POST', body: '!'}}).then(r => r.text()).then(console.log)"
    )
    output = await run("node", "-e", script, NODE_EXTRA_CA_CERTS=str(rig.ca_path))
    assert output == b"*" * len(BEARER) + b"!\n"


async def test_git_clones_with_a_gzipped_post_and_brokered_basic_auth(start, tmp_path):
    await run("git", "init", "-q", "--bare", "-b", "b0", tmp_path / "repo.git")
    # Enough branches that git compresses its list of wants.
    commits = "".join(
        f"commit refs/heads/b{n}\ncommitter A <a@example.com> {n} +0000\ndata 0\n"
        f"M 644 inline file\ndata 2\n{n:02}\n"
        for n in range(60)
    )
    await run("git", "-C", tmp_path / "repo.git", "fast-import", stdin=commits.encode())
    basic = "Basic " + base64.b64encode(f"git:{SECRET}".encode()).decode()
    rig = await start(git_app(tmp_path, basic), [Rule(headers={"Authorization": basic})])
    url = f"{rig.url}/repo.git"
    await run("git", "clone", url, tmp_path / "clone", GIT_SSL_CAINFO=str(rig.ca_path))
    assert (tmp_path / "clone/file").read_text() == "00"
    assert "gzip" in [call.header("content-encoding") for call in rig.calls]


class EchoingSocket:
    def __init__(self, context):
        self._context = context

    async def __aenter__(self):
        self._server = await serve(self._talk, "127.0.0.1", 0, ssl=self._context)
        self.port = self._server.sockets[0].getsockname()[1]

    async def __aexit__(self, *_):
        self._server.close()
        await self._server.wait_closed()

    async def _talk(self, socket):
        greeting = socket.request.headers.get("authorization", "none")
        await socket.send([greeting[:12], greeting[12:]])
        async for message in socket:
            await socket.send(message)


@pytest.mark.parametrize("tls", [True, False])
async def test_websockets(start, tls):
    upstream = EchoingSocket(server_context(HOST, ["h2", "http/1.1"]) if tls else None)
    rig = await start(rules=[INJECT] if tls else [], tls=tls, upstream=upstream)
    context = client_context() if tls else None
    async with connect("ws" + rig.url[4:], ssl=context, proxy=None) as socket:
        assert await socket.recv() == ("*" * len(BEARER) if tls else "none")
        assert bool(socket.protocol.extensions) != tls
        for message in (SECRET[:7], random.Random(1).randbytes(300_000), ""):
            await socket.send(message)
            assert await socket.recv() == message
        await (await socket.ping())
    assert socket.close_code == 1000


async def test_a_plain_relay_changes_nothing(start):
    rig = await start(rules=(), tls=False)
    headers = {"Accept-Encoding": "br", "Range": "bytes=1-2"}
    seen = (await rig.client().post("/a/../b//c;d?e", headers=headers, content="x")).json()
    assert (seen["headers"]["accept-encoding"], seen["headers"]["range"]) == ("br", "bytes=1-2")
    output = await rig.ask("GET /a/../%62//c;d?e")
    assert json.loads(output.partition(b"\r\n\r\n")[2])["target"] == "/a/../%62//c;d?e"


async def test_an_answer_that_comes_before_the_upload_ends_is_delivered(start, front, back):
    rig = await start(lambda call: call.reply(b"too big", 413), back=back)
    options = [f"--http{front}", "-H", "Expect:", "--data-binary", "@-"]
    assert await rig.curl("/", *options, stdin=bytes(3 << 20)) == b"too big"


async def test_a_get_is_retried_when_the_server_drops_a_kept_connection(start):
    async def once(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")

    client = (await start(upstream=Listener(once, server_context(HOST)))).client()
    statuses = [(await client.request(m, "/")).status_code for m in ("GET", "GET", "POST")]
    assert statuses == [204, 204, 502]


async def test_a_response_survives_the_servers_graceful_goaway(start):
    def frame(kind, flags, stream, payload):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    async def retire(reader, writer):
        writer.write(frame(4, 0, 0, b""))
        await reader.readuntil(b"/goodbye")
        writer.write(frame(7, 0, 0, (1).to_bytes(4) + bytes(4)))
        writer.write(frame(1, 4, 1, b"\x88") + frame(0, 1, 1, b"done"))
        await reader.read()

    client = (await start(upstream=Listener(retire, server_context(HOST, ["h2"])))).client()
    assert [(await client.get("/goodbye")).text for _ in range(2)] == ["done", "done"]
