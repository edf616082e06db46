"""A visit to a service's preview wakes its sandbox, and waits until the service is ready."""

import contextlib
import http.client
import random
import resource
import select
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.sync.client import connect

import pinfold
from pinfold.control.services.waking import FIRST_PAUSE_S, MAX_HELD_OF_ALL, MAX_HELD_OF_ONE
from tests.support import leftovers
from tests.support.api import EXTRAS
from tests.support.server import eventually
from tests.system.output.conftest import sandbox_on
from tests.system.previews.test_previews import INSIDE
from tests.system.previews.wildcards import free_port

GATE = "until [ -e open ]; do sleep .05; done"
"""Keeps a service from listening until the test lets it."""
SITE = f"{GATE}; exec httpd -f -p 3000"
browser = httpx.Client(trust_env=False, timeout=120, limits=httpx.Limits(max_connections=None))


def serving(sandbox, script=SITE, **options):
    sandbox.run("echo hello > index.html; touch open", shell=True, check=True)
    sandbox.services.add("web", ["sh", "-c", script], port=3000, **options)
    return sandbox.url(3000)


def shut_and_stop(sandbox):
    sandbox.run(["rm", "open"], check=True)
    sandbox.stop()


def open_once_woken(sandbox):
    eventually(lambda: sandbox.refresh().status == "running")
    sandbox.files.write("open", "")


def begin_visit(url, **headers):
    """Send a request, and return the connection on which its answer will come."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    connection.request("GET", "/", headers=headers)
    return connection


def outcome(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


def first_answers(urls):
    """Visit all at once, and return the statuses of those that are answered first. Then leave."""
    with contextlib.ExitStack() as stack:
        visits = [stack.enter_context(contextlib.closing(begin_visit(url))) for url in urls]
        poll = select.poll()
        for each in visits:
            poll.register(each.sock, select.POLLIN)
        answered = {number for number, _ in poll.poll(60_000)}
        return [outcome(each)[0] for each in visits if each.sock.fileno() in answered]


def wakes(server, sandbox):
    entries = server.api.get(f"{EXTRAS}/audit", sandbox=sandbox.name, sortOrder="asc", limit=100)
    return [each for each in entries["entries"] if each["action"] == "sandbox.wake"]


def sessions(sandbox):
    return len(list(sandbox.sessions()))


@pytest.fixture
def sandbox(server):
    with sandbox_on(server, ports=[3000, 3001]) as sandbox:
        yield sandbox


def test_fifty_visits_wake_a_sleeping_sandbox_once_and_wait_for_its_service(server, sandbox):
    url = serving(sandbox)
    sandbox.run(["rm", "open"], check=True)
    sandbox.update(idle=1)
    eventually(lambda: sandbox.refresh().status == "stopped")
    assert sandbox.info.stop_reason.code == "idle"
    visits = [begin_visit(url) for _ in range(50)]
    # Visits that wait are a use, so it stays awake for longer than its idle time.
    eventually(lambda: sessions(sandbox) == 2)
    eventually(lambda: next(sandbox.sessions()).timeout.total_seconds() > 2)
    sandbox.files.write("open", "")
    assert [outcome(each) for each in visits] == [(200, "hello\n")] * 50
    assert sessions(sandbox) == 2
    [entry] = wakes(server, sandbox)
    assert (entry["status"], entry["detail"]) == (200, "3000")


def test_only_the_port_of_a_service_wakes_it(server, sandbox):
    serving(sandbox)
    other = sandbox.url(3001)
    sandbox.stop()
    assert "This sandbox has stopped" in browser.get(other).text
    assert "A visit wakes it" in server.cli("preview", sandbox.name, "3000").stderr
    assert sandbox.refresh().status == "stopped"


def test_a_body_and_a_websocket_survive_the_wait(server):
    client = pinfold.Client(url=server.url, token=server.token)
    with pinfold.Sandbox.create(client=client, ports=[3000]) as sandbox:
        sandbox.files.write("app.js", INSIDE)
        url = serving(sandbox, f"{GATE}; exec node app.js")
        shut_and_stop(sandbox)

        def echo():
            with connect(url.replace("http", "ws"), proxy=None, open_timeout=120) as socket:
                socket.recv(60)
                socket.send("ping")
                return socket.recv(60)

        bodies = [random.Random(size).randbytes(size) for size in (10, 700_000)]
        with ThreadPoolExecutor() as pool:
            echoed = pool.submit(echo)
            posts = [pool.submit(browser.post, f"{url}/mirror", content=body) for body in bodies]
            open_once_woken(sandbox)
            assert [each.result().content for each in posts] == bodies
            assert echoed.result() == "ping"


def test_a_visit_waits_through_a_stop_and_through_a_restart_of_the_service(sandbox):
    slow_to_stop = f"trap '{GATE}; exit' TERM; httpd -f -p 3000 & wait"
    url = serving(sandbox, f"{GATE}; {slow_to_stop}")
    sandbox.run("rm open; (trap '' TERM; sleep 2; touch open) >/dev/null 2>&1 &", shell=True)
    with ThreadPoolExecutor() as pool:
        first = sandbox.info.session_id
        stopping = pool.submit(sandbox.stop)
        eventually(lambda: sandbox.refresh().status != "running")
        visit = begin_visit(url)
        stopping.result()
        open_once_woken(sandbox)
        assert outcome(visit) == (200, "hello\n")
        assert sandbox.info.session_id != first

    sandbox.run("rm open; killall httpd; while pidof httpd; do sleep .02; done", shell=True)
    visit = begin_visit(url)
    sandbox.files.write("open", "")
    assert outcome(visit) == (200, "hello\n")


def test_a_stranger_neither_wakes_a_private_preview_nor_learns_that_it_sleeps(server, sandbox):
    url = serving(sandbox)
    sandbox.update(private_previews=True)
    link, awake = sandbox.url(3000), browser.get(url)
    sandbox.stop()
    for asleep in (browser.get(url), browser.get(f"{link}0"), browser.post(url, content="a")):
        assert (asleep.status_code, asleep.text) == (401, awake.text)
    assert (sandbox.refresh().status, wakes(server, sandbox)) == ("stopped", [])
    assert httpx.get(link, follow_redirects=True, trust_env=False, timeout=120).text == "hello\n"


def test_a_visit_is_checked_again_after_its_wait(sandbox):
    url = serving(sandbox)
    shut_and_stop(sandbox)
    visit = begin_visit(url)
    eventually(lambda: sandbox.refresh().status == "running")
    sandbox.update(private_previews=True)
    sandbox.files.write("open", "")
    assert outcome(visit)[0] == 401


@pytest.mark.parametrize(
    ("change", "status"), [({"private_previews": True}, 401), ({"ports": [3001]}, 404)]
)
def test_a_waiting_visit_wakes_nothing_once_it_would_be_refused(sandbox, change, status):
    url = serving(sandbox)
    shut_and_stop(sandbox)
    visit = begin_visit(url)
    eventually(lambda: sandbox.refresh().status == "running")
    sandbox.update(**change)
    time.sleep(FIRST_PAUSE_S)  # Until then, the pause alone would prevent a second wake.
    sandbox.stop()
    assert outcome(visit)[0] == status
    assert sandbox.refresh().status == "stopped"


def test_a_wake_whose_session_crashes_is_followed_by_a_pause(server, sandbox):
    url = serving(sandbox)
    sandbox.stop()
    assert browser.get(url).text == "hello\n"
    leftovers.kill_session(server, sandbox.refresh().session_id)
    eventually(lambda: sandbox.refresh().status == "failed")
    eventually(lambda: browser.get(url).text == "hello\n")
    first, second = wakes(server, sandbox)
    assert second["time"] - first["time"] >= 1000 * FIRST_PAUSE_S


def test_a_crashing_service_gives_a_page_without_its_output_and_no_storm(server, sandbox):
    url = serving(sandbox, "[ -e open ] || { echo hunter2; exit 3; }; exec httpd -f -p 3000")
    shut_and_stop(sandbox)
    for page in (browser.get(url) for _ in range(2)):
        assert (page.status_code, "The service has failed" in page.text) == (502, True)
        assert "hunter2" not in page.text
    assert len(wakes(server, sandbox)) == 1


def test_only_so_many_visits_wait_and_one_that_leaves_frees_its_place(sandbox):
    url = serving(sandbox)
    shut_and_stop(sandbox)
    assert first_answers([url] * (MAX_HELD_OF_ONE + 1)) == [429]

    def is_held():
        with contextlib.suppress(httpx.ReadTimeout):
            return browser.get(url, timeout=0.5).status_code != 429
        return True

    eventually(is_held)


@pytest.mark.slow
def test_only_so_many_visits_wait_on_the_whole_server(server):
    with contextlib.ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        urls = []
        for _ in range(MAX_HELD_OF_ALL // MAX_HELD_OF_ONE + 1):
            sandbox = stack.enter_context(sandbox_on(server, ports=[3000]))
            sandbox.services.add("web", ["sleep", "777"], port=3000, wait=False)
            urls += [sandbox.url(3000)] * MAX_HELD_OF_ONE
        assert first_answers(urls[: MAX_HELD_OF_ALL + 1]) == [429]


def test_under_a_wildcard_domain_after_a_restart_and_within_the_quota(start_server):
    port = free_port()
    previews = f'[previews]\nurl = "https://*.previews.test"\nport = {port}\n'
    server = start_server(f"{previews}[quotas]\nsessions = 1")
    sandbox = sandbox_on(server, ports=[3000])
    host = urlsplit(serving(sandbox)).hostname
    sandbox.stop()
    other = sandbox_on(server)
    server.restart()

    def visit():
        return browser.get(f"http://127.0.0.1:{port}", headers={"Host": host})

    pages = [visit() for _ in range(30)]
    assert {(each.status_code, "could not be woken" in each.text) for each in pages} == {
        (503, True)
    }
    assert "quota" not in pages[0].text
    attempts = [each["status"] for each in wakes(server, sandbox)]
    assert attempts in [[429] * count for count in range(1, 6)]
    other.delete()
    assert eventually(lambda: visit().text == "hello\n", within=90)


@pytest.mark.slow
def test_a_visit_waits_only_so_long(start_server):
    sandbox = sandbox_on(start_server('[previews]\nwait = "1s"'), ports=[3000])
    url = serving(sandbox)
    shut_and_stop(sandbox)
    page = browser.get(url)
    assert (page.status_code, page.headers["retry-after"]) == (503, "5")
    assert "still starting" in page.text
    open_once_woken(sandbox)
    assert eventually(lambda: browser.get(url).text == "hello\n")
