import jwt

from tests.support.api import DRIVES, EXTRAS, SANDBOXES, SNAPSHOTS, Box, refusal


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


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


def test_another_projects_token_finds_nothing_in_lists_or_by_reference(server, create):
    drive = server.api.drive("private-drive")
    box = create(name="private", mounts={"/d": {"drive": drive["name"]}})
    snapshot = box.snapshot(stop=False)
    other = server.api_for("unrelated")
    for path, key in (
        (f"{SANDBOXES}/sessions", "sessions"),
        (SNAPSHOTS, "snapshots"),
        (DRIVES, "drives"),
    ):
        assert other.get(path)[key] == []
    usage = other.get(f"{EXTRAS}/storage")
    assert (usage["items"], usage["projects"], usage["storage"]["usedBytes"]) == ([], [], 0)
    source = {"type": "snapshot", "snapshotId": snapshot["id"]}
    assert refusal(other.create, source=source).code == "snapshot_not_found"
    assert refusal(other.create, image="tiny").code == "image_not_found"
    stolen = {"/d": {"drive": drive["id"], "mode": "snapshot"}}
    assert refusal(other.create, image="default", mounts=stolen).status == 404

    twin = Box(other, other.post("/v3/sandboxes", {"name": "private"}))
    assert refusal(other.patch, twin.path, {"currentSnapshotId": snapshot["id"]}).status == 404
    twin.delete(deleteOrphanSnapshots=True)
    assert box.sh("echo untouched") == "untouched\n"


def test_secrets_stay_out_of_responses_and_the_log(server, create):
    box = create(env={"KEY": "sk-sandbox-secret"})
    ran = box.run("true", env={"OTHER": "sk-command-secret"})
    error = refusal(create, env={"KEY": ["sk-invalid-secret"]})
    seen = repr([box.full, ran.command, error.error, server.api.get(SANDBOXES)]) + server.log()
    assert "sk-" not in seen
    assert server.token not in seen
