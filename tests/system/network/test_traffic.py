"""What is allowed arrives as it would over a plain network."""

import hashlib
import http.client
import json
import random
import socket
import ssl
import struct
import threading

import pytest

from pinfold.host.network import Limits
from pinfold.host.network.broker import new_authority
from pinfold.model.egress.policy import Domain, Reply, Rule
from tests.support.network import BANNER, BANNER_PORT, ECHO_PORT, PUBLIC, PUBLIC_V6, echo
from tests.support.standin import ALLOW_ALL, allow, echoes, eventually, read_to_end, request

pytestmark = pytest.mark.anyio

POLICIES = pytest.mark.parametrize("policy", [ALLOW_ALL, allow("app.test")], ids=["all", "named"])
SSL_REQUEST = struct.pack("!II", 8, 80877103)
GSS_REQUEST = struct.pack("!II", 8, 80877104)
INJECTING = Domain("app.test", (Rule(headers={"Authorization": "Bearer top-secret"}),))


def with_authority():
    certificate, key = new_authority("sandbox")
    return {"ca_cert_pem": certificate, "ca_key_pem": key}


@POLICIES
@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_curl_needs_no_proxy_settings(rig, internet, policy, scheme):
    box = await rig.box(policy)
    result = box.run("curl", "-fsS", "--cacert", internet.ca.path, f"{scheme}://app.test/here")
    assert json.loads(result.stdout or result.stderr)["path"] == "/here"
    (entry,) = await box.log(protocol="tls" if scheme == "https" else "http")
    assert (entry.host, entry.address, entry.verdict) == ("app.test", PUBLIC, "allowed")
    assert entry.sent_bytes > 0 < entry.received_bytes


@POLICIES
async def test_a_server_may_speak_first(rig, policy):
    stream = (await rig.box(policy)).connect("app.test", BANNER_PORT)
    assert stream.recv(100) == BANNER
    assert echoes(stream, b"EHLO sandbox\r\n")


@pytest.mark.parametrize("greeting", [b"SSH-2.0-Test\r\n", b"word", b"\0", b"\x16", b"GET key\r\n"])
async def test_any_protocol_passes_to_an_allowed_name(rig, greeting):
    box = await rig.box(allow(INJECTING), **with_authority())
    assert echoes(box.connect("app.test", ECHO_PORT), greeting)


async def test_a_client_may_wait_before_it_speaks(rig, internet):
    box = await rig.box(allow("app.test"))
    stream = box.connect("app.test", 443)
    await eventually(lambda: internet.arrivals)
    box.secure(stream, "app.test")
    assert internet.arrivals == [(PUBLIC, 443)]


async def test_tls_may_follow_a_banner(rig, internet):
    port = internet.serve(0, lambda peer: (peer.send(b"INFO\r\n"), echo(internet.ca.accept(peer))))
    box = await rig.box(allow("app.test"))
    streams = [box.connect("app.test", port) for _ in range(2)]
    assert [stream.recv(100) for stream in streams] == [b"INFO\r\n"] * 2
    box.secure(streams[0], "app.test")
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        box.secure(streams[1], "evil.test")


async def test_bulk_data_survives_back_pressure_and_a_half_close(rig):
    box = await rig.box(ALLOW_ALL)
    stream = box.connect("app.test", ECHO_PORT)
    data = b"\0" + random.Random(1).randbytes(48 << 20)
    writer = threading.Thread(
        target=lambda: (stream.sendall(data), stream.shutdown(socket.SHUT_WR))
    )
    writer.start()
    writer.join(0.3)
    assert hashlib.sha256(read_to_end(stream)).digest() == hashlib.sha256(data).digest()
    summary = await rig.network.detach(box.name)
    assert summary.sent_bytes == summary.received_bytes == len(data)


async def test_resets_pass_both_ways(rig, internet):
    endings = []

    def handle(peer):
        try:
            peer.sendall(peer.recv(100))
            peer.recv(100)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        except ConnectionResetError:
            endings.append("reset")

    port = internet.serve(0, handle)
    box = await rig.box(ALLOW_ALL)
    first, second = box.connect(PUBLIC, port), box.connect(PUBLIC, port)
    assert echoes(first)
    assert echoes(second)
    first.send(b"now reset")
    with pytest.raises(ConnectionResetError):
        first.recv(1)
    second.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    second.close()
    await eventually(lambda: endings)


async def test_urgent_data_does_not_stall_the_stream(rig):
    stream = (await rig.box(ALLOW_ALL)).connect(PUBLIC, ECHO_PORT)
    assert echoes(stream)
    stream.send(b"!", socket.MSG_OOB)
    stream.send(b"after")
    stream.shutdown(socket.SHUT_WR)
    assert read_to_end(stream) == b"!after"


@pytest.mark.parametrize("host", ["app.test", "203.0.113.99"])
async def test_postgres_is_matched_by_the_name_in_its_handshake(rig, internet, host):
    def postgres(peer):
        assert peer.recv(8) == SSL_REQUEST
        peer.send(b"S")
        echo(internet.ca.accept(peer))

    port = internet.serve(0, postgres)
    box = await rig.box(allow(INJECTING), **with_authority())

    def handshake(name):
        stream = box.connect(host, port)
        for question, answer in ((GSS_REQUEST, b"N"), (SSL_REQUEST, b"S")):
            stream.send(question)
            assert stream.recv(1) == answer
        return box.secure(stream, name)

    secured = handshake("app.test")
    secured.send(b"select")
    assert secured.recv(100) == b"select"
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        handshake("evil.test")
    assert set(internet.arrivals) == {(PUBLIC, port)}


async def test_a_name_with_only_ipv6_is_reached_over_ipv4(rig, internet):
    internet.dns.add("six.test", PUBLIC_V6)
    assert echoes((await rig.box(ALLOW_ALL)).connect("six.test", ECHO_PORT))
    assert internet.arrivals == [(PUBLIC_V6, ECHO_PORT)]


async def test_a_closed_port_is_reported(rig):
    box = await rig.box(ALLOW_ALL)
    assert "502" in (response := box.get("app.test", 81))
    assert "connection refused" in response
    assert not echoes(box.connect("app.test", 81))
    assert len(await box.log(verdict="failed")) == 2


@pytest.mark.parametrize("others", [(), ("*",)])
async def test_a_domain_with_rules_is_brokered_until_they_change(rig, internet, others):
    settings = with_authority()
    box = await rig.box(allow(*others, INJECTING), **settings)
    stream = box.secure(box.connect("app.test", 443), "app.test", settings["ca_cert_pem"])

    def fetch():
        stream.sendall(request("app.test"))
        response = http.client.HTTPResponse(stream)
        response.begin()
        return response.read()

    assert b"top-secret" not in fetch()
    assert internet.requests[0]["headers"]["authorization"] == "Bearer top-secret"
    await box.configure(allow(*others, INJECTING, "more.test"), **settings)
    fetch()
    assert (await box.log(protocol="tls"))[0].brokered
    await box.configure(allow(*others, "app.test"))
    with pytest.raises((ConnectionError, ssl.SSLError)):
        fetch()


async def test_failed_handshakes_with_the_broker_harm_no_other_connection(rig):
    box = await rig.box(allow(INJECTING), **with_authority())
    streams = []
    for _ in range(20):
        with pytest.raises(ssl.SSLCertVerificationError):
            box.secure(box.connect("app.test", 443), "app.test")
        streams.append(box.connect("app.test", ECHO_PORT))
    assert all(map(echoes, streams))


async def test_a_rule_can_answer_for_a_host_that_does_not_exist(rig, internet):
    rule = Rule(reply=Reply(200, body="made up", content_type="text/plain"))
    box = await rig.box(allow(Domain("mock.test", (rule,))), **with_authority())
    assert box.get("mock.test").endswith("made up")
    assert not internet.dns.questions


async def test_an_idle_connection_is_closed(rig):
    await rig.open(limits=Limits(idle_s=0.2))
    stream = (await rig.box(ALLOW_ALL)).connect(PUBLIC, ECHO_PORT)
    assert echoes(stream)
    with pytest.raises(ConnectionResetError):
        stream.recv(1)
