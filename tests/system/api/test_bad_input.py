"""Bad input gets a 4xx that names the field, and never a 500."""

import json
import re
import socket
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.api import SANDBOXES, refusal

MOUNT = {"drive": "d"}


@pytest.fixture(scope="module")
def shared(server):
    box = server.api.create(persistent=False)
    yield box
    box.delete()


@pytest.mark.parametrize(
    ("body", "field"),
    [
        *(
            ({"name": name}, "name")
            for name in ("", "a b", "../x", "é", "a\n", "x" * 129, "drives", 5)
        ),
        *(({"timeout": value}, "timeout") for value in (0, -1, 1.5, "10m", True, 10**30)),
        ({"resources": {"vcpus": 0}}, "resources.vcpus"),
        ({"resources": {"vcpus": 33}}, "resources.vcpus"),
        ({"resources": {"memory": 1}}, "resources.memory"),
        ({"resources": {"memory": 10**9}}, "resources.memory"),
        ({"resources": {"diskBytes": 2**52}}, "resources.diskBytes"),
        ({"env": {"A": "x" * 200_000}}, "env"),
        ({"env": {"A=B": "x"}}, "env"),
        ({"env": {"A": "x\0"}}, "env.A"),
        ({"env": {"A": "\ud800"}}, "env.A"),
        ({"tags": dict.fromkeys("abcdef", "x")}, "tags"),
        ({"ports": [70000]}, "ports.0"),
        ({"image": "no/such"}, "image"),
        ({"runtime": "node4"}, "runtime"),
        ({"engine": "firecracker"}, "engine"),
        ({"failoverRegions": ["iad1"]}, "failoverRegions"),
        ({"source": {"type": "snapshot"}}, "source"),
        *(({"mounts": {path: MOUNT}}, "mounts") for path in ("rel", "/", "/a/../b", "//proc/x")),
        ({"mounts": {"/a": MOUNT, "/a/b": {"drive": "e"}}}, "mounts"),
        ({"mounts": {"/a": MOUNT, "/b": MOUNT}}, "mounts"),
        ({"mounts": {"/a": {**MOUNT, "keepPaths": ["../x"]}}}, "mounts./a.keepPaths.0"),
        ({"keepLastSnapshots": {"count": 0}}, "keepLastSnapshots.count"),
    ],
)
def test_a_bad_create_names_its_field(server, body, field):
    error = refusal(server.api.create, **body)
    assert 400 <= error.status < 500
    assert error.message.startswith(field)


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("cmd", {}, "command"),
        ("cmd", {"command": ""}, "command"),
        ("cmd", {"command": "a\0b"}, "command"),
        ("cmd", {"command": "true", "args": [1]}, "args.0"),
        ("cmd", {"command": "true", "timeout": -1}, "timeout"),
        ("cmd", {"command": "true", "cwd": "x" * 5000}, "cwd"),
        ("cmd", {"command": "true", "args": ["x" * 200_000]}, "args"),
        ("cmd", {"command": "true", "args": ["x" * 2_000_000]}, "args and env"),
        ("cmd", {"command": "true", "args": ["x" * 14_000_000]}, "body"),
        ("cmd/x/kill", {"signal": 65}, "signal"),
        ("fs/read", {"path": ""}, "path"),
        ("fs/read", {"path": "a\0"}, "path"),
        ("fs/mkdir", {"path": "x/" * 3000}, "path"),
        ("extend-timeout", {"duration": 999}, "duration"),
    ],
)
def test_a_bad_session_call_names_its_field(shared, route, body, field):
    error = refusal(shared.api.post, f"{shared.session_path}/{route}", body)
    assert 400 <= error.status < 500
    assert error.message.startswith(field)


@pytest.mark.parametrize("content", [b"{", b"[]", b'"x"', b"\xff\xfe", b"[" * 100_000, b"9" * 9000])
def test_a_body_that_is_not_a_json_object_is_named(server, content):
    headers = {"Content-Type": "application/json"}
    error = refusal(server.api.post, "/v3/sandboxes", content=content, headers=headers)
    assert (error.status, error.message[:5]) == (400, "body:")


@pytest.mark.parametrize(
    "params", [{"limit": 0}, {"limit": "x"}, {"cursor": "junk"}, {"sortBy": "x"}, {"tags": "x"}]
)
def test_a_bad_query_names_its_parameter(server, params):
    error = refusal(server.api.get, SANDBOXES, **params)
    assert (error.status, error.message.split(":")[0]) == (400, *params)


def test_endless_headers_are_cut_off(server):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=20) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nX: " + b"x" * 70_000)
        assert client.recv(100).startswith(b"HTTP/1.1 431")


def test_an_unknown_route_has_the_same_error_shape(server):
    assert refusal(server.api.get, "/v9/nothing").code == "not_found"
    assert refusal(server.api.request, "PUT", SANDBOXES).status == 405


texts = st.text(st.characters(), max_size=12) | st.sampled_from(
    ["/", "..", "tiny", "\ud800", "\udcff"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.parametrize("requests", [400, pytest.param(1000, marks=pytest.mark.slow)])
def test_no_request_gets_a_500(start_server, requests):
    server = start_server()
    document, box = server.api.get("/openapi.json"), server.api.create(persistent=False)
    server.api.drive("d")
    command = box.start("cat", attachStdin=True).rpartition("/")[2]
    terminal = server.api.post(f"{box.extras_path}/terminals", {"command": "cat"})["terminal"]
    for kind in ("users", "groups"):
        server.api.post(f"{box.extras_path}/{kind}", {"name": kind[0]})
    ids = {"session_id": box.id, "command_id": command, "terminal_id": terminal["command"]["id"]}
    ids |= {"snapshot_id": "x", "user": "u", "group": "g", "service": "s", "build_id": "b"}
    ids["subscription"] = "codex.a1b2"
    fields = sorted(
        {f for s in document["components"]["schemas"].values() for f in s.get("properties", ())}
    )
    # Left out: what would end the session, wait for ever, or leave the machine.
    operations = [
        (method, path, operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
        if method != "delete"
        and not re.search(r"/(stop|pause|snapshot|logs|events|watch|pull|push|build)$", path)
    ]

    def fields_of(operation):
        named = re.findall(r"schemas/(\w+)", json.dumps(operation.get("requestBody", {})))
        return (
            sorted(document["components"]["schemas"][named[0]]["properties"]) if named else fields
        )

    @settings(max_examples=requests)
    @given(st.data())
    def check(data):
        method, template, operation = data.draw(st.sampled_from(operations))
        name = "d" if "/drives/" in template else box.name
        path = template.format(**ids, name=name)
        queried = [p["name"] for p in operation.get("parameters", ()) if p["in"] == "query"]
        keys = st.sampled_from([each for each in queried if each != "wait"] or ["x"])
        params = data.draw(st.dictionaries(keys, st.text(max_size=9) | st.integers(), max_size=2))
        body = data.draw(st.dictionaries(st.sampled_from(fields_of(operation)), values, max_size=3))
        response = server.api.http.request(
            method,
            path,
            params=params,
            content=json.dumps({"path": "f", "command": "true", **body}),
            headers={"Content-Type": "application/json"},
        )
        assert response.status_code < 500, response.text

    check()
