import re

import httpx
import jwt
import pytest

from pinfold.control.tokens import Caller, Tokens
from tests.support.api import DRIVES, EXTRAS, SANDBOXES, SNAPSHOTS, Api, Box, refusal
from tests.support.server import eventually


def operations(server):
    document = server.api.get("/openapi.json")
    return [
        (method.upper(), path)
        for path, methods in document["paths"].items()
        for method in methods
        if path != "/health"
    ]


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


@pytest.fixture(params=["absent", "garbage", "expired", "unsigned", "altered", "another home's"])
def bad_token(request, server, tmp_path):
    head, _, signature = server.token_for("default").split(".")
    return {
        "absent": None,
        "garbage": "not-a-token",
        "expired": server.token_for("default", lifetime_s=-1),
        "unsigned": jwt.encode(claims_of(server.token), None, "none"),
        "altered": ".".join([head, server.token.split(".")[1], signature]),
        "another home's": Tokens(tmp_path).issue(Caller("default", "x"), lifetime_s=60),
    }[request.param]


def test_every_route_refuses_a_bad_token(server, bad_token):
    headers = {"Authorization": f"Bearer {bad_token}"} if bad_token else {}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as client:
        for method, path in operations(server):
            response = client.request(method, re.sub(r"{\w+}", "x", path), content=b"{")
            assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthorized")
            assert not bad_token or bad_token not in response.text


def test_a_token_stops_working_when_it_expires_even_after_use(server):
    api = Api(server.url, server.token_for("default", lifetime_s=3))
    assert "sandboxes" in api.get(SANDBOXES)
    assert eventually(lambda: api.http.get(SANDBOXES).status_code == 401)


def test_a_token_has_the_claims_that_vercels_clients_read(server):
    claims = claims_of(server.token)
    assert (claims["project_id"], bool(claims["owner_id"])) == ("default", True)
    assert claims["exp"] - claims["iat"] > 365 * 86400


def test_the_project_defaults_to_the_tokens_and_cannot_be_another(server):
    other = server.api_for("other")
    assert other.get(SANDBOXES, project="other", teamId="any")["sandboxes"] == []
    for error in (
        refusal(other.get, SANDBOXES, project="default"),
        refusal(other.get, f"{SANDBOXES}/x", projectId="default"),
        refusal(other.create, projectId="default"),
        refusal(other.drive, "x", projectId="default"),
        refusal(other.post, f"{EXTRAS}/images/build"),
    ):
        assert (error.status, error.code) == (403, "forbidden")


def test_another_projects_token_finds_nothing_on_any_route(server, create):
    drive = server.api.drive("private-drive")
    box = create(name="private", mounts={"/d": {"drive": drive["name"]}})
    command, snapshot = box.start("sleep", "99").rpartition("/")[2], box.snapshot(stop=False)
    other = server.api_for("other")
    body = {"command": "true", "path": "/tmp", "duration": 1000, "cols": 1, "rows": 1}
    body |= {"name": "copy", "version": 1}
    for method, template in operations(server):
        name = drive["name"] if "/drives/" in template else box.name
        path = template.format(
            session_id=box.id, command_id=command, snapshot_id=snapshot["id"], name=name
        )
        # These two make a drive of the caller's own.
        makes = (template == f"{DRIVES}/{{name}}" and method == "POST") or path.endswith("/import")
        if path != template and not makes:
            sent = {"mode": "allow-all"} if path.endswith("/network-policy") else body
            assert refusal(other.request, method, path, sent).status == 404, (method, path)
    for path, key in (
        (f"{SANDBOXES}/sessions", "sessions"),
        (SNAPSHOTS, "snapshots"),
        (DRIVES, "drives"),
    ):
        assert other.get(path)[key] == []
    assert other.get(f"{EXTRAS}/storage")["items"] == []
    source = {"type": "snapshot", "snapshotId": snapshot["id"]}
    assert refusal(other.create, source=source).code == "snapshot_not_found"
    assert refusal(other.create, image="tiny").code == "image_not_found"
    stolen = {"/d": {"drive": drive["id"], "mode": "snapshot"}}
    assert refusal(other.create, image="default", mounts=stolen).status == 404

    twin = Box(other, other.post("/v3/sandboxes", {"name": "private"}))
    twin.delete(deleteOrphanSnapshots=True)
    assert box.sh("echo untouched") == "untouched\n"


def test_secrets_stay_out_of_responses_and_the_log(server, create):
    box = create(env={"KEY": "sk-sandbox-secret"})
    ran = box.run("true", env={"OTHER": "sk-command-secret"})
    error = refusal(create, env={"KEY": ["sk-invalid-secret"]})
    seen = repr([box.full, ran.command, error.error, server.api.get(SANDBOXES)]) + server.log()
    assert "sk-" not in seen
    assert server.token not in seen
