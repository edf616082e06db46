"""Behind a real nginx, with both configurations as the manual prints them."""

import contextlib
import json
import socket
import subprocess

import httpx
import pytest

from pinfold.host.linux.process import find_program
from tests.support.api import EXTRAS, SANDBOXES
from tests.support.server import TINY, eventually
from tests.system.operations import from_afar
from tests.system.operations.from_afar import ADDRESS, API_NAME, authorised, recorded_address

URL = f"https://{API_NAME}:8443"
"""Not the usual port, so that a Host that has lost it is noticed."""


@pytest.fixture(scope="module")
def behind(tmp_path_factory):
    config = from_afar.from_the_manual("Behind a proxy", "toml")
    for name in (API_NAME, from_afar.PREVIEW_NAMES):
        config = config.replace(name, f"{name}:8443")
    with from_afar.served(config, tmp_path_factory.mktemp("proxy")) as server:
        yield server


@pytest.fixture(scope="module")
def nginx(behind):
    program, prefix = find_program("nginx"), behind.issuer.directory
    assert program, "Run: sudo apt-get install nginx-light"
    site = from_afar.from_the_manual("Behind a proxy", "nginx").replace("listen 443", "listen 8443")
    (prefix / "pinfold.conf").write_text(site.replace("/etc/ssl/pinfold", str(prefix)))
    # Its workers cannot enter the prefix, so whatever they tried to buffer there would fail.
    (prefix / "nginx.conf").write_text(from_afar.NGINX_MAIN)

    def answers():
        with contextlib.suppress(httpx.ConnectError):
            return behind.browser.get(f"{URL}/health").is_success

    with subprocess.Popen([program, "-p", prefix, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(answers)
            yield behind
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def sandbox(nginx):
    with from_afar.sandbox_with_site(nginx, URL) as made:
        yield made


@pytest.mark.parametrize(
    ("peer", "recorded"), [("127.0.0.1", "192.0.2.66"), ("127.0.0.2", "127.0.0.2")]
)
def test_only_a_trusted_proxy_may_say_who_is_calling(behind, peer, recorded):
    with httpx.Client(transport=httpx.HTTPTransport(local_address=peer, verify=False)) as http:
        assert recorded_address(behind, http, behind.url, f"from-{peer[-1]}") == recorded


def test_the_public_url_wins_over_the_host_that_a_proxy_sends(behind):
    path = f"{behind.api.create().session_path}/interactive"
    url = behind.api.post(path, {}, headers={"X-Forwarded-For": "192.0.2.1"})["url"]
    assert url == f"wss://{API_NAME}:8443{EXTRAS}/interactive"


@pytest.mark.slow
def test_commands_large_files_and_terminals_get_through(nginx, sandbox):
    from_afar.check_streaming(sandbox)
    from_afar.check_transfer(sandbox, 100 << 20)
    from_afar.check_terminal(nginx, sandbox, URL)


@pytest.mark.slow
def test_previews_and_forwarded_ports_get_through(nginx, sandbox):
    from_afar.check_preview(nginx, sandbox)
    with sandbox.forward_port(3000) as address, socket.create_connection(address, 30) as tunnel:
        tunnel.sendall(b"GET /tunnelled HTTP/1.0\r\n\r\n")
        assert b"/tunnelled" in tunnel.makefile("rb").read()


@pytest.mark.slow
def test_the_audit_log_has_the_callers_own_address(nginx):
    assert recorded_address(nginx, nginx.browser, URL, "through-nginx") == ADDRESS


@pytest.mark.slow
def test_events_arrive_as_they_happen(nginx):
    with nginx.browser.stream("GET", f"{URL}{EXTRAS}/events", headers=authorised(nginx)) as stream:
        name = nginx.api.create(image=TINY).name
        assert any(json.loads(line).get("sandbox") == name for line in stream.iter_lines())


@pytest.mark.slow
def test_the_dashboard_signs_in(nginx):
    assert "<script" in nginx.browser.get(f"{URL}/ui/").text
    code = nginx.api.post(f"{EXTRAS}/logins/codes")["code"]
    headers = {"Authorization": f"Bearer {code}", "Origin": URL}
    answer = nginx.browser.post(f"{URL}{EXTRAS}/logins", json={}, headers=headers)
    headers["Authorization"] = f"Bearer {answer.json()['secret']}"
    assert nginx.browser.get(f"{URL}{SANDBOXES}", headers=headers).is_success
