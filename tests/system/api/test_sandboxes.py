"""Sandboxes and sessions, with the shapes, errors and paging of Vercel's API."""

from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support.api import EXTRAS, SANDBOXES, ApiError, refusal
from tests.support.server import eventually


def nulls(value, path=""):
    if isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        return [found for key, each in members for found in nulls(each, str(key))]
    return [path] if value is None else []


def test_create_returns_a_running_session_with_the_defaults(box):
    sandbox, session = box.sandbox, box.session
    assert (sandbox["currentSessionId"], sandbox["persistent"]) == (session["id"], True)
    assert (session["status"], session["timeout"]) == ("running", 300_000)
    assert (session["vcpus"], session["memory"], session["region"]) == (2, 4096, "iad1")
    assert (session["projectId"], session["sourceSandboxName"]) == ("default", box.name)
    assert (box.full["routes"], nulls(box.full)) == ([], [])


def test_the_configuration_is_echoed_and_private_keys_are_ignored(create):
    asked = {"tags": {"a": "b"}, "persistent": False, "timeout": 60_000, "region": "fra1"}
    box = create(name="My_box-1", resources={"vcpus": 4}, __interactive=True, ports=[3000], **asked)
    assert asked.items() <= box.refresh().sandbox.items()
    assert (box.session["vcpus"], box.session["memory"]) == (4, 8192)
    assert box.sh("hostname") == "My-box-1\n"


def test_responses_match_the_openapi_document(server, create):
    document, api = server.api.get("/openapi.json"), server.api
    api.drive("described")
    box = create(
        mounts={"/d": {"drive": "described", "keepPaths": ["a"]}}, keepLastSnapshots={"count": 1}
    )
    answers = [("/v3/sandboxes", "post", box.full)]
    answers.append((f"{SANDBOXES}/sessions/{{session_id}}/stop", "post", box.stop()))
    box.resume()
    names = {"name": box.name, "session_id": box.id, "snapshot_id": box.snapshot(stop=False)["id"]}
    names["command_id"] = box.run("true").command["id"]
    terminal = api.post(f"{box.extras_path}/terminals", {"command": "cat"})["terminal"]
    names["terminal_id"] = terminal["command"]["id"]
    names["service"] = "nap"
    nap = {"name": "nap", "command": "sleep", "args": ["600"], "wait": False}
    api.post(f"{EXTRAS}/sandboxes/{box.name}/services", nap)
    names["subscription"] = "codex.a1b2"
    login = {"provider": "openai", "accessToken": "a" * 16, "refreshToken": "r" * 16}
    api.request("PUT", f"{EXTRAS}/subscriptions/codex.a1b2", login | {"expiresAt": 2**42})
    others = {"drives": "described", "images": "tiny"}
    for template, methods in document["paths"].items():
        if "application/json" in methods.get("get", {}).get("responses", {}).get("200", {}).get(
            "content", {}
        ):
            name = next((others[kind] for kind in others if kind in template), box.name)
            path = template.format(**names | {"name": name})
            query = {"snapshotId": names["snapshot_id"], "name": name}
            parameters = methods["get"].get("parameters", ())
            taken = {each["name"] for each in parameters if each["in"] == "query"}
            query = {name: query[name] for name in query.keys() & taken}
            answers.append((template, "get", api.get(path, **query)))
    api.delete(f"{EXTRAS}/subscriptions/codex.a1b2")
    assert len(answers) > 15
    for schema in document["components"]["schemas"].values():
        schema.setdefault("additionalProperties", False)
    for template, method, answer in answers:
        content = document["paths"][template][method]["responses"]["200"]["content"]
        jsonschema.validate(answer, document | content["application/json"]["schema"])
        assert set(nulls(answer)) <= {"next", "exitCode"}, template


def test_of_racing_creates_with_one_name_one_wins(create):
    def attempt(_):
        try:
            return create(name="contested").name
        except ApiError as error:
            return f"{error.status} {error.code}"

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(attempt, range(8))) == ["400 name_taken"] * 7 + ["contested"]


def test_stop_is_final_and_can_be_repeated(create):
    box = create(persistent=False)
    first, second = box.stop(), box.stop()
    assert first == second
    assert (first["session"]["status"], first["sandbox"]["status"]) == ("stopped", "stopped")
    assert (first["session"]["pinfoldStopReason"]["code"], "snapshot" in first) == (
        "stopped",
        False,
    )
    assert box.refresh().full["resumed"] is False
    for call in (lambda: box.read("f"), lambda: box.write("f", b""), lambda: box.fs("mkdir", "d")):
        assert refusal(call).status == 410
    assert refusal(box.resume).code == "snapshot_not_found"


def test_delete_frees_the_name(create):
    box = create(name="reused")
    assert box.delete()["sandbox"]["name"] == "reused"
    for call in (box.refresh, box.delete, box.stop):
        assert refusal(call).code == "not_found"
    assert create(name="reused").id != box.id


def test_a_session_ends_at_its_timeout_and_says_so(create):
    box = create(timeout=1000)
    ran = box.run("sleep", "99")
    assert (ran.code, ran.reason) == (143, "session_ended")
    eventually(lambda: box.refresh().session["status"] == "stopped")
    assert box.session["pinfoldStopReason"]["code"] == "timeout"
    assert box.session["stoppedAt"] >= box.session["createdAt"] + 1000


def test_extending_adds_to_the_timeout_up_to_the_limit(create):
    box = create(timeout=3000)
    extend = f"{box.session_path}/extend-timeout"
    assert box.api.post(extend, {"duration": 600_000})["session"]["timeout"] == 603_000
    assert box.sh("sleep 3.2; echo alive") == "alive\n"
    error = refusal(box.api.post, extend, {"duration": 5 * 86_400_000})
    assert (error.status, error.code) == (400, "sandbox_timeout_invalid")
    assert refusal(create, timeout=5 * 86_400_000).code == "sandbox_timeout_invalid"


def test_patch_changes_the_next_session_and_not_this_one(create):
    box = create(tags={"old": "1"}, env={"A": "old"}, keepLastSnapshots={"count": 2})
    changes = {"tags": {"new": "2"}, "timeout": 600_000, "resources": {"vcpus": 1}}
    answer = box.api.patch(box.path, {**changes, "env": {"A": "new"}, "keepLastSnapshots": None})
    assert [*answer] == ["sandbox"]
    assert (answer["sandbox"]["tags"], "keepLastSnapshots" in answer["sandbox"]) == (
        {"new": "2"},
        False,
    )
    assert (box.refresh().session["timeout"], box.sh("echo $A")) == (300_000, "old\n")
    assert box.api.patch(box.path, {"ports": []})["routes"] == []
    box.stop()
    assert (box.resume().session["timeout"], box.sh("echo $A $(nproc)")) == (600_000, "new 1\n")


@pytest.fixture(scope="module")
def listed(server):
    api = server.api_for("listing")
    names = ["b-2", "a-1", "B-3", "a_4", "a-5"]
    boxes = [api.create(image="default", name=n, tags={"n": n[0], "url": "a:b"}) for n in names]
    yield api, names
    for box in boxes:
        box.delete(deleteOrphanSnapshots=True)


@pytest.mark.parametrize("limit", [1, 2, 5, 50])
def test_paging_visits_each_once_in_every_order(listed, limit):
    api, names = listed

    def found(**params):
        return [s["name"] for s in api.everything(SANDBOXES, "sandboxes", limit=limit, **params)]

    assert found() == found(sortBy="statusUpdatedAt") == names[::-1]
    assert found(sortOrder="asc") == found(sortOrder="asc", sortBy="currentSnapshotId") == names
    assert found(sortBy="name", sortOrder="asc") == sorted(names)
    sessions = api.everything(f"{SANDBOXES}/sessions", "sessions", limit=limit)
    assert [each["sourceSandboxName"] for each in sessions] == names[::-1]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"namePrefix": "a-"}, ["a-1", "a-5"]),
        ({"namePrefix": "a_"}, ["a_4"]),
        ({"namePrefix": "b"}, ["b-2"]),
        ({"namePrefix": "%"}, []),
        ({"tags": "n:B"}, ["B-3"]),
        ({"tags": ["url:a:b", "n:b"]}, ["b-2"]),
        ({"tags": "n:' OR 1=1 --"}, []),
    ],
)
def test_filters_take_their_text_literally(listed, params, expected):
    page = listed[0].get(SANDBOXES, sortBy="name", sortOrder="asc", **params)
    assert [each["name"] for each in page["sandboxes"]] == expected
    assert page["pagination"] == {"count": len(expected), "next": None}


def test_past_the_session_limit_a_create_is_told_to_retry(start_server):
    api = start_server('[limits]\nsessions = 1\n[capacity]\nwait = "0s"').api
    first = api.create()
    response = api.http.post("/v3/sandboxes", json={"image": "tiny"})
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    first.stop()
    assert api.create().session["status"] == "running"
