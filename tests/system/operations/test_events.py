"""The event stream: what raises an event, who hears it, and what a bad reader costs."""

import contextlib
import itertools
import json
import signal
import subprocess
import uuid

import httpx
import pytest

import pinfold
from pinfold.control.events import feed
from pinfold.control.events.notices import Audience, Notice
from pinfold.model.errors import CapacityError
from pinfold.model.tokens import Caller, SandboxRef
from tests.support import leftovers
from tests.support.api import DRIVES, EXTRAS, SNAPSHOTS, Api, refusal
from tests.support.relay import Relay
from tests.support.server import PINFOLD, eventually

EVENTS = f"{EXTRAS}/events"
TOKENS = f"{EXTRAS}/tokens"


def kept(api, **params):
    response = api.request("GET", EVENTS, params={"follow": False, **params})
    return [json.loads(line) for line in response.content.splitlines()]


def now(api):
    """An id after which only what is yet to happen comes."""
    with api.http.stream("GET", EVENTS) as response:
        return response.headers["X-Pinfold-After"]


@contextlib.contextmanager
def following(api, **params):
    with api.http.stream("GET", EVENTS, params=params) as response:
        assert response.headers["content-type"] == "application/x-ndjson"
        records = map(json.loads, response.iter_lines())
        assert next(records) == {}
        yield filter(None, records)


@pytest.fixture
def name():
    return f"events-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def tenant(server, name):
    """A project of its own, in which nothing else happens."""
    return Api(server.url, server.mint(project=name))


def test_each_step_of_a_life_is_told_in_order(server, create, name):
    api, start = server.api, now(server.api)
    api.drive(name)
    box = create(name=name, mounts={"/d": {"drive": name}}, keepLastSnapshots={"count": 1})
    api.patch(box.path, {"tags": {"a": "b"}})
    api.post(f"{box.session_path}/extend-timeout", {"duration": 60_000})
    first = box.snapshot(stop=False)["id"]
    second = box.stop()["snapshot"]["id"]
    api.patch(f"{EXTRAS}/drives/{name}", {"keepVersions": 5})
    api.post(f"{EXTRAS}/drives/{name}/restore", {"version": 1})
    token = api.post(TOKENS, {"sandbox": name})["token"]["id"]
    box.delete()
    for _ in range(2):
        api.delete(f"{SNAPSHOTS}/{second}")
    api.delete(f"{DRIVES}/{name}")

    told = [e for e in kept(api, after=start) if name in (e.get("sandbox"), e.get("drive"))]
    details = ("sessionId", "snapshotId", "tokenId", "version")
    assert [(e["type"], *(e[key] for key in details if key in e)) for e in told] == [
        ("drive.created",),
        ("sandbox.created",),
        ("session.started", box.id),
        ("sandbox.updated",),
        ("session.extended", box.id),
        ("snapshot.created", first),
        ("drive.committed", box.id, 1),
        ("snapshot.created", second),
        ("snapshot.deleted", first),
        ("session.stopped", box.id),
        ("drive.updated",),
        ("drive.committed", 2),
        ("token.created", token),
        ("sandbox.deleted",),
        ("token.revoked", token),
        ("snapshot.deleted", second),
        ("drive.deleted",),
    ]
    assert [e["id"] for e in told] == sorted({e["id"] for e in told})
    assert all(e["project"] == "default" and e["message"] and e["requestId"] for e in told)
    assert [e["reason"]["code"] for e in told if "reason" in e] == ["stopped"]


def test_a_timeout_and_a_crash_are_told_though_no_request_caused_them(server, create):
    with following(server.api) as records:
        overdue, doomed = create(timeout=1000, persistent=False), create(persistent=False)
        leftovers.kill_session(server, doomed.id)
        stops = (e for e in records if "reason" in e and e["sessionId"] in (overdue.id, doomed.id))
        stops = [*itertools.islice(stops, 2)]
    reasons = {e["sessionId"]: e["reason"]["code"] for e in stops}
    assert reasons == {overdue.id: "timeout", doomed.id: "crashed"}
    assert not [e for e in stops if "requestId" in e]


def test_what_is_refused_raises_nothing(tenant):
    tenant.drive("d")
    start = now(tenant)
    tenant.drive("d")
    refusal(tenant.post, f"{DRIVES}/d/fork", {"name": "empty"})
    refusal(tenant.create, image="missing")
    assert kept(tenant, after=start) == []


def test_a_token_hears_only_of_its_own_scope(server, create, tenant, name):
    start = now(server.api)
    own, other = create(), create()
    tenant.drive("private")
    operator = server.api.post(TOKENS, {"operator": True})["token"]["id"]
    reader = Api(server.url, server.mint(readOnly=True))
    confined = Api(server.url, server.mint(sandbox=own.name))

    def heard(api, key):
        return {e.get(key) for e in kept(api, after=start)}

    assert heard(server.api, "project") >= {"default", name}
    assert operator in heard(server.api, "tokenId")
    assert heard(tenant, "project") == {name}
    assert heard(reader, "project") == {"default"}
    assert heard(reader, "sandbox") >= {own.name, other.name}
    assert operator not in heard(reader, "tokenId")
    assert (heard(confined, "sandbox"), heard(confined, "tokenId")) == ({own.name}, {None})

    own.delete()
    assert heard(Api(server.url, server.mint(sandbox=create(name=own.name).name)), "type") == {
        "sandbox.created",
        "session.started",
    }


def test_a_follower_gets_what_is_new_until_its_token_is_revoked(server, tenant, name):
    tenant.drive("old")
    made = tenant.post(TOKENS, {"readOnly": True})
    with following(Api(server.url, made["secret"])) as records:
        server.mint()
        tenant.drive("new")
        assert next(records)["drive"] == "new"
        tenant.delete(f"{TOKENS}/{made['token']['id']}")
        with pytest.raises(httpx.RemoteProtocolError):
            list(records)


def test_a_stream_resumes_after_an_id_and_admits_a_gap(tenant):
    for drive in "abc":
        tenant.drive(drive)
    first = next(e for e in kept(tenant) if e.get("drive") == "a")
    with following(tenant, after=first["id"]) as records:
        assert [next(records)["drive"], next(records)["drive"]] == ["b", "c"]
    for unknown in ("evt_00000000000001", "evt_ffffffffffffff"):
        gap, *rest = kept(tenant, after=unknown)
        assert gap["type"] == "events.dropped"
        assert rest == kept(tenant) == kept(tenant, after=gap["id"])
    assert refusal(kept, tenant, after="yesterday").message.startswith("after: pass an event's id")


def test_a_sandbox_has_only_so_many_followers_and_gets_their_places_back(server, box):
    api = Api(server.url, server.mint(sandbox=box.name))
    with contextlib.ExitStack() as stack:
        _held = [stack.enter_context(following(api)) for _ in range(feed.MAX_SANDBOX_FOLLOWERS)]
        assert refusal(kept, api).status == 429
        assert kept(server.api)
    eventually(lambda: api.http.get(EVENTS, params={"follow": False}).is_success)


def caller(project="p", **scope):
    return Caller(project=project, subject="", expires_at=0, **scope)


def notice(project):
    return Notice("drive.created", Audience(project), project, "")


def test_projects_cannot_take_each_others_places_or_the_operators():
    events = feed.Events()
    for project in range(feed.MAX_FOLLOWERS // feed.MAX_PROJECT_FOLLOWERS):
        for number in range(feed.MAX_PROJECT_FOLLOWERS):
            events.follow(caller(str(project), sandbox=SandboxRef(str(number), "")), None)
        with pytest.raises(CapacityError, match="The project has"):
            events.follow(caller(str(project)), None)
    with pytest.raises(CapacityError, match="The server has"):
        events.follow(caller("late"), None)
    assert events.follow(caller("0", operator=True), None) in events.followers


def test_where_a_stream_starts_does_not_tell_when_another_project_last_acted():
    events = feed.Events()
    theirs = events.follow(caller("other"), None)
    events.publish(notice("other"))
    (event,) = events.take(theirs)
    assert events.follow(caller(), None).place > event.serial

    # Nor does the line between the ids that are taken and those that are from the future.
    events.publish(notice("other"))
    (event,) = events.take(theirs)
    mine = events.follow(caller(), event.serial + 1)
    assert events.take(mine) == []
    events.publish(notice("p"))
    assert [each.notice.project for each in events.take(mine)] == ["p"]


def test_a_slow_follower_holds_nothing_and_is_told_what_it_missed():
    events = feed.Events(most=10)
    slow, idle = events.follow(caller("busy"), None), events.follow(caller("quiet"), None)
    events.publish(*[notice("busy")] * 1000)
    assert [e.notice.type for e in events.take(slow)] == ["events.dropped", *["drive.created"] * 10]
    assert events.take(slow) == []
    # Another project's flood has cost it nothing.
    events.publish(notice("quiet"))
    assert [e.notice.type for e in events.take(idle)] == ["drive.created"]


def test_the_sdk_follows_across_cut_connections_without_loss_or_repeat(server, name):
    token = server.mint(project=name)
    direct = pinfold.Client(url=server.url, token=token)
    (minted,) = pinfold.Events.list(client=direct)
    drives = [f"d{number}" for number in range(8)]
    for drive in drives:
        Api(server.url, token).drive(drive)
    with Relay(server.url) as relay:
        relay.cut_after = 900
        client = pinfold.Client(url=relay.url, token=token)
        with contextlib.closing(pinfold.Events.follow(after=minted.id, client=client)) as events:
            assert [e.drive for e in itertools.islice(events, len(drives))] == drives
        assert relay.cuts


@pytest.mark.anyio
async def test_the_async_sdk_lists_and_follows(server, tenant, name):
    client = pinfold.Client(url=server.url, token=server.mint(project=name))
    tenant.drive("d")
    listed = await pinfold.AsyncEvents.list(client=client)
    assert (listed[-1].type, listed[-1].drive, listed[-1].project) == ("drive.created", "d", name)
    async with contextlib.aclosing(pinfold.AsyncEvents.follow(after="0", client=client)) as events:
        assert [await anext(events) for _ in listed] == listed


def test_the_cli_prints_and_follows_and_keeps_names_inert(server, tenant, name):
    env = server.env | {"PINFOLD_URL": server.url}
    env["PINFOLD_TOKEN"] = server.mint(project=name, name="a\x9b31m\u202eb")
    shown = subprocess.check_output([*PINFOLD, "events"], env=env, text=True)
    assert r"(a\x9b31m\u202eb) was created." in shown
    argv = [*PINFOLD, "events", "-f", "-n", "1", "--json"]
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["type"] == "token.created"
            tenant.drive("d")
            assert json.loads(follower.stdout.readline())["drive"] == "d"
        finally:
            follower.kill()


@pytest.mark.slow
def test_the_sdk_follows_across_a_restart_and_says_that_it_may_have_missed_some(start_server):
    server = start_server()
    box = server.api.create()
    client = pinfold.Client(url=server.url, token=server.token)
    with contextlib.closing(pinfold.Events.follow(after="0", client=client)) as events:
        next(e for e in events if e.type == "session.started")
        server.stop(signal.SIGKILL)
        leftovers.kill_sandboxes(server)
        server.start()
        gap, _, stop = itertools.islice(events, 3)
    assert gap.type == "events.dropped"
    assert (stop.session_id, stop.reason.code) == (box.id, "host_crashed")
