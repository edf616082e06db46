"""Sandboxes that are still being created."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import Client, Sandbox
from tests.support import leftovers
from tests.support.api import SANDBOXES, SNAPSHOTS, refusal
from tests.support.probes import ALLOWED
from tests.support.server import Server, eventually


@pytest.fixture
def answer(internet):
    """An event, until which the made-up server keeps git waiting."""
    asked, released = threading.Event(), threading.Event()

    def stall(handler):
        asked.set()
        released.wait(60)
        handler.close_connection = True

    internet.routes["/stalled/project.git/info/refs"] = stall
    released.asked = asked
    yield released
    released.set()


def statuses(api, **query):
    return {each["name"]: each["status"] for each in api.get(SANDBOXES, **query)["sandboxes"]}


def test_a_create_from_a_server_that_never_answers_is_listed_and_can_be_deleted(online, answer):
    api, source = online.api, {"type": "git", "url": f"http://{ALLOWED}/stalled/project.git"}
    api.drive("held")
    with ThreadPoolExecutor() as pool:
        body = {"name": "stuck", "tags": {"t": "1"}, "mounts": {"/d": {"drive": "held"}}}
        creating = pool.submit(refusal, api.create, source=source, **body)
        try:
            assert answer.asked.wait(60)
            assert online.cli("ls").stdout.splitlines()[1].split()[:2] == ["stuck", "pending"]
            assert (statuses(api, tags="t:1"), statuses(api, namePrefix="x")) == (
                {"stuck": "pending"},
                {},
            )
            assert statuses(online.api_for("another")) == {}
            online.cli("rm", "stuck")
            error = creating.result(timeout=30)
        finally:
            answer.set()
    assert (error.status, error.code, statuses(api)) == (409, "sandbox_deleted", {})
    assert api.delete(f"{SANDBOXES}/drives/held")["drive"]["version"] == 0
    leftovers.assert_none(online)


@pytest.fixture(scope="module")
def full_server():
    server = Server('[limits]\nsessions = 1\n[capacity]\nwait = "1m"')
    try:
        yield server.start().add_tiny_image()
    finally:
        log = server.remove()
    assert "Traceback" not in log, log


@pytest.mark.parametrize("how", ["create", "fork", "resume"])
def test_a_sandbox_that_waits_for_room_can_be_deleted(full_server, how):
    api = full_server.api
    if how == "resume":
        api.create(name="waiting").stop()
    hog = api.create(name="hog")
    boot = {
        "create": lambda: api.create(name="waiting"),
        "fork": lambda: hog.fork(name="waiting", live=True),
        "resume": lambda: api.get(f"{SANDBOXES}/waiting", resume=True),
    }[how]
    with ThreadPoolExecutor() as pool:
        booting = pool.submit(refusal, boot)
        eventually(lambda: api.get("/pinfold/v1/capacity")["machine"]["waiting"])
        assert statuses(api)["waiting"] == ("stopped" if how == "resume" else "pending")
        full_server.cli("rm", "waiting")
        assert booting.result(timeout=30).code == "sandbox_deleted"
    hog.delete()
    assert statuses(api) == {}
    assert all(each["status"] == "deleted" for each in api.get(SNAPSHOTS)["snapshots"])


def test_a_delete_does_not_queue_behind_resumes_that_would_each_wait(full_server):
    api = full_server.api
    (box := api.create()).stop()
    hog = api.create()
    with ThreadPoolExecutor(3) as pool:
        resumes = [pool.submit(refusal, box.resume) for _ in range(3)]
        eventually(lambda: api.get("/pinfold/v1/capacity")["machine"]["waiting"])
        box.delete()
        assert {each.result().code for each in resumes} <= {"sandbox_deleted", "not_found"}
    hog.delete()


def test_a_call_to_a_pending_sandbox_waits_for_it(full_server):
    api, client = full_server.api, Client(url=full_server.url, token=full_server.token)
    hog = api.create()
    with ThreadPoolExecutor() as pool:
        creating = pool.submit(api.create, name="late")
        eventually(lambda: "late" in statuses(api))
        found = Sandbox.get("late", client=client)
        assert found.info.status == "pending"
        running = pool.submit(found.run, ["hostname"])
        hog.delete()
        assert running.result().stdout == b"late\n"
    creating.result().delete()
