"""The guestbook is built with Debian's PostgreSQL, falls asleep, and is woken by a real browser."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect

import pinfold
from tests.support.browser import chromium
from tests.support.checkout import CHECKOUT
from tests.support.server import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.container_only("it is slow")]

FIRST, SECOND = "Written before the nap", "Posted to a sleeping sandbox"


def test_a_row_outlasts_sleep_and_a_visit_finds_it(server, start_server):
    # `server` has filled the cache of layers, so the built-in images are quick to set up.
    own = start_server(image=False)
    own.cli("setup")
    argv = [sys.executable, CHECKOUT / "examples/sleeping_guestbook.py"]
    done = subprocess.run(argv, env=own.env, capture_output=True, text=True)
    assert (done.returncode, "It was idle for 10s." in done.stderr) == (0, True), done.stderr
    url, client = done.stdout.strip(), pinfold.Client(url=own.url, token=own.token)
    sandbox = pinfold.Sandbox.get("guestbook", client=client)

    def falls_asleep():
        eventually(lambda: sandbox.refresh().status == "stopped", within=120)
        return len(list(sandbox.sessions()))

    with chromium(urlsplit(url).hostname) as browser:
        page = browser.new_page()
        page.set_default_timeout(120_000)
        assert falls_asleep() == 1
        page.goto(url)
        expect(page.get_by_role("listitem")).to_have_text([FIRST])
        assert falls_asleep() == 2
        page.get_by_label("Note").fill(SECOND)
        page.get_by_role("button").click()
        expect(page.get_by_role("listitem")).to_have_text([FIRST, SECOND], timeout=120_000)

    assert falls_asleep() == 3
    with httpx.Client(trust_env=False, timeout=120) as visitor, ThreadPoolExecutor(50) as pool:
        pages = [*pool.map(visitor.get, [url] * 50)]
    assert {(each.status_code, SECOND in each.text) for each in pages} == {(200, True)}
    assert falls_asleep() == 4
    log = "".join(entry.text for entry in sandbox.services.logs("db"))
    assert "database system is shut down" in log
    assert "not properly shut down" not in log
