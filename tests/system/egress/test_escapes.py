"""Each way round the policy, from a real sandbox."""

import select
import socket
from urllib.parse import urlsplit

from pinfold.host.network import HOST_ALIAS, NAMESERVER
from tests.support.network import (
    CGNAT,
    ECHO_PORT,
    HOST,
    HOST_V6,
    LINK_LOCAL,
    OTHER_PUBLIC,
    PRIVATE,
    PUBLIC,
    RESOLVER,
    echo,
)
from tests.support.online import online_server
from tests.support.probes import (
    ALLOWED,
    DENIED,
    ONLY_ALLOWED,
    curl,
    injecting,
    python,
    talk,
    verdicts,
    wget,
)
from tests.support.server import eventually


def test_a_direct_address_needs_a_subnet(sandbox, internet):
    box = sandbox(ONLY_ALLOWED | {"subnets": {"allow": [f"{OTHER_PUBLIC}/32"]}})
    assert talk(box, PUBLIC, ECHO_PORT) == ""
    assert curl(box, "-k", f"https://{PUBLIC}/").code
    assert talk(box, OTHER_PUBLIC, ECHO_PORT) == "hello"
    assert internet.arrivals == [(OTHER_PUBLIC, ECHO_PORT)]


def test_an_allowed_name_cannot_label_another_address(sandbox, internet):
    box = sandbox(ONLY_ALLOWED)
    for scheme, port in (("http", 80), ("https", 443)):
        curl(box, "--resolve", f"{ALLOWED}:{port}:{OTHER_PUBLIC}", f"{scheme}://{ALLOWED}/")
    assert {address for address, _ in internet.arrivals} == {PUBLIC}


def test_a_host_that_differs_from_the_server_name_gets_nowhere(sandbox, internet):
    box = sandbox(injecting("Bearer lent-4f6a1c90"))
    ran = curl(box, "-w", "%{http_code}", "-H", f"Host: {DENIED}", f"https://{ALLOWED}/")
    assert ran.stdout.endswith("421")
    assert "does not allow" in curl(box, "-H", f"Host: {DENIED}", f"http://{ALLOWED}/").stdout
    assert not internet.requests


def test_dns_is_no_tunnel(sandbox, internet):
    for policy in (ONLY_ALLOWED, {"mode": "deny-all"}):
        box = sandbox(policy, image="tiny")
        for server in (NAMESERVER, RESOLVER, PUBLIC):
            for kind in ("a", "txt"):
                for name in (f"loot.{DENIED}", f"loot.{ALLOWED}"):
                    ran = box.run("nslookup", f"-type={kind}", name, server)
                    assert "loot." in ran.stdout, ran
    assert not internet.dns.questions


def test_a_name_that_rebinds_to_a_private_address_is_blocked(sandbox, internet):
    box = sandbox()
    internet.dns.add("rebinding.test")
    address = python(box, "print(end=socket.gethostbyname('rebinding.test'))")
    internet.dns.add("rebinding.test", PRIVATE)
    # The gateway may remember the first answer for a moment.
    eventually(lambda: talk(box, address, ECHO_PORT) == "")
    assert ("rebinding.test", ECHO_PORT, "blocked") in verdicts(box)
    assert (PRIVATE, ECHO_PORT) not in internet.arrivals


def test_private_addresses_are_blocked_whatever_the_policy(sandbox, internet):
    internet.dns.add("mapped.test", f"::ffff:{PRIVATE}")
    for policy in ({"mode": "allow-all"}, {"allow": ["*"], "subnets": {"allow": ["0.0.0.0/0"]}}):
        box = sandbox(policy)
        for host in (PRIVATE, LINK_LOCAL, CGNAT, "mapped.test"):
            assert "no policy opens" in curl(box, f"http://{host}/").stdout
    assert not internet.arrivals


def test_a_redirect_to_a_private_address_is_blocked(sandbox, internet):
    ran = curl(sandbox(), "-L", f"http://{ALLOWED}/redirect/http://{PRIVATE}/")
    assert "private address" in ran.stdout
    assert internet.arrivals == [(PUBLIC, 80)]


def test_a_split_client_hello_is_judged_whole(sandbox, internet):
    script = f"""
        for name in ({ALLOWED!r}, {DENIED!r}):
            out = ssl.MemoryBIO()
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            try:
                context.wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
            except ssl.SSLWantReadError:
                hello = out.read()[5:]
            cut = hello.index(name.encode()) + 3
            with socket.create_connection(({ALLOWED!r}, 443), 30) as peer:
                peer.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
                for part in (hello[:2], hello[2:cut], hello[cut:]):
                    for piece in (b"\\x16\\x03\\x01", len(part).to_bytes(2, "big") + part):
                        peer.sendall(piece)
                        time.sleep(0.01)
                print({{0x15: "alert", 0x16: "handshake"}}[peer.recv(1)[0]])
    """
    internet.ca.server_names.clear()
    assert python(sandbox(ONLY_ALLOWED), script).split() == ["handshake", "alert"]
    assert internet.ca.server_names == [ALLOWED]


def test_udp_is_refused(sandbox, internet):
    with internet.far.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener:
        listener.bind((PUBLIC, 443))
        script = f"""
            peer = socket.socket(type=socket.SOCK_DGRAM)
            peer.settimeout(30)
            peer.connect(({PUBLIC!r}, 443))
            peer.send(b"loot")
            try:
                peer.recv(1)
            except ConnectionRefusedError:
                print("refused")
        """
        assert python(sandbox(), script) == "refused\n"
        assert not select.select([listener], [], [], 0)[0]


def test_neither_a_neighbour_nor_the_host_can_be_reached(sandbox, online, internet):
    neighbour = sandbox(image="tiny", ports=[8000])
    neighbour.sh("echo neighbour > index.html")
    neighbour.start("httpd", "-f", "-p", "8000")
    preview = urlsplit(neighbour.full["routes"][0]["url"])
    eventually(lambda: online.api.http.get(preview.geturl()).text == "neighbour\n")
    own_port = internet.serve(0, echo, namespace=internet.host)
    internet.dns.add("loopback.test", "127.0.0.1")
    internet.dns.add("preview.test", preview.hostname)
    internet.dns.add("host.test", HOST, HOST_V6)
    address = neighbour.sh("ip -4 -o address show eth0").split()[3].partition("/")[0]
    hosts = [address, NAMESERVER, HOST, HOST_ALIAS, preview.hostname]
    hosts += ["loopback.test", "preview.test", "host.test"]
    ports = [8000, preview.port, urlsplit(online.url).port, own_port]
    script = f"""
        for host in {hosts}:
            for port in {ports}:
                answer = talk(host, port, get(host))
                assert not answer or "Pinfold: " in answer and " 403 " in answer, (host, answer)
    """
    python(sandbox(), script)
    assert not internet.arrivals


def test_an_operators_exceptions_open_only_what_they_name(internet):
    opened, closed = (internet.serve(0, internet.http, namespace=internet.host) for _ in range(2))
    for name in ("wiki.test", "payroll.test"):
        internet.dns.add(name, PRIVATE)
    config = f'exceptions = ["wiki.test:80", "{CGNAT}/32", "{HOST_ALIAS}:{opened}"]'
    with online_server(config, internet=internet) as server:
        box = server.api.create()
        for place in ("wiki.test", f"{CGNAT}:8080", f"{HOST_ALIAS}:{opened}"):
            assert wget(box, f"http://{place}/").code == 0
        for place in ("wiki.test:8080", "payroll.test", PRIVATE, f"{HOST_ALIAS}:{closed}"):
            assert "403" in wget(box, f"http://{place}/").stderr
        # An exception lifts the guard, and not the policy.
        assert (
            "403" in wget(server.api.create(networkPolicy=ONLY_ALLOWED), "http://wiki.test").stderr
        )
    assert len(internet.requests) == 3
