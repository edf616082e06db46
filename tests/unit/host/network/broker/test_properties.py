import contextlib
import posixpath
import re
import socket
from urllib.parse import unquote

import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode

from pinfold.host.network.broker.http2 import Http2Server
from pinfold.host.network.broker.messages import Response
from pinfold.host.network.broker.redaction import MaskedFrames, Redactor, Secrets
from pinfold.host.network.broker.rules import normalise
from pinfold.host.network.broker.wire import Wire
from tests.unit.host.network.broker.rig import Log, account_for, new_broker

LITERALS = [b"abaaba", b"aabbab", b"abaabab a"]
TEXT = st.lists(st.sampled_from([*LITERALS, b"a", b"b", b"aba", b" ", b"\n", b"\xff"])).map(
    b"".join
)


def joined(*parts):
    return st.lists(st.sampled_from(parts), max_size=12).map(b"".join)


def cut(data, sizes):
    pieces = []
    for size in sizes:
        pieces.append(data[:size])
        data = data[size:]
    return [*pieces, data]


def masked(text):
    hidden = {
        at + offset
        for at in range(len(text))
        for literal in LITERALS
        if text.startswith(literal, at)
        for offset in range(len(literal))
    }
    return bytes(ord("*") if at in hidden else byte for at, byte in enumerate(text))


@settings(max_examples=400)
@given(joined(*rb"/ / / a . .. %2e %2E %2f %25 2e %5c \ ; %61 %20 %".split()))
def test_lax_servers_agree_on_a_normal_path(tail):
    normal = normalise(b"/" + tail)
    if normal is not None:
        assert normalise(normal) == normal
        once = unquote(normal.decode())
        lax = re.sub(r";[^/]*", "", unquote(once).replace("\\", "/"))
        assert posixpath.normpath(lax).rstrip("/") == once.rstrip("/")


@settings(max_examples=200)
@given(TEXT, st.lists(st.integers(0, 9)), st.booleans())
def test_any_chunking_is_masked_alike(text, sizes, pausing):
    redactor, fed, output = Redactor(Secrets(LITERALS)), b"", b""
    for piece in cut(text, sizes):
        fed += piece
        output += redactor.feed(piece)
        if pausing:
            output += redactor.release_on_pause()
            assert any(literal.startswith(fed[len(output) :]) for literal in LITERALS)
    assert output + redactor.finish() == masked(text)


@given(TEXT)
def test_what_is_held_back_says_nothing_about_the_secret(text):
    one, other = (Redactor(Secrets([secret])) for secret in (b"abaaba", b"zzzzzz"))
    assert len(one.feed(text)) == len(other.feed(text))


@given(TEXT, st.lists(st.integers(0, 12), max_size=6), st.lists(st.integers(1, 9)))
def test_websocket_messages_are_masked_however_they_are_fragmented(text, fragments, sizes):
    *early, last = cut(text, fragments)
    frames = [Frame(Opcode.CONT, piece, fin=False) for piece in early]
    frames += [Frame(Opcode.PING, LITERALS[0]), Frame(Opcode.CONT, last)]
    pieces = iter(cut(b"".join(frame.serialize(mask=False) for frame in frames), sizes))

    async def read():
        return next(pieces, b"")

    async def drain():
        reader, output = MaskedFrames(read, Secrets(LITERALS)), b""
        while data := await reader.read():
            output += data
        return output

    output, payloads = uvloop.run(drain()), []
    while output:
        start, size = (4, int.from_bytes(output[2:4])) if output[1] == 126 else (2, output[1])
        payloads.append(output[start : start + size])
        output = output[start + size :]
    assert payloads.pop(-2) == b"******"
    assert b"".join(payloads) == masked(text)


async def converse(data, serve):
    """Sends `data`, hangs up, and returns when `serve` does."""
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall(data)
        ours.shutdown(socket.SHUT_WR)
        theirs.setblocking(False)
        await serve(theirs)


HTTP1_LINES = [
    b"Host: good.test\r\n",
    b"Host: evil.test\r\n",
    b"Content-Length: 3\r\n",
    b"Transfer-Encoding: chunked\r\n",
    b"Connection: host, content-length\r\n",
    b"Upgrade: websocket\r\n",
    b"Expect: 100-continue\r\n",
    b" folded\n",
]
HTTP1_REQUEST = st.tuples(
    st.sampled_from([b"GET /", b"POST /", b"HEAD http://evil.test/", b"OPTIONS *"]),
    st.sampled_from([b" HTTP/1.1\r\nHost: good.test\r\n", b" HTTP/1.0\r\n"]),
    st.lists(st.sampled_from(HTTP1_LINES), max_size=2).map(b"".join),
    st.sampled_from([b"\r\n", b"\r\nabc", b"\r\n1\r\nx\r\n0\r\nHost: evil.test\r\n\r\n"]),
).map(b"".join)


@settings(max_examples=200)
@given(st.lists(HTTP1_REQUEST | st.binary(max_size=8), max_size=4), st.binary(max_size=8))
def test_arbitrary_http1_neither_crashes_nor_names_another_host(requests, noise):
    servers = []

    async def dial(host, port):
        ours, theirs = socket.socketpair()
        ours.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok" + noise)
        ours.shutdown(socket.SHUT_WR)
        servers.append(ours)
        theirs.setblocking(False)
        return theirs

    async def serve(sock):
        with account_for(sock) as account:
            await new_broker().serve(
                account,
                host="good.test",
                port=80,
                tls=False,
                rules=(),
                rules_for=lambda _: (),
                dial=dial,
                meter=Log(),
            )

    uvloop.run(converse(b"".join(requests), serve))
    for server in servers:
        with server:
            assert b"evil.test" not in server.recv(1 << 16)


HTTP2_FRAME = st.builds(
    lambda kind, flags, stream, payload: (
        len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload
    ),
    st.sampled_from([0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]),
    st.sampled_from([0, 1, 4, 5, 8, 36]),
    st.sampled_from([0, 1, 1, 3]),
    st.binary(max_size=8)
    | st.sampled_from([b"\x83\x87\x84\x01\x01a", b"\0\0\0\1", b"\x83\x87\x84\x01\x01a\x5c\x01x"]),
)


@settings(max_examples=200)
@given(st.lists(HTTP2_FRAME, max_size=5))
def test_arbitrary_http2_does_not_crash(frames):
    @contextlib.asynccontextmanager
    async def reflect(request):
        yield Response(200, [], request.body)

    async def serve(sock):
        with account_for(sock) as account:
            wire = await Wire.accept(account.client, None, Log())
            await Http2Server(wire, reflect, Log()).run()
            await wire.close()

    opening = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"
    request = b"\0\0\6\1\4\0\0\0\1\x83\x87\x84\x01\x01a"
    uvloop.run(converse(opening + request + b"".join(frames), serve))
