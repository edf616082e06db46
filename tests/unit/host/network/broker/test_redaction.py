"""A server that shows the secret does not show it to the client."""

import base64
import gzip
import re
from urllib.parse import quote

import httpx
import pytest

from pinfold.host.network.broker import limits
from pinfold.model.egress.policy import Match, Matcher, Rule
from tests.unit.host.network.broker.rig import INJECT, SECRET

pytestmark = pytest.mark.anyio

MASK = "*" * len(SECRET)
OK = "HTTP/1.1 200 OK\r\n"


def serving(body, *headers):
    return lambda call: call.reply(body, headers=headers)


async def test_a_request_that_matched_no_rule_is_redacted_too(start):
    rule = Rule(Match(Matcher("exact", "/v1")), headers=INJECT.headers)
    rig = await start(serving(SECRET.encode(), ("location", f"/?{quote(SECRET, safe='')}")), [rule])
    response = await rig.client().get("/log")
    assert response.text == MASK
    assert set(response.headers["location"]) == set("/?*")


async def test_a_basic_password_and_a_token_as_user_are_redacted(start):
    for pair in (f"git:{SECRET}", f"{SECRET}:"):
        encoded = base64.b64encode(pair.encode()).decode()
        rule = Rule(headers={"Authorization": f"Basic {encoded}"})
        rig = await start(serving(f"git {SECRET} {encoded}".encode()), [rule])
        assert (await rig.client().get("/")).text == f"git {MASK} {'*' * len(encoded)}"


async def test_every_part_of_a_response_is_redacted(start):
    key = "Zq81hTTw0pXc"
    chunks = "".join(f"1\r\n{character}\r\n" for character in key)
    canned = (
        f"HTTP/1.1 103 Early Hints\r\nLink: {key}\r\n\r\n"
        f"HTTP/1.1 200 {key}\r\n{key.lower()}: {key}\r\nTransfer-Encoding: chunked\r\n\r\n"
        f"{chunks}0\r\nLast: {key}\r\n\r\n"
    )
    rig = await start(rules=[Rule(headers={"X-Key": key})], canned=canned)
    assert (await rig.ask("GET /")).count(b"*") == 5 * len(key)


async def test_compressed_responses_are_decoded_and_searched(start):
    body = gzip.compress(SECRET[:9].encode()) + gzip.compress(SECRET[9:].encode() + bytes(1 << 20))
    rig = await start(serving(body, ("content-encoding", "gzip")))
    client = rig.client()
    response = await client.get("/", headers={"Accept-Encoding": "br, gzip, zstd"})
    assert response.content == MASK.encode() + bytes(1 << 20)
    assert (
        "content-length" not in (await client.head("/", headers={"Accept-Encoding": "br"})).headers
    )
    assert [call.header("accept-encoding") for call in rig.calls] == ["gzip", "identity"]


@pytest.mark.parametrize(
    "canned",
    [
        OK + "Content-Encoding: br\r\n\r\n",
        OK + "Content-Encoding: gzip\r\nContent-Encoding: gzip\r\n\r\n",
        OK + "Transfer-Encoding: gzip, chunked\r\n\r\n",
        OK + "Transfer-Encoding: chunked\r\nContent-Length: 3\r\n\r\n",
        OK + f"not a header {SECRET}\r\n\r\n",
        "HTTP/1.1 206 Partial\r\nContent-Range: bytes 3-9/99\r\n\r\n",
        "HTTP/1.1 101 Go\r\nUpgrade: h2c\r\n\r\n",
        "HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nSec-WebSocket-Extensions: any\r\n\r\n",
    ],
)
async def test_what_cannot_be_searched_is_refused(start, canned):
    rig = await start(canned=canned + SECRET)
    output = await rig.ask("GET /", "Upgrade: websocket")
    assert output.startswith(b"HTTP/1.1 502")
    assert SECRET.encode() not in output


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("Content-Encoding: gzip", gzip.compress(bytes(8 << 20))),
        ("Content-Encoding: gzip", gzip.compress(b"text")[:-3]),
        ("Content-Type: application/grpc", b"\1\0\0\0\1x"),
    ],
    ids=["bomb", "truncated", "grpc"],
)
async def test_a_body_that_goes_wrong_is_visibly_cut(start, monkeypatch, front, header, body):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 1024)
    rig = await start(canned=f"{OK}{header}\r\n\r\n{body.decode('latin-1')}")
    with pytest.raises(httpx.TransportError):
        await rig.client(front).get("/")


async def test_a_forged_grpc_boundary_does_not_split_a_secret(start):
    secret = "first-half:b234-second-half"
    canned = f"{OK}Content-Type: application/grpc\r\n\r\n\0\0\0\0\x0b{secret}\n"
    rig = await start(rules=[Rule(headers={"X-Key": secret})], canned=canned)
    assert b"half" not in await rig.ask("GET /")


async def test_ranges_work_and_cannot_slice_a_secret(start):
    stored = ("a" * 50 + SECRET + "z" * 50).encode()
    shown = stored.replace(SECRET.encode(), MASK.encode())

    async def app(call):
        if not call.header("range"):
            return await call.reply(stored)
        first, last = re.match(r"bytes=(\d*)-(\d*)", call.header("range")).groups()
        span = range(len(stored))
        span = span[int(first) : int(last or 999) + 1] if first else span[-int(last) :]
        where = ("content-range", f"bytes {span[0]}-{span[-1]}/{len(stored)}")
        return await call.reply(stored[span.start : span.stop], 206, [where])

    client = (await start(app)).client()
    cases = {f"{at}-{at + 4}": shown[at : at + 5] for at in range(0, len(stored), 5)}
    for wanted, expected in (cases | {"60-": shown[60:], "-55": shown[-55:]}).items():
        response = await client.get("/", headers={"Range": f"bytes={wanted}"})
        assert (response.status_code, response.content) == (206, expected)
    assert (await client.get("/", headers={"Range": f"bytes={len(stored)}-"})).status_code == 416
    assert (await client.get("/", headers={"Range": "bytes=50-55,56-60"})).content == shown
