"""What is opened, lent or merged for one place reaches no other."""

import base64
import json
import resource
import socket
from urllib.parse import urlsplit

import httpx
import pytest

from pinfold.host.network.broker.rules import compile_regex
from pinfold.model.egress.git import fetch_rule, repository_rule
from pinfold.model.egress.policy import Mirror
from tests.support.api import refusal
from tests.support.network import PRIVATE, PROXY_URL, PUBLIC, PUBLIC_V6, Internet, echo
from tests.support.online import online_server

LOGIN = "Basic " + base64.b64encode(b"reader:mirror-password").decode()
LOCAL_PORT = 5999
SECRET = [{"transform": [{"headers": {"X-Key": "the-secret-key"}}]}]


@pytest.fixture(scope="module")
def site(server):
    config = f'exceptions = ["mirror.corp.test:80", "host.pinfold.internal:{LOCAL_PORT}"]'
    mirrors = (Mirror("pip", "https://forge.test/project/pypi/simple/", LOGIN),)
    with online_server(config, mirrors=mirrors) as private, private.internet.host.entered():
        private.api.request("POST", "/pinfold/v1/images/build")
        for name in ("forge.test", "a.x.test"):
            private.internet.dns.add(name)
        yield private


def curl(box, *arguments):
    """The status, and the headers that the far side saw."""
    ran = box.run("curl", "-sS", "-w", "\n%{http_code}", *arguments)
    body, _, status = ran.stdout.rpartition("\n")
    return int(status), json.loads(body)["headers"] if status == "200" else None


def test_a_mirrors_login_goes_only_below_its_path_on_its_port(site):
    box, port = (
        site.api.create(image="default"),
        site.internet.serve(8443, site.internet.http, tls=True),
    )
    assert "authorization" in curl(box, "https://forge.test/project/pypi/files/a.whl")[1]
    for url in (
        "https://forge.test/api/user",
        "https://forge.test/project/pypi-other/",
        f"https://forge.test:{port}/project/pypi/simple/",
        "http://forge.test/project/pypi/simple/",
    ):
        assert "authorization" not in curl(box, url)[1], url


def test_an_exception_does_not_open_other_sites_at_the_same_address(site):
    for name in ("mirror.corp.test", "admin.corp.test"):
        site.internet.dns.add(name, PRIVATE)
    box = site.api.create(image="default")
    assert curl(box, "http://mirror.corp.test/")[0] == 200
    assert curl(box, "-H", "Host: admin.corp.test", "http://mirror.corp.test/")[0] == 403


def test_a_name_that_is_refused_over_ipv4_is_not_reached_over_ipv6(site):
    site.internet.dns.add("dual.test", PUBLIC, PUBLIC_V6)
    site.internet.dns.add("inner.test", PRIVATE, PUBLIC_V6)
    policy = {"allow": ["*"], "subnets": {"deny": [f"{PUBLIC}/32"]}}
    box = site.api.create(image="default", networkPolicy=policy)
    assert [curl(box, f"http://{name}.test/")[0] for name in ("dual", "inner")] == [403, 403]


def test_merging_keeps_the_order_of_the_rules_that_are_there(site):
    allow = {"a.x.test": [{"response": {"statusCode": 418}}], "*.x.test": SECRET}
    box = site.api.create(image="default", networkPolicy={"allow": allow})
    route = f"{box.session_path}/network-policy"
    box.api.post(route, {"merge": True, "allow": ["*.x.test"]})
    assert curl(box, "https://a.x.test/")[0] == 418
    shown = box.api.post(route, {"merge": True, "allow": {"*.x.test": SECRET}})["session"]
    assert len(shown["networkPolicy"]["injectionRules"]) == 1
    for mistake in ({"merge": True, "mode": "deny-all"}, {"allow": ["*"], "subnet": {}}):
        assert refusal(box.api.post, route, mistake).status == 400


def test_the_machines_own_loopback_is_not_asked_of_the_proxy():
    config = f'exceptions = ["host.pinfold.internal:{LOCAL_PORT}"]'
    with Internet() as internet, online_server(config, internet=internet, proxy=PROXY_URL) as site:
        internet.serve(LOCAL_PORT, echo, namespace=internet.host)
        with internet.host.entered():
            said = site.api.create().sh(f"echo hello | nc host.pinfold.internal {LOCAL_PORT}")
        assert (said, internet.tunnels) == ("hello\n", [])


@pytest.mark.slow
def test_idle_visitors_of_one_preview_do_not_shut_another(site):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    crowded, quiet = (site.api.create(ports=[80]).full["routes"][0]["url"] for _ in range(2))
    address = urlsplit(crowded).hostname, urlsplit(crowded).port
    crowd = [socket.create_connection(address) for _ in range(4100)]
    try:
        assert httpx.get(quiet, trust_env=False, timeout=60).status_code == 502
    finally:
        for each in crowd:
            each.close()


@pytest.mark.parametrize("path", [b"/My%20Project/r/info/refs", b"/My Project/r.git/info/refs"])
def test_a_git_login_covers_a_path_with_an_escape_in_both_readings(path):
    rule = repository_rule("https://forge.test/My%20Project/r", "user", "password")
    pattern = compile_regex(rule.match.path.text)
    assert pattern.search(path)
    assert not pattern.search(path.replace(b"/r", b"/r2", 1))


@pytest.mark.parametrize(
    ("source", "submodule", "lent"),
    [
        ("acme/app", "Acme/tools/lib.git", True),
        ("acme/team/app.git/", "acme/lib", True),
        ("app.git", "lib.git", True),
        ("acme/app", "acme-corp/lib", False),
        ("acme/app", "other/acme/lib", False),
    ],
)
def test_a_git_login_is_lent_only_to_its_owners_submodules(source, submodule, lent):
    rule = fetch_rule(f"https://forge.test/{source}", "user", "password")
    assert (
        bool(compile_regex(rule.match.path.text).search(f"/{submodule}/info/refs".encode())) == lent
    )
