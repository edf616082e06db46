"""Each way round a policy, and what the sandbox is told."""

import asyncio
import functools
import http.client
import socket
import ssl

import pytest

from pinfold.host.network import NAMESERVER, Limits
from tests.support.network import ECHO_PORT, OTHER_PUBLIC, PUBLIC, PUBLIC_V6
from tests.support.standin import (
    ALLOW_ALL,
    DENY_ALL,
    allow,
    client_hello,
    echoes,
    eventually,
    in_records,
    read_to_end,
    request,
)

pytestmark = pytest.mark.anyio

ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"


@pytest.mark.parametrize("policy", [None, DENY_ALL, allow(), allow(deny=["10.0.0.0/8"])])
async def test_a_blank_or_empty_policy_allows_nothing(rig, internet, policy):
    box = await rig.box(policy)
    assert "deny-all" in box.get(PUBLIC, claiming="app.test")
    assert not box.ask("app.test").answer
    assert not echoes(box.connect(PUBLIC, ECHO_PORT))
    assert internet.arrivals == internet.dns.questions == []


async def test_a_direct_address_needs_a_name(rig, internet):
    box = await rig.box(allow("app.test"))
    assert not echoes(box.connect(PUBLIC, ECHO_PORT))
    assert "403" in box.get(PUBLIC)
    with pytest.raises(ConnectionResetError):
        box.connect(PUBLIC, 25).recv(1)
    assert not internet.arrivals


async def test_an_allowed_name_is_dialled_instead_of_the_address_given(rig, internet):
    box = await rig.box(allow("app.test"))
    box.secure(box.connect(OTHER_PUBLIC, 443), "app.test")
    assert "200 OK" in box.get(OTHER_PUBLIC, claiming="app.test")
    assert "200 OK" in box.get("evil.test", claiming="app.test")
    assert {address for address, _ in internet.arrivals} == {PUBLIC}


async def test_an_allowed_address_does_not_front_for_another_name(rig, internet):
    box = await rig.box(allow("app.test"))
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        box.secure(box.connect("app.test", 443), "evil.test")
    assert "does not allow evil.test" in box.get("app.test", claiming="evil.test")
    assert "evil.test" not in internet.ca.server_names
    assert not internet.requests
    assert {e.protocol for e in await box.log(host="evil.test", verdict="denied")} == {
        "tls",
        "http",
    }


async def test_a_later_request_cannot_change_its_host(rig, internet):
    stream = (await rig.box(allow("app.test"))).connect("app.test", 80)
    statuses = []
    for host in ("app.test", "evil.test"):
        stream.sendall(request(host))
        response = http.client.HTTPResponse(stream)
        response.begin()
        response.read()
        statuses.append(response.status)
    assert statuses[0] == 200 < 400 <= statuses[1]
    assert len(internet.requests) == 1


@pytest.mark.parametrize(
    "pieces",
    [
        [b"\r\n\r\nget / HTTP/1.1\r\nhOsT:evil.test\r\n\r\n"],
        [b"GET\t/\tHTTP/1.1\nHost: evil.test\n\n"],
        [b"GET http://evil.test/ HTTP/1.1\r\nHost: app.test:8080\r\n\r\n"],
        [b"GET / HTTP/1.1\r\nHost: app.test:8080\r\nHost: evil.test\r\n\r\n"],
        [b"G", b"ET / HTTP/1.1\r\nHost: evil.test\r\n\r\n"],
        [b"", b"GET / HTTP/1.1\r\nHost: evil.test\r\n\r\n"],
    ],
)
async def test_an_odd_or_slow_request_is_still_held_to_its_host(rig, internet, pieces):
    stream = (await rig.box(allow("app.test"))).connect("app.test", 8080)
    for piece in pieces[:-1]:
        stream.send(piece)
        await asyncio.sleep(0.4)
    stream.send(pieces[-1])
    assert stream.recv(100).startswith(b"HTTP/1.1 4")
    assert not internet.requests


@pytest.mark.parametrize(("name", "allowed"), [("app.test", True), ("evil.test", False)])
@pytest.mark.parametrize("record_bytes", [7, 10000])
async def test_a_split_client_hello_is_read_whole(rig, name, allowed, record_bytes):
    stream = (await rig.box(allow("app.test"))).connect("app.test", 443)
    hello = in_records(client_hello(name), record_bytes)
    for at in range(0, len(hello), 61):
        stream.send(hello[at : at + 61])
        await asyncio.sleep(0.005)
    answer = stream.recv(7)
    assert answer.startswith(b"\x16\x03") if allowed else answer == ACCESS_DENIED


async def test_a_client_hello_that_outwaits_the_gateway_never_arrives(rig):
    await rig.open(limits=Limits(opening_s=0.2))
    box = await rig.box(allow("app.test"))
    hello = client_hello("evil.test")
    for cut in (1, 20):
        stream = box.connect("app.test", ECHO_PORT)
        stream.send(hello[:cut])
        stream.recv(1, socket.MSG_PEEK)
        stream.send(hello[cut:])
        assert read_to_end(stream).removeprefix(hello[:1]) == ACCESS_DENIED


async def test_what_cannot_be_read_does_not_reach_a_web_port(rig, internet):
    box = await rig.box(allow("app.test"))
    assert not echoes(box.connect("app.test", 443), b"\x80junk")
    stream = box.connect("app.test", ECHO_PORT)
    stream.send(b"\x15\x03\x01\x00\x02\x01\x5a" + client_hello("evil.test"))
    assert read_to_end(stream) == ACCESS_DENIED
    assert len(await box.log(rule="unreadable")) == 2


async def test_a_redirect_to_a_denied_name_says_why(rig, internet):
    box = await rig.box(allow("app.test"))
    plain = box.run("curl", "-sSL", "http://app.test/redirect/http://evil.test/")
    assert "policy does not allow evil.test" in plain.stdout
    secure = box.run("curl", "-sSL", "http://app.test/redirect/https://evil.test/")
    assert "access denied" in secure.stderr
    assert "evil.test" not in internet.dns.questions


async def test_ssh_shows_the_refusal(rig):
    box = await rig.box(allow("app.test"))
    result = box.run("ssh", "-F", "/dev/null", "-o", "BatchMode=yes", "git@evil.test")
    assert "policy does not allow evil.test" in result.stderr


async def test_udp_and_ipv6_are_refused_every_time(rig):
    box = await rig.box(ALLOW_ALL)
    datagrams = box.socket(socket.AF_INET, socket.SOCK_DGRAM)
    datagrams.connect((box.resolve("app.test"), 443))
    for _ in range(30):
        datagrams.send(b"quic")
        with pytest.raises(ConnectionRefusedError):
            datagrams.recv(1)
    with pytest.raises(OSError, match=r"unreachable|Cannot assign"):
        box.socket(socket.AF_INET6).connect((PUBLIC_V6, ECHO_PORT))
    await eventually(lambda: box.log(protocol="udp", host="app.test", port=443, count=30))
    assert len(await box.log(protocol="udp")) == 1


async def test_a_ping_is_refused_and_not_answered(rig):
    icmp = (await rig.box(ALLOW_ALL)).socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)
    icmp.sendto(b"\x08\x00\xf7\xff\0\0\0\0", (PUBLIC, 0))
    assert icmp.recv(200)[20:22] == bytes([3, 13])


async def test_allowed_ranges_need_no_name_and_leave_dns_open(rig):
    box = await rig.box(allow(cidrs=["203.0.113.0/25"]))
    assert echoes(box.connect(PUBLIC, ECHO_PORT))
    assert "200 OK" in box.get("app.test", claiming="evil.test")
    assert "403" in box.get("evil.test")
    assert "403" in box.get(OTHER_PUBLIC, claiming="app.test")


@pytest.mark.parametrize("domain", ["*", "evil.test"])
async def test_denied_ranges_beat_everything(rig, internet, domain):
    box = await rig.box(allow(domain, cidrs=["203.0.113.0/24"], deny=["203.0.113.128/25"]))
    assert "denies 203.0.113.128/25" in box.get("evil.test")
    assert not echoes(box.connect(OTHER_PUBLIC, ECHO_PORT))
    assert not internet.arrivals
    assert echoes(box.connect(PUBLIC, ECHO_PORT))


async def test_under_a_star_traffic_needs_no_name(rig):
    box = await rig.box(allow("*"))
    assert echoes(box.connect(PUBLIC, ECHO_PORT))
    assert "403" in box.get(NAMESERVER)


async def test_tightening_cuts_what_it_forbids_and_no_more(rig):
    box = await rig.box(ALLOW_ALL)
    kept, by_name, by_address = (
        box.connect(host, ECHO_PORT) for host in ("app.test", "evil.test", PUBLIC)
    )
    fronted = box.secure(box.connect("app.test", 443), "evil.test")
    unwatched = box.connect("app.test", 80)
    unwatched.send(request("app.test"))
    http.client.HTTPResponse(unwatched).begin()
    assert all(map(echoes, (kept, by_name, by_address)))

    await box.configure(allow("app.test"))
    assert [entry.host for entry in await box.log(open=True)] == ["app.test"]
    for stream in (by_name, by_address, fronted, unwatched):
        with pytest.raises(ConnectionResetError):
            # Beneath any TLS, which takes a reset for the end.
            list(iter(functools.partial(socket.socket.recv, stream, 1 << 16), b""))
    await box.configure(ALLOW_ALL)
    assert echoes(kept)
    await box.configure(allow("app.test", deny=[f"{PUBLIC}/32"]))
    assert not echoes(kept)


async def test_each_session_has_its_own_policy_and_log(rig):
    free, shut = await rig.box(ALLOW_ALL), await rig.box(DENY_ALL)
    assert echoes(free.connect(PUBLIC, ECHO_PORT))
    assert not echoes(shut.connect(PUBLIC, ECHO_PORT))
    assert [entry.verdict for entry in await shut.log()] == ["denied"]
