"""What stays out of reach whatever the policy says."""

import pytest

from pinfold.host.network import NAMESERVER
from pinfold.model.errors import InvalidRequestError
from tests.support.network import (
    BANNER,
    BANNER_PORT,
    CGNAT,
    ECHO_PORT,
    HOST,
    HOST_V6,
    LINK_LOCAL,
    NEIGHBOUR_V6,
    OTHER_PUBLIC,
    PRIVATE,
    PROXY_URL,
    PUBLIC,
    echo,
)
from tests.support.standin import ALLOW_ALL, allow, echoes

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("policy", [ALLOW_ALL, allow(cidrs=["0.0.0.0/0"])])
async def test_the_host_and_its_networks_are_out_of_reach(rig, internet, policy):
    port = internet.serve(0, echo, namespace=internet.host)
    box = await rig.box(policy)
    assert not echoes(box.connect(HOST, port))
    for address in (PRIVATE, LINK_LOCAL, CGNAT, NAMESERVER):
        assert "no policy opens" in box.get(address)
    assert not internet.arrivals


@pytest.mark.parametrize(
    ("address", "kind"),
    [
        ("127.0.0.1", "loopback"),
        ("0.0.0.0", "loopback"),
        ("::1", "loopback"),
        ("::ffff:127.0.0.1", "loopback"),
        (f"::ffff:{HOST}", "host"),
        (HOST, "host"),
        (HOST_V6, "host"),
        ("198.51.100.255", "host"),
        (PRIVATE, "private"),
        (NEIGHBOUR_V6, "private"),
        ("fd00::1", "private"),
        ("fe80::1", "link-local"),
        ("224.0.0.1", "multicast"),
        ("64:ff9b::a63:a", "translated"),
        ("2002:a63:a::1", "translated"),
        ("::a63:a", "reserved"),
    ],
)
async def test_a_name_does_not_open_an_address(rig, internet, address, kind):
    internet.dns.add("inward.test", address)
    box = await rig.box(allow("inward.test"))
    assert "403" in (response := box.get("inward.test"))
    assert address not in response
    assert await box.log(verdict="blocked", rule=f"{kind} address")
    assert not internet.arrivals


async def test_an_address_that_the_host_gains_is_guarded(rig, internet):
    box = await rig.box(ALLOW_ALL)
    assert "200 OK" in box.get("203.0.113.77")
    internet.host.ip("address add 203.0.113.77/32 dev wan")
    assert "host address" in box.get("203.0.113.77")


async def test_a_name_that_rebinds_is_checked_where_it_is_dialled(rig, internet):
    box = await rig.box(allow("app.test"))
    address = box.resolve("app.test")
    internet.dns.add("app.test", PRIVATE)
    # New options empty the gateway's cache.
    await rig.open()
    await rig.network.attach(box.name, box.pid)
    assert "private address" in box.get(address, claiming="app.test")
    assert not internet.arrivals


async def test_only_the_public_addresses_of_a_name_are_tried(rig, internet):
    internet.dns.add("app.test", PRIVATE, PUBLIC, CGNAT)
    assert echoes((await rig.box(ALLOW_ALL)).connect("app.test", ECHO_PORT))
    assert internet.arrivals == [(PUBLIC, ECHO_PORT)]


async def test_a_neighbour_is_out_of_reach(rig, internet):
    box, neighbour = await rig.box(ALLOW_ALL), await rig.box(ALLOW_ALL)
    port = internet.serve(0, echo, namespace=neighbour.namespace)
    address = neighbour.namespace.ip("address show eth0").split("inet ")[1].split("/")[0]
    with pytest.raises(ConnectionRefusedError):
        box.connect(address, port)
    internet.dns.add("neighbour.test", address)
    assert not echoes(box.connect("neighbour.test", port))
    assert not internet.arrivals


async def test_an_exception_opens_its_own_name_or_range_and_port(rig, internet):
    for name in ("mirror.corp.test", "other.test"):
        internet.dns.add(name, PRIVATE)
    await rig.open(exceptions=["*.corp.test:80", f"{CGNAT}/32:7", "169.254.7.0/24"])
    box = await rig.box(ALLOW_ALL)
    assert "200 OK" in box.get("mirror.corp.test")
    assert "200 OK" in box.get(LINK_LOCAL)
    assert echoes(stream := box.connect(CGNAT, ECHO_PORT))
    assert "403" in box.get("mirror.corp.test", 8080)
    assert "403" in box.get(CGNAT)
    for host in ("other.test", PRIVATE):
        assert "403" in box.get(host, claiming="mirror.corp.test")

    strict = await rig.box(allow("app.test"))
    assert "does not allow" in strict.get("mirror.corp.test")

    await rig.open()
    await rig.network.connections(box.name)
    assert not echoes(stream)


async def test_the_operator_can_guard_more(rig):
    await rig.open(guarded_cidrs=[PUBLIC])
    assert "guarded address" in (await rig.box(ALLOW_ALL)).get("app.test")


async def test_the_hosts_file_is_followed_and_guarded(rig, internet):
    port = internet.serve(0, echo, namespace=internet.host)
    await rig.open(resolvers=[], exceptions=[f"localhost:{port}"])
    box = await rig.box(ALLOW_ALL)
    assert echoes(box.connect("localhost", port))
    assert "loopback address" in box.get("localhost")


async def test_a_proxy_is_given_only_checked_addresses(rig, internet):
    internet.dns.add("inward.test", PRIVATE)
    await rig.open(upstream_proxy=PROXY_URL, no_proxy=[".evil.test"])
    box = await rig.box(ALLOW_ALL)
    assert box.connect("app.test", BANNER_PORT).recv(100) == BANNER
    assert echoes(box.connect("evil.test", ECHO_PORT))
    for host in ("inward.test", PRIVATE, HOST):
        assert "403" in box.get(host)
    assert not box.ask("only.proxied").answer
    assert internet.tunnels == [f"{PUBLIC}:{BANNER_PORT}"]
    assert (OTHER_PUBLIC, ECHO_PORT) in internet.arrivals


async def test_a_trusted_proxy_is_given_names(rig, internet):
    internet.dns.add("inward.test", PRIVATE)
    await rig.open(upstream_proxy=PROXY_URL, proxy_resolves=True)
    box = await rig.box(ALLOW_ALL)
    for host in ("app.test", "only.proxied"):
        assert "200 OK" in box.get(host)
    assert "403" in box.get("inward.test")
    assert internet.tunnels == ["app.test:80", "only.proxied:80"]


async def test_a_proxy_that_refuses_is_reported_without_its_password(rig):
    await rig.open(upstream_proxy=PROXY_URL.replace("pa55word", "wr0ng"))
    response = (await rig.box(ALLOW_ALL)).get("app.test")
    assert "proxy answered 407" in response
    assert "wr0ng" not in response
    with pytest.raises(InvalidRequestError) as caught:
        await rig.open(upstream_proxy="socks5://user:wr0ng@proxy.test")
    assert "wr0ng" not in str(caught.value)
    await rig.open()
