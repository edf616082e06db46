"""Large bodies arrive whole and in order, whichever way the connection takes for each piece."""

import asyncio
import contextlib
import http.client
import os
import random
import socket
import ssl

import pytest
import uvicorn
import uvloop
from starlette.requests import ClientDisconnect
from uvicorn.server import ServerState

from pinfold.model.io.streams import FileRange
from pinfold.model.units import KIB, MIB
from pinfold.server.process.connection import LimitedConnection
from pinfold.server.routing.streaming import Stream
from tests.support.upstreams import UPSTREAM_CA, server_context

CONTENT = random.Random(0).randbytes(3 * MIB)


def exchange(app, body=None, *, buffer_bytes=MIB, tls=False):
    """Make one request to `app`, on the server's kind of loop, and return the answer's body."""
    near, far = socket.socketpair()
    near.settimeout(20)
    far.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer_bytes)
    context = server_context("test") if tls else None

    def ask():
        with contextlib.closing(http.client.HTTPConnection("test")) as client:
            trusting = tls and ssl.create_default_context(cadata=UPSTREAM_CA)
            client.sock = trusting.wrap_socket(near, server_hostname="test") if tls else near
            client.request("POST", "/", body)
            return client.getresponse().read()

    async def serve():
        config = uvicorn.Config(app, log_config=None, proxy_headers=False, interface="asgi3")
        loop = asyncio.get_running_loop()
        asking = loop.run_in_executor(None, ask)
        transport, _ = await loop.connect_accepted_socket(
            lambda: LimitedConnection(config, ServerState(), {}), far, ssl=context
        )
        try:
            return await asking
        finally:
            transport.abort()

    return uvloop.run(serve())


@pytest.fixture
def sent_from_files(monkeypatch):
    counts, sendfile = [], os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *given: counts.append(n := sendfile(*given)) or n)
    return counts


@pytest.mark.parametrize(("buffer_bytes", "tls"), [(MIB, False), (4 * KIB, False), (MIB, True)])
def test_ranges_of_files_keep_their_place_in_an_answer(
    tmp_path, sent_from_files, buffer_bytes, tls
):
    (path := tmp_path / "content").write_bytes(CONTENT)

    async def chunks():
        at = 0
        for size in (100 * KIB, 7, MIB, 40 * KIB, MIB):
            with path.open("rb") as file:
                yield [CONTENT[at : at + 5], FileRange(file.fileno(), at + 5, size), b""]
            at += 5 + size
        yield CONTENT[at : at + 9]
        yield [memoryview(CONTENT)[at + 9 :]]

    app = Stream(chunks(), "application/octet-stream")
    answer = exchange(app, buffer_bytes=buffer_bytes, tls=tls)
    assert answer == CONTENT
    assert bool(sent_from_files) != tls


def test_a_file_that_is_too_short_breaks_the_answer_off(tmp_path):
    (path := tmp_path / "content").write_bytes(CONTENT[: 50 * KIB])

    async def chunks():
        with path.open("rb") as file:
            yield [FileRange(file.fileno(), 0, 60 * KIB)]

    with pytest.raises(http.client.IncompleteRead):
        exchange(Stream(chunks(), "application/octet-stream"))


def test_a_large_chunk_is_not_sent_once_the_middleware_refuses():
    async def chunks():
        yield CONTENT

    async def app(scope, receive, send):
        async def refuse_a_body(message):
            if message.get("more_body"):
                raise ClientDisconnect
            await send(message)

        await Stream(chunks(), "application/octet-stream")(scope, receive, refuse_a_body)

    with pytest.raises(http.client.IncompleteRead) as cut:
        exchange(app)
    assert not cut.value.partial


@pytest.mark.parametrize("sizes", [[900], [1, 900, 40 * KIB, 300 * KIB]])
def test_large_and_small_chunks_of_a_request_reach_the_route_as_bytes(sizes):
    def chunks():
        chance, at = random.Random(1), 0
        while at < len(CONTENT):
            yield CONTENT[at : (at := at + chance.choice(sizes))]

    async def collect(scope, receive, send):
        while (message := await receive())["more_body"]:
            received.append(message["body"])
        received.append(message["body"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    received = []
    exchange(collect, chunks())
    assert {type(each) for each in received} == {bytes}
    assert b"".join(received) == CONTENT
