import json
import random
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.api import EXTRAS, Api
from tests.support.server import eventually
from tests.system.previews.wildcards import free_port, wildcard_with_tls

INSIDE = Path(__file__).with_name("inside.js").read_text()
# Redirects to itself as localhost, and shows the request its own head.
_REDIRECT = rb"""
head=$(while read -r line && [ ${#line} -gt 1 ]; do echo "$line"; done | tr -d '\r')
printf 'HTTP/1.1 302 Found\r\nLocation: http://localhost:3000/new\r\n\r\n%s' "$head"
"""
browser = httpx.Client(trust_env=False, verify=False, timeout=30)


def serve(box):
    command = box.start("node", "-e", INSIDE)
    eventually(lambda: box.logs(command, follow=False))
    return box.full["routes"][0]["url"]


def serve_files(box, text):
    box.sh(f"echo {text} > index.html; httpd -p 127.0.0.1:3000")


@pytest.fixture(scope="module")
def site(server):
    box = server.api.create(image="default", ports=[3000, 3001], persistent=False)
    box.url = serve(box)
    yield box
    box.delete()


def test_each_port_has_an_origin_of_its_own_that_needs_no_dns(server, site):
    routes = site.full["routes"]
    assert [route["port"] for route in routes] == [3000, 3001]
    assert len({urlsplit(url).hostname for url in (server.url, *(r["url"] for r in routes))}) == 3
    curl = subprocess.run(
        ["curl", "-fsS", "--noproxy", "*", f"{site.url}/a?b"], capture_output=True
    )
    assert json.loads(curl.stdout)["url"] == "/a?b"
    assert site.api.get(site.session_path)["routes"] == routes


def test_the_api_is_not_on_a_previews_origin(server, site):
    authorised = {"Authorization": f"Bearer {server.token}"}
    assert browser.get(f"{site.url}/v2/sandboxes", headers=authorised).json()["url"]


def test_a_websocket_echoes_and_has_the_same_host_as_a_plain_request(site):
    host = browser.get(site.url).json()["headers"]["host"]
    with connect(site.url.replace("http", "ws"), proxy=None) as client:
        assert (client.response.status_code, client.recv(30)) == (101, f"{host}/")
        client.send("ping")
        assert client.recv(30) == "ping"


def test_a_stream_arrives_as_it_is_written_and_its_end_frees_the_connection(site):
    with browser.stream("GET", f"{site.url}/stream") as response:
        assert next(response.iter_lines()) == "first"
    assert eventually(lambda: site.sh("ss -Htn state established | wc -l") == "0\n")


def test_large_bodies_pass_both_ways_on_one_connection(site):
    body = random.Random(6).randbytes(700_000)
    for content in (body, iter([body[:1], body[1:]])):
        assert browser.post(f"{site.url}/mirror", content=content).content == body
    assert browser.head(site.url).status_code == 200


def test_a_page_explains_each_failure(site):
    silent = browser.get(site.full["routes"][1]["url"])
    assert (silent.status_code, "Nothing is listening on port 3001" in silent.text) == (502, True)
    assert browser.get(f"{site.url}/hang-up").status_code == 502
    with socket.create_connection((urlsplit(site.url).hostname, urlsplit(site.url).port)) as client:
        client.sendall(b"\x16\x03\x01 not http\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 400")


def test_a_name_that_was_rebound_to_a_preview_is_refused(site):
    own = urlsplit(site.url).hostname
    for host in ("attacker.test", "localhost:3000", f"{own}.attacker.test", f"{own}:1@other.test"):
        for more in ({}, {"X-Forwarded-Host": own, "Origin": f"http://{host}"}):
            assert browser.get(site.url, headers={"Host": host, **more}).status_code == 404


def test_the_app_sees_localhost_and_takes_only_its_own_pages_for_its_own(server, site):
    def seen(origin):
        headers = browser.post(site.url, headers={"Origin": origin}).json()["headers"]
        return headers["origin"], f"http://{headers['host']}"

    assert seen(site.url) == ("http://localhost:3000", "http://localhost:3000")
    for foreign in (site.full["routes"][1]["url"], server.url, "null", "https://other.test"):
        assert seen(foreign) == (foreign, "http://localhost:3000")
    assert seen("http://localhost:3000")[0] == "http://foreign.invalid"


def test_a_redirect_and_a_cookie_for_localhost_work_at_the_preview(site):
    with httpx.Client(trust_env=False, follow_redirects=True) as visitor:
        home = visitor.get(f"{site.url}/login")
    assert (home.url, home.json()["headers"]["cookie"]) == (f"{site.url}/home", "id=1")


def test_the_links_of_a_page_of_any_length_lead_to_the_preview(site):
    for count, says_length in ((0, True), (3, True), (50_000, False), (1, True)):
        page = browser.get(f"{site.url}/links/{count}")
        assert page.text == f'<a href="{site.url}/">' * count
        assert ("content-length" in page.headers) == says_length
    assert browser.head(f"{site.url}/links/3").status_code == 200


def test_stored_json_comes_back_as_it_was_sent(site):
    note = {"hook": "http://localhost:3000/hook"}
    whole = {"stored": [note], "self": f"{site.url}/notes"}
    assert browser.post(f"{site.url}/notes", json=note).json() == whole
    assert browser.get(f"{site.url}/notes").json() == whole


def test_a_compressed_bundle_opens_its_socket_at_the_preview(site):
    query = '"?protocol=auto%3A&hostname=0.0.0.0&port=0&pathname=%2Fws"'
    assert browser.get(f"{site.url}/bundle").text == " " * 1_000_000 + query
    with pytest.raises(httpx.TransportError):
        browser.get(f"{site.url}/bundle-damaged")


def test_a_websocket_opens_at_a_private_previews_printed_url(server, create):
    box = create(image="default", ports=[3000], privatePreviews=True)
    serve(box)
    link = server.cli("preview", box.name, "3000").stdout.strip().replace("http", "ws", 1)
    for more, target in (("", "/"), ("&room=1", "/?room=1")):
        with connect(link + more, proxy=None) as client:
            assert (client.response.status_code, client.recv(30)) == (
                101,
                f"localhost:3000{target}",
            )
    with pytest.raises(InvalidStatus, match="401"):
        connect(link + "0", proxy=None)


def test_a_url_lasts_through_stops_and_restarts_and_goes_with_its_port(start_server):
    server = start_server()
    box = server.api.create(name="dev", ports=[3000])
    url = box.full["routes"][0]["url"]
    box.stop()
    server.restart()
    box.api, stopped = server.api, browser.get(url)
    assert (stopped.status_code, "pinfold resume dev" in stopped.text) == (503, True)
    serve_files(box.resume(), "again")
    assert browser.get(url).text == "again\n"
    assert box.fork(live=True).full["routes"][0]["url"] != url
    for _ in range(3):
        assert box.api.patch(box.path, {"ports": []})["routes"] == []
        with pytest.raises(httpx.TransportError):
            httpx.get(url, trust_env=False, verify=False)
        box.api.patch(box.path, {"ports": [3000]})
        assert browser.get(url).text == "again\n"
    box.delete()
    with pytest.raises(httpx.TransportError):
        httpx.get(url, trust_env=False, verify=False)


def test_what_is_open_to_a_private_preview_ends_with_its_token(server, create):
    box = create(image="default", ports=[3000], privatePreviews=True)
    url, maker = serve(box).replace("http", "ws"), Api(server.url, server.mint(sandbox=box.name))

    def opened_by(api):
        token = api.post(f"{EXTRAS}/sandboxes/{box.name}/preview-token")["token"]
        return connect(url, proxy=None, additional_headers={"X-Pinfold-Preview-Token": token})

    with opened_by(server.api) as kept, opened_by(maker) as doomed:
        assert kept.recv(30) == doomed.recv(30)
        server.api.delete(f"{EXTRAS}/tokens/{maker.get(f'{EXTRAS}/whoami')['token']['id']}")
        with pytest.raises(ConnectionClosed):
            doomed.recv(15)
        kept.send("ping")
        assert kept.recv(30) == "ping"


def test_a_private_preview_needs_its_own_current_token_and_never_shows_it_inside(create, site):
    def token(box, **body):
        return box.api.post(f"{EXTRAS}/sandboxes/{box.name}/preview-token", body)["token"]

    box = create(image="default", ports=[3000], privatePreviews=True)
    url, good, brief = serve(box), token(box), token(box, expiration=1000)
    later = f"{int(good.split('.')[0]) + 1}.{good.split('.')[1]}"
    for bad in ("", "junk", token(site), later):
        assert browser.get(url, params={"pinfold_token": bad}).status_code == 401
    with pytest.raises(InvalidStatus):
        connect(url.replace("http", "ws"), proxy=None)

    by_header = browser.get(url, headers={"X-Pinfold-Preview-Token": good})
    with httpx.Client(trust_env=False, follow_redirects=True, cookies={"own": "1"}) as visitor:
        by_link = visitor.get(f"{url}//other.test/?a=1&pinfold_token={good}")
    assert (by_link.json()["url"], by_link.json()["headers"]["cookie"]) == (
        "/other.test/?a=1",
        "own=1",
    )
    assert (by_header.status_code, good in by_header.text + by_link.text) == (200, False)
    expired = {"X-Pinfold-Preview-Token": brief}
    assert eventually(lambda: browser.get(url, headers=expired).status_code == 401)


def test_under_a_wildcard_domain_one_connection_serves_each_request_by_its_host(start_server):
    port = free_port()
    api = start_server(f'[previews]\nurl = "https://*.previews.test"\nport = {port}').api
    hosts = []
    for text in ("one", "two"):
        box = api.create(ports=[3000])
        serve_files(box, text)
        (route,) = box.full["routes"]
        assert (route["url"], len(route["subdomain"])) == (
            f"https://{route['subdomain']}.previews.test",
            26,
        )
        hosts.append(urlsplit(route["url"]).hostname)

    def get(host):
        return browser.get(f"http://127.0.0.1:{port}", headers={"Host": host})

    assert [get(host).text for host in hosts * 2] == ["one\n", "two\n"] * 2
    for host in ("guess.previews.test", hosts[0].replace("previews", "other"), "localhost:3000"):
        assert get(host).status_code == 404


def redirecting(server):
    """Starts that site under the server's wildcard, and returns its name."""
    box = server.api.create(ports=[3000])
    box.write("site", _REDIRECT)
    box.start("nc", "-ll", "-p", "3000", "-e", "sh", "site")
    eventually(lambda: ":3000" in box.sh("netstat -ltn"))
    return urlsplit(box.full["routes"][0]["url"]).hostname


def test_a_redirect_keeps_the_port_by_which_the_visitor_came(start_server):
    port = free_port()
    name = redirecting(
        start_server(f'[previews]\nurl = "https://*.previews.test:8443"\nport = {port}')
    )
    for given, expected in (("", ":8443"), (":9443", ":9443"), (":443", "")):
        answer = browser.get(f"http://127.0.0.1:{port}", headers={"Host": name + given})
        assert answer.headers["location"] == f"https://{name}{expected}/new"


def test_keep_host_shows_an_app_the_previews_own_name_and_scheme(start_server, tmp_path):
    port = free_port()
    name = redirecting(start_server(wildcard_with_tls(port, tmp_path) + "keep_host = true"))
    sent = {"Host": name, "Origin": f"https://{name}:{port}", "X-Forwarded-Proto": "gopher"}
    answer = browser.get(f"https://127.0.0.1:{port}", headers=sent)
    seen = [line for line in answer.text.split("\n") if line.partition(":")[0] in sent]
    assert seen == [f"Host: {name}", f"Origin: {sent['Origin']}", "X-Forwarded-Proto: https"]
    assert answer.headers["location"] == "http://localhost:3000/new"


def test_a_forwarded_port_carries_raw_tcp_for_its_own_project_only(server, box):
    box.start("nc", "-l", "-p", "4000", "-e", "cat")
    eventually(lambda: ":4000" in box.sh("netstat -ltn"))

    def forward(token, port=4000):
        url = f"{server.url.replace('http', 'ws')}{box.extras_path}/ports/{port}"
        return connect(url, additional_headers={"Authorization": f"Bearer {token}"}, proxy=None)

    refusals = (("junk", 4000, 401), (server.token_for("other"), 4000, 404), (server.token, 1, 503))
    for token, port, status in refusals:
        with pytest.raises(InvalidStatus) as refused:
            forward(token, port)
        assert refused.value.response.status_code == status
    data, echoed = random.Random(7).randbytes(300_000), b""
    with forward(server.token) as client:
        client.send(data)
        client.send("end")
        while isinstance(message := client.recv(30), bytes):
            echoed += message
    assert echoed == data
