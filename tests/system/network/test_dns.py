import asyncio
import ipaddress
import os
import socket
import struct

import dns.edns
import dns.message
import pytest
from dns.rcode import Rcode
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.host.network import NAMESERVER, Limits
from pinfold.host.network.broker import new_authority
from pinfold.host.network.gateway import synthetic
from pinfold.host.network.gateway.synthetic import CAPACITY, SyntheticAddresses
from pinfold.model.egress.policy import Domain, Policy, Reply, Rule
from tests.support.network import ECHO_PORT, PRIVATE, PUBLIC, PUBLIC_V6, RESOLVER
from tests.support.standin import ALLOW_ALL, DENY_ALL, allow, echoes

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("tcp", [False, True])
@pytest.mark.parametrize("server", [NAMESERVER, RESOLVER, "203.0.113.53"])
async def test_any_resolver_address_leads_to_the_gateway(rig, server, tcp):
    box = await rig.box(allow("app.test"))
    address = box.ask("App.Test", server=server, tcp=tcp).answer[0][0].address
    assert ipaddress.ip_address(address) in synthetic.PUBLIC
    assert echoes(box.connect(address, ECHO_PORT))


@pytest.mark.parametrize("cidrs", [(), (f"{RESOLVER}/32",)])
async def test_dns_is_no_tunnel(rig, internet, cidrs):
    box = await rig.box(allow("app.test", "*.wild.test", cidrs=cidrs))
    for name in ("secret.evil.test", "secret.app.test", "wild.test", r"x\.y.wild.test"):
        for kind in ("A", "AAAA", "TXT", "NS", "ANY"):
            box.ask(name, kind, server=RESOLVER, tcp=kind == "TXT")
    assert "403" in box.get("secret.evil.test")
    assert internet.dns.questions == internet.arrivals == []


async def test_a_denial_carries_an_extended_error(rig):
    response = (await rig.box(DENY_ALL)).ask("app.test")
    assert response.rcode() == Rcode.NXDOMAIN
    (why,) = response.options
    assert (why.code, "deny-all" in why.text) == (dns.edns.EDECode.BLOCKED, True)


async def test_allowed_names_get_true_answers_but_no_real_address(rig, internet):
    internet.dns.add("app.test", PUBLIC, PUBLIC_V6, TXT=["hello"], SRV=["0 0 1 db.app.test."])
    box = await rig.box(ALLOW_ALL)
    assert box.ask("absent.test").rcode() == Rcode.NXDOMAIN
    assert box.ask("app.test", "TXT").answer[0][0].strings == (b"hello",)
    assert box.ask("app.test", "SRV").answer[0][0].port == 1
    for kind in ("AAAA", "HTTPS"):
        response = box.ask("app.test", kind)
        assert (response.rcode(), response.answer) == (Rcode.NOERROR, [])


async def test_an_address_from_another_session_leads_nowhere(rig, internet):
    box, other = await rig.box(ALLOW_ALL), await rig.box(ALLOW_ALL)
    assert "Look the name up again" in box.get(other.resolve("app.test"))
    assert not internet.arrivals


async def test_a_name_looks_as_public_as_it_is(rig, internet):
    """So an application's own SSRF filter decides as it would on any machine."""
    internet.dns.add("inner.test", PRIVATE)
    internet.dns.add("mixed.test", PUBLIC, PRIVATE)
    await rig.open(exceptions=["inner.test:7", "ruled.inner.test:443"])
    ruled = (Rule(reply=Reply(204)),)
    plain = map(Domain, ("app.test", "inner.test", "mixed.test"))
    policy = Policy("custom", (*plain, Domain("ruled.test", ruled), Domain("*.inner.test", ruled)))
    certificate, key = new_authority("sandbox")
    box = await rig.box(policy, ca_cert_pem=certificate, ca_key_pem=key)
    names = ["app.test", "ruled.test", "denied.test", "inner.test", "mixed.test"]
    found = [ipaddress.ip_address(box.resolve(name)) for name in [*names, "ruled.inner.test"]]
    assert [each.is_global for each in found] == [True] * 3 + [False] * 3
    assert echoes(box.connect("inner.test", ECHO_PORT))
    assert "denied.test" not in internet.dns.questions


async def test_a_rule_answers_a_slow_client_for_a_host_that_does_not_exist(rig):
    certificate, key = new_authority("sandbox")
    policy = allow(Domain("absent.test", (Rule(reply=Reply(204)),)))
    await rig.open(limits=Limits(opening_s=60))
    box = await rig.box(policy, ca_cert_pem=certificate, ca_key_pem=key)
    stream = box.connect("absent.test", 80)
    await asyncio.sleep(1.5)
    stream.sendall(b"GET / HTTP/1.1\r\nHost: absent.test\r\n\r\n")
    assert stream.recv(100).startswith(b"HTTP/1.1 204")


async def test_a_name_that_turns_private_is_still_guarded(rig, internet):
    internet.dns.add("turning.test", PUBLIC)
    box = await rig.box(ALLOW_ALL)
    address = box.resolve("turning.test")
    internet.dns.add("turning.test", PRIVATE)
    await rig.open()  # New options empty the gateway's cache.
    assert "private address" in box.get(address)
    assert not internet.arrivals


async def test_two_names_on_one_address_stay_apart(rig, internet):
    internet.dns.add("twin.test", PUBLIC)
    box = await rig.box(allow("app.test", "twin.test"))
    first, second = box.resolve("app.test"), box.resolve("twin.test")
    await box.configure(allow("app.test"))
    assert echoes(box.connect(first, ECHO_PORT))
    assert not echoes(box.connect(second, ECHO_PORT))
    assert not echoes(box.connect(PUBLIC, ECHO_PORT))


async def test_ranges_judge_the_real_address_and_not_the_synthetic_one(rig, internet):
    named = (Domain("app.test"),)
    box = await rig.box(Policy("custom", named, denied_cidrs=(str(synthetic.PUBLIC),)))
    assert echoes(box.connect("app.test", ECHO_PORT))
    await box.configure(Policy("custom", named, ("0.0.0.0/0",), (f"{PUBLIC}/32",)))
    assert not echoes(box.connect("app.test", ECHO_PORT))
    await box.configure(Policy("custom", named, ("0.0.0.0/0",)))
    assert echoes(box.connect("app.test", ECHO_PORT))
    assert not echoes(box.connect("denied.test", ECHO_PORT))


async def test_a_policy_can_name_a_real_host_in_the_synthetic_range(rig, internet):
    box = await rig.box(allow("app.test"))
    taken = box.resolve("app.test")
    internet.far.ip(f"route add local {taken} dev lo")
    await box.configure(allow("app.test", cidrs=[f"{taken}/32"]))
    assert echoes(box.connect(taken, ECHO_PORT))
    assert echoes(box.connect("app.test", ECHO_PORT))
    assert internet.arrivals == [(taken, ECHO_PORT), (PUBLIC, ECHO_PORT)]


def test_addresses_that_the_last_release_gave_out_keep_their_names(tmp_path):
    serial = 100_000_000
    record = struct.pack("=Q504p", serial, b"app.test")
    (tmp_path / "names").write_bytes(bytes(serial % CAPACITY * len(record)) + record)
    names = SyntheticAddresses(os.open(tmp_path / "names", os.O_RDWR))
    assert names.name_at(ipaddress.ip_address("240.0.0.0") + serial) == "app.test"
    assert names.name_at(names.address_for("app.test", synthetic.PUBLIC)) == "app.test"
    names.close()


async def test_mangled_questions_harm_nothing(rig, internet):
    await rig.open(limits=Limits(questions_per_second=100_000))
    box = await rig.box(allow("app.test"))
    client = box.socket(socket.AF_INET, socket.SOCK_DGRAM)
    client.connect((NAMESERVER, 53))
    option = dns.edns.ECSOption("203.0.113.0", 24)
    valid = dns.message.make_query("app.test", "A", use_edns=0, options=[option], id=1).to_wire()
    edits = st.lists(st.tuples(st.integers(2, len(valid) - 1), st.binary(max_size=3)), max_size=4)

    @settings(max_examples=500)
    @given(edits, st.binary(max_size=30))
    def answered(changes, tail):
        wire = bytearray(valid)
        for at, replacement in changes:
            wire[at : at + 1] = replacement
        client.send(wire := wire + tail * (len(changes) == 4))
        if not wire[2] & 0x80:
            assert client.recv(2000)[:2] == valid[:2]

    answered()
    assert set(internet.dns.questions) == {"app.test"}


@pytest.mark.parametrize("within", [synthetic.PUBLIC, synthetic.RESERVED])
def test_the_mapping_is_bounded_kept_and_never_reused(tmp_path, within):
    def reopen():
        return SyntheticAddresses(os.open(tmp_path / "names", os.O_RDWR | os.O_CREAT))

    names = reopen()
    given_out = {
        names.address_for(f"n{n}.test", within): f"n{n}.test" for n in range(CAPACITY + 100)
    }
    names.close()
    names = reopen()
    given_out |= {names.address_for(f"m{n}.test", within): f"m{n}.test" for n in range(100)}
    found = [names.name_at(address) for address in given_out]
    names.close()
    assert found == [None] * 200 + list(given_out.values())[200:]
    assert len(found) == CAPACITY + 200
    assert (tmp_path / "names").stat().st_size <= 4 << 20
