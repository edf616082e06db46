import ipaddress
import os
import socket

import dns.edns
import dns.message
import pytest
from dns.rcode import Rcode
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.host.network import NAMESERVER, Limits
from pinfold.host.network.gateway.nameserver import CAPACITY, SYNTHETIC, SyntheticAddresses
from tests.support.network import ECHO_PORT, PUBLIC, PUBLIC_V6, RESOLVER
from tests.support.standin import ALLOW_ALL, DENY_ALL, allow, echoes

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("tcp", [False, True])
@pytest.mark.parametrize("server", [NAMESERVER, RESOLVER, "203.0.113.53"])
async def test_any_resolver_address_leads_to_the_gateway(rig, server, tcp):
    box = await rig.box(allow("app.test"))
    address = box.ask("App.Test", server=server, tcp=tcp).answer[0][0].address
    assert ipaddress.ip_address(address) in SYNTHETIC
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


def test_the_mapping_is_bounded_kept_and_never_reused(tmp_path):
    def reopen():
        return SyntheticAddresses(os.open(tmp_path / "names", os.O_RDWR | os.O_CREAT))

    names = reopen()
    given_out = {names.address_for(f"n{n}.test"): f"n{n}.test" for n in range(CAPACITY + 100)}
    names.close()
    names = reopen()
    given_out |= {names.address_for(f"m{n}.test"): f"m{n}.test" for n in range(100)}
    found = [names.destination(address, 1).name for address in given_out]
    names.close()
    assert found == [None] * 200 + list(given_out.values())[200:]
    assert len(found) == CAPACITY + 200
    assert (tmp_path / "names").stat().st_size <= 4 << 20
