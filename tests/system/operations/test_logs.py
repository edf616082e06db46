"""The server's log, request ids, and the health route."""

import json
import logging
import os
import re
import subprocess
from contextlib import closing

import httpx
import pytest
from websockets.exceptions import InvalidStatus

from pinfold.control.monitoring import stray_output
from pinfold.server.process import logs
from tests.support import leftovers
from tests.support.api import EXTRAS, SANDBOXES, refusal
from tests.support.server import PINFOLD, Server, eventually
from tests.system.tokens.world import INTERACTIVE, open_socket

HOSTILE = "a\x1b]0;title\x07\x9b2J\r\n2030-01-01 INFO forged\u202e\udcff"


def logged(server):
    return [json.loads(line) for line in (server.home / "logs/server.log").read_text().splitlines()]


def test_every_answer_has_a_request_id(server, box):
    stranger = httpx.get(server.url + SANDBOXES, trust_env=False)
    paths = ("/health", "/ui/", "/nowhere", box.path, f"{EXTRAS}/events?follow=false")
    ids = [each.headers["X-Request-Id"] for each in (stranger, *map(server.api.http.get, paths))]
    ticket = box.api.post(f"{box.session_path}/interactive")["token"]
    with open_socket(server, f"{INTERACTIVE}?token={ticket}") as accepted:
        ids.append(accepted.response.headers["X-Request-Id"])
    with pytest.raises(InvalidStatus) as refused:
        open_socket(server, f"{box.extras_path}/ports/1").close()
    ids.append(refused.value.response.headers["X-Request-Id"])
    assert len(set(ids)) == len(ids)
    assert all(re.fullmatch("req_[0-9a-f]{16}", each) for each in ids)


@pytest.mark.parametrize("given", ["", "two words", "x" * 65, '"quoted"', "--flag", "é"])
def test_an_odd_request_id_is_replaced(server, given):
    answer = server.api.http.get("/health", headers={"X-Request-Id": given.encode()})
    assert answer.headers["X-Request-Id"].startswith("req_")


def test_a_callers_id_ties_the_answer_the_log_and_the_audit_entry_together(server):
    given = "7f3c1a52-9d1e-4b7a-8c55-0e6f2b9a4d10"
    body = {"image": "tiny", "timeout": 1000, "persistent": False}
    answer = server.api.request("POST", "/v3/sandboxes", body, headers={"X-Request-Id": given})
    name, session = answer.json()["sandbox"]["name"], answer.json()["session"]["id"]
    assert answer.headers["X-Request-Id"] == given
    assert server.api.get(f"{EXTRAS}/audit", requestId=given)["entries"][0]["target"] == name

    eventually(lambda: f"{session} ended" in server.log())
    server.api.delete(f"{SANDBOXES}/{name}")
    started, ended = (each for each in logged(server) if session in each["message"])
    assert (started["requestId"], started["route"]) == (given, "POST /v3/sandboxes")
    assert "requestId" not in ended
    assert json.loads(server.cli("server", "logs", "--request", given, "--json").stdout) == started


def test_a_fault_names_its_request_and_a_broken_catalog_fails_the_health_check():
    server = Server()
    try:
        api = server.start().api
        assert api.get("/health") == {"status": "ok"}
        leftovers.change(server.home, "ALTER TABLE sandboxes RENAME TO elsewhere")
        try:
            error = refusal(api.get, SANDBOXES)
            with httpx.Client(base_url=server.url, trust_env=False) as stranger:
                eventually(lambda: stranger.get("/health").status_code == 503)
                assert not re.search("catalog|table|/", stranger.get("/health").text)
            assert "\npinfold_healthy 0.0" in api.request("GET", "/metrics").text
        finally:
            leftovers.change(server.home, "ALTER TABLE elsewhere RENAME TO sandboxes")
        eventually(lambda: api.http.get("/health").is_success)

        assert (error.status, "table" in error.message) == (500, False)
        advice = re.search("`pinfold (server logs --request req_.*)`", error.message)[1]
        shown = server.cli(*advice.split()).stdout
        assert "a request failed\n    Traceback" in shown
        assert "no such table" in shown

        stray = server.home / "logs/stderr.log"
        with stray.open("ab") as file:
            file.write(bytes(stray_output.MAX_BYTES + 1))
        eventually(lambda: stray.stat().st_size == 0)
    finally:
        log = server.remove()
    assert log.count("the server is unhealthy: the catalog cannot be read") == 1
    assert "Traceback" in log  # Which is how every other test learns of a fault.


@pytest.fixture
def written(tmp_path):
    """A home whose log a test writes through the server's own handler."""
    (tmp_path / "logs").mkdir()
    handler = logs.LogFiles(tmp_path / "logs/server.log")
    handler.setFormatter(logs.JsonLines())
    logger = logging.Logger("test")
    logger.addHandler(handler)
    yield Server(home=tmp_path), logger
    handler.close()


def test_what_a_sandbox_wrote_stays_inert_in_the_file_and_on_the_screen(written):
    home, logger = written
    logger.error("%s", HOSTILE, exc_info=ValueError(HOSTILE))
    path = home.home / "logs/server.log"
    assert re.fullmatch(rb"[ -~]+\n", path.read_bytes())
    with path.open("ab") as file:
        file.write(b"plain text \x1b[2J\xff\n[1]\n")

    shown = home.cli("server", "logs").stdout
    assert re.fullmatch(r"[ -~\n]+", shown)
    assert len([line for line in shown.splitlines() if not line.startswith(" ")]) == 3
    raw = home.cli("server", "logs", "--json").stdout
    assert re.fullmatch(r"[ -~\n]+", raw)
    assert [json.loads(line)["message"] for line in raw.splitlines()][::2] == [HOSTILE, "[1]"]


def test_a_log_that_is_a_pipe_gets_its_lines(tmp_path):
    os.mkfifo(path := tmp_path / "server.log")
    with (
        os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe,
        closing(logs.LogFiles(path)) as handler,
    ):
        handler.handle(logging.makeLogRecord({"msg": "a line"}))
        assert pipe.read() == b"a line\n"


def test_the_log_and_each_line_are_bounded(written):
    home, logger = written
    for _ in range(900):
        logger.error("%s", "\x1b" * 1_000_000)
    sizes = [path.stat().st_size for path in home.home.glob("logs/*")]
    assert len(sizes) == 1 + logs.OLDER_FILES
    assert max(sizes) <= logs.FILE_BYTES
    assert len(logged(home)[-1]["message"]) < 17_000


def test_following_prints_each_line_as_it_comes(written):
    home, logger = written
    logger.warning("before")
    argv = [*PINFOLD, "server", "logs", "-f"]
    with subprocess.Popen(argv, env=home.env, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert follower.stdout.readline().endswith("Z WARNING before\n")
            logger.warning("after")
            assert follower.stdout.readline().endswith(" after\n")
        finally:
            follower.kill()
