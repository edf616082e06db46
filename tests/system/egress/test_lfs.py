"""The real git-lfs, against forges that answer as GitHub and GitLab do."""

import functools
import hashlib
import json
import subprocess
from pathlib import Path

import pytest

from pinfold.model.egress.git import basic_authorization, repository_rule
from tests.support.api import refusal
from tests.support.network import reply
from tests.support.probes import log_of, places_with, set_policy, spellings, verdicts

USER, PASSWORD, ISSUED = "robot", "forge-61c0d7be38f2", "issued-9a47e1f05bc3"
CONTENT = b"a large file\n"
OID = hashlib.sha256(CONTENT).hexdigest()
BUCKET, DOWNLOADS = "github-cloud.s3.amazonaws.com", "github-cloud.githubusercontent.com"
PUSH_AND_PULL = """
git init -q project && cd project && git lfs install --local
git remote add origin "$URL"
git lfs track '*.bin' && echo a large file > large.bin
git add . && git -c user.name=Test -c user.email=test@forge.test commit -qm first
export GIT_TRACE=1 GIT_CURL_VERBOSE=1 LFS_DEBUG_HTTP=1 GIT_TERMINAL_PROMPT=0
git -c lfs.transfer.maxretries=1 lfs push --all origin
rm -r large.bin .git/lfs/objects
git lfs pull
cat large.bin
"""


def github(operation):
    if operation == "download":
        return {"download": {"href": f"https://{DOWNLOADS}/alambic/{OID}?X-Amz-Signature=5d"}}
    signed = {"Authorization": "AWS4-HMAC-SHA256 Credential=AKIA/s3,Signature=7c"}
    return {
        "upload": {"href": f"https://{BUCKET}/alambic/{OID}", "header": signed},
        "verify": {
            "href": f"https://lfs.github.com/team/project/objects/{OID}/verify",
            "header": {"Authorization": f"RemoteAuth {ISSUED}"},
        },
    }


def gitlab(operation):
    href = f"https://gitlab.com/team/project.git/gitlab-lfs/objects/{OID}"
    header = {"Authorization": basic_authorization(USER, ISSUED)}
    if operation == "download":
        return {"download": {"href": href, "header": header}}
    header |= {"Content-Type": "application/octet-stream", "Transfer-Encoding": "chunked"}
    return {"upload": {"href": f"{href}/{len(CONTENT)}", "header": header}}


def body_of(request):
    if request.headers["Transfer-Encoding"] != "chunked":
        return request.rfile.read(int(request.headers["Content-Length"] or 0))
    body = b""
    while size := int(request.rfile.readline(), 16):
        body += request.rfile.read(size + 2)[:-2]
    request.rfile.readline()
    return body


answer = functools.partial(reply, kind="application/vnd.git-lfs+json")


def serve_lfs(internet, host, actions):
    """Returns the list of the transfers that came with the right host and token."""
    done, stored = [], []

    def batch(request):
        asked = json.loads(body_of(request))
        if request.headers["Authorization"] != basic_authorization(USER, PASSWORD):
            answer(request, 401)
            return
        objects = [each | {"actions": actions(asked["operation"])} for each in asked["objects"]]
        answer(request, 200, json.dumps({"objects": objects}).encode())

    def transfer(request):
        name = {"GET": "download", "PUT": "upload", "POST": "verify"}[request.command]
        action, body = (actions("download") | actions("upload"))[name], body_of(request)
        url = f"https://{request.headers['Host']}{request.path}"
        wanted = action["href"], action.get("header", {}).get("Authorization")
        if (url, request.headers["Authorization"]) != wanted:
            answer(request, 403)
            return
        done.append(name)
        stored.extend([body] * (name == "upload"))
        content = (stored or [CONTENT])[0] * (name == "download")
        reply(request, 200, content, "application/octet-stream")

    def no_locks(request):
        body_of(request)
        answer(request, 200, b'{"ours": [], "theirs": []}')

    internet.dns.add(host)
    internet.routes["/team/project.git/info/lfs/locks/verify"] = no_locks
    internet.routes["/team/project.git/info/lfs/objects/batch"] = batch
    for action in (actions("download") | actions("upload")).values():
        _, _, name, path = action["href"].partition("?")[0].split("/", 3)
        internet.dns.add(name)
        internet.routes[f"/{path}"] = transfer
    return done


def git_secret(host):
    rule = repository_rule(f"https://{host}/team/project", USER, PASSWORD)
    match = {"path": {"regex": rule.match.path.text}}
    return {host: [{"match": match, "transform": [{"headers": rule.headers}]}]}


def push_and_pull(box, host, login=""):
    return box.run(
        "sh", "-ec", PUSH_AND_PULL, env={"URL": f"https://{login}{host}/team/project.git"}
    )


def test_the_github_preset_is_enough(sandbox, internet):
    done = serve_lfs(internet, "github.com", github)
    ran = push_and_pull(sandbox({"presets": ["github"]}), "github.com", f"{USER}:{PASSWORD}@")
    assert ran.stdout.endswith(CONTENT.decode()), ran.stderr
    assert done == ["upload", "verify", "download"]


@pytest.mark.parametrize(
    ("host", "actions", "presets"), [("gitlab.com", gitlab, []), ("github.com", github, ["github"])]
)
def test_a_git_secret_lets_no_credential_in(sandbox, internet, host, actions, presets):
    done = serve_lfs(internet, host, actions)
    box = sandbox({"allow": git_secret(host), "presets": presets})
    ran = push_and_pull(box, host)
    assert ran.stdout.endswith(CONTENT.decode()), ran.stderr
    assert done == [*actions("upload"), "download"]
    credentials = [*spellings(USER, PASSWORD), *spellings(USER, ISSUED)]
    assert '"actions"' in ran.stderr
    # The trace shows a reply in pieces.
    trace = "".join(line.partition("HTTP: ")[2] or line for line in ran.stderr.splitlines())
    assert not [each for each in credentials if each in trace]
    assert places_with(box, *credentials) == []


def test_a_forge_cannot_send_a_transfer_past_the_policy(sandbox, internet):
    done = serve_lfs(internet, "github.com", github)
    box = sandbox({"allow": git_secret("github.com") | {BUCKET: []}})
    assert push_and_pull(box, "github.com").code
    assert set(done) == {"upload"}
    assert ("lfs.github.com", 443, "denied") in verdicts(box)
    assert "lfs.github.com" not in internet.dns.questions


VERIFY_AND_STAY = """
import http.client, json, time, urllib.parse
forge = http.client.HTTPSConnection("github.com")
asked = {"operation": "upload", "objects": [{}]}
forge.request("POST", "/team/project.git/info/lfs/objects/batch", json.dumps(asked))
action = json.load(forge.getresponse())["objects"][0]["actions"]["verify"]
forge.request("POST", urllib.parse.urlsplit(action["href"]).path, "{}", action["header"])
forge.getresponse().read()
open("/tmp/verified", "w").close()
time.sleep(600)
"""


def test_a_change_of_policy_cuts_a_connection_that_leads_to_the_lfs_host(sandbox, internet):
    done = serve_lfs(internet, "github.com", github)
    box = sandbox({"allow": git_secret("github.com"), "presets": ["github"]})
    box.start("python3", "-c", VERIFY_AND_STAY)
    box.sh("until [ -e /tmp/verified ]; do sleep 0.02; done", timeout=120_000)
    assert done == ["verify"]
    set_policy(box, {"allow": git_secret("github.com")})
    details = [each.get("detail") or "" for each in log_of(box)]
    assert [each for each in details if "change of policy" in each and "lfs.github.com" in each]


def serve_repository(internet, directory):
    """It has one LFS file, and is served as plain files."""
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{OID}\nsize {len(CONTENT)}\n"
    (directory / "large.bin").write_text(pointer)
    (directory / ".gitattributes").write_text("*.bin filter=lfs -text\n")
    script = """
        git init -q && git add .
        git -c user.name=Test -c user.email=t@forge.test commit -qm first
        git update-server-info
    """
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True)
    for file in filter(Path.is_file, (directory / ".git").rglob("*")):
        send = functools.partial(answer, status=200, body=file.read_bytes(), kind="text/plain")
        internet.routes[f"/team/project.git/{file.relative_to(directory / '.git')}"] = send


def test_a_source_brings_its_large_files_or_says_how_to_go_on(sandbox, internet, tmp_path):
    def create(host, **body):
        serve_lfs(internet, host, github)
        url = f"https://{host}/team/project.git"
        source = {"type": "git", "url": url, "username": USER, "password": PASSWORD}
        return sandbox({"mode": "deny-all"}, source=source, **body)

    serve_repository(internet, tmp_path)
    assert create("github.com").read("project/large.bin") == CONTENT
    once = {"GIT_CONFIG_PARAMETERS": "'lfs.transfer.maxretries=1'"}
    said = refusal(create, "own.test", env=once).message
    assert f"does not allow {DOWNLOADS}" in said
    assert "GIT_LFS_SKIP_SMUDGE=1" in said
    assert OID in create("own.test", env={"GIT_LFS_SKIP_SMUDGE": "1"}).sh("cat project/large.bin")
