"""A connection sends few packets, holds nothing back, and waits only so long for a request."""

import asyncio
import contextlib
import socket

import pytest
import uvicorn
from uvicorn.server import ServerState

from pinfold.server.process import connection

pytestmark = pytest.mark.anyio

GET = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n"
START = {"type": "http.response.start", "status": 200}
END = b"0\r\n\r\n"


def piece(body, more=True):
    return {"type": "http.response.body", "body": body, "more_body": more}


async def briefly(scope, receive, send):
    await send(START)
    await send(piece(b"one"))
    await send(piece(b"two", more=False))


@contextlib.asynccontextmanager
async def connected(app):
    """Yield a client's reader and writer, and the list of the server's writes to its socket."""
    config = uvicorn.Config(app, ws="websockets-sansio", log_config=None, proxy_headers=False)
    near, far = socket.socketpair()
    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: connection.LimitedConnection(config, ServerState(), {}), far
    )
    writes, write = [], transport.write
    transport.write = lambda data: (writes.append(data), write(data))
    reader, writer = await asyncio.open_connection(sock=near, limit=2**20)
    with contextlib.closing(transport), contextlib.closing(writer):
        async with asyncio.timeout(20):
            yield reader, writer, writes


@pytest.mark.parametrize("head", [GET, GET.replace(b"Host", b"Connection: close\r\nHost")])
async def test_a_short_answer_is_one_write(head):
    async with connected(briefly) as (reader, writer, writes):
        writer.write(head)
        assert [await reader.readuntil(END)] == writes


async def test_a_stream_arrives_in_order_without_waiting_for_its_end():
    has_arrived, pieces = asyncio.Event(), [b"a", b"b" * 100_000, b"c"]

    async def stream(scope, receive, send):
        for message in (START, *map(piece, pieces)):
            await send(message)
        await has_arrived.wait()
        await send(piece(b"", more=False))

    async with connected(stream) as (reader, writer, _):
        writer.write(GET)
        await reader.readuntil(b"\r\n\r\n")
        assert (await reader.readuntil(b"c\r\n")).split()[1::2] == pieces
        has_arrived.set()
        assert await reader.readuntil(END) == END


async def test_small_pieces_wait_for_a_client_that_does_not_read():
    has_paused, sent = asyncio.Event(), []

    async def flood(scope, receive, send):
        asyncio.get_running_loop().call_soon(has_paused.set)
        await send(START)
        for _ in range(2000):
            sent.append(await send(piece(bytes(1000))))

    async with connected(flood) as (_, writer, _):
        writer.transport.pause_reading()
        writer.write(GET)
        await has_paused.wait()
        assert 0 < len(sent) < 2000


async def test_a_client_may_finish_a_slow_body_that_was_answered_early(monkeypatch):
    monkeypatch.setattr(connection, "HEAD_TIMEOUT_S", 0.5)
    async with connected(briefly) as (reader, writer, _):
        writer.write(b"POST / HTTP/1.1\r\nContent-Length: 14\r\n\r\n")
        answer = await reader.readuntil(END)
        for _ in range(14):
            writer.write(b"x")
            await asyncio.sleep(0.05)
        writer.write(GET)
        assert await reader.readuntil(END) == answer


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (b"", b""),
        (b"", GET[:9]),
        (GET, GET[:9]),
        (GET, b"\r\n"),
        (b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n", b"x"),
    ],
)
async def test_a_client_that_stalls_outside_a_request_is_cut_off(monkeypatch, first, then):
    monkeypatch.setattr(connection, "HEAD_TIMEOUT_S", 0.2)
    async with connected(briefly) as (reader, writer, _):
        if first:
            writer.write(first)
            await reader.readuntil(END)
        writer.write(then)
        assert await reader.read() == b""


UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


@pytest.mark.parametrize(("head", "status"), [(GET, b"200"), (UPGRADE, b"101")])
async def test_a_request_may_outlast_the_wait_for_its_head(monkeypatch, head, status):
    async def slowly(scope, receive, send):
        await asyncio.sleep(0.4)
        if scope["type"] == "http":
            await briefly(scope, receive, send)
        else:
            await send({"type": "websocket.accept"})

    monkeypatch.setattr(connection, "HEAD_TIMEOUT_S", 0.2)
    async with connected(slowly) as (reader, writer, _):
        writer.write(head)
        assert (await reader.readline()).split()[1:2] == [status]
