"""Only Sandbox traffic is redirected, no token crosses over, and a failed redirect fails."""

import json
import sys

import pytest

from tests.support.network import PROXY_URL
from tests.system.vercel.shell import PINNED_AND_NEWEST, assert_passed, explicit_sample, js_cases
from tests.system.vercel.sites import serving_sites

REAL = {"VERCEL_TOKEN": "real-token", "VERCEL_TEAM_ID": "team_1", "VERCEL_PROJECT_ID": "prj_1"}
LIST = "from vercel.sandbox import sync; print(len(list(sync.query_sandboxes())))"
BARE = dict.fromkeys(("NODE_OPTIONS", "PYTHONPATH", "VERCEL_OIDC_TOKEN"))
USES_BOTH = """
import { Drive } from "@vercel/sandbox";
await sandbox.stop();
await (await Drive.getOrCreate({ name: "explicit", ...pinfold })).delete();
console.log(await (await sandbox.runCommand("whoami")).stdout());
await sandbox.delete();
"""
OLDER_EXPLICIT_JS = """
import { Sandbox } from "@vercel/sandbox";
const pinfold = {
  fetch: (url, init) => fetch(url.replace("https://vercel.com/api", process.env.PINFOLD_URL), init),
  token: process.env.PINFOLD_TOKEN,
  teamId: "pinfold",
  projectId: "",
};
const sandbox = await Sandbox.create({ ...pinfold });
"""
OLDER_EXPLICIT = """
import os
from vercel.api import session
from vercel.sandbox import sync

credentials = sync.SandboxCredentials(os.environ["PINFOLD_TOKEN"], "pinfold", "")
options = sync.SandboxServiceOptions(
    base_url=os.environ["PINFOLD_URL"], credentials_factory=lambda: credentials
)
with session(service_options=[options]), sync.create_sandbox() as sandbox:
    sandbox.run_process("whoami")
"""
OTHER_CALLS = {"/api/v2/user", "/api/v2/sandboxes-like", "/docs/v2/sandboxes", "/v2/user"}
ELSEWHERE = """
from vercel.api import session
from vercel.sandbox import sync

with session(service_options=[sync.SandboxServiceOptions(base_url="https://other.test")]):
    sync.get_sandbox(name="any")
"""


@pytest.fixture(scope="module")
def trust(shell):
    with serving_sites(shell.internet):
        yield dict.fromkeys(("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"), str(shell.internet.ca.path))


@pytest.fixture(scope="module")
def report(shell, js, trust):
    found = shell.report("node", js / "redirect.js", PROXY=PROXY_URL, **trust)
    return found | {"requests": list(shell.internet.requests)}


@pytest.fixture
def python(shell, trust):
    shell.internet.forget()
    return lambda code, **options: shell.run(sys.executable, "-c", code, **trust | options)


@pytest.mark.parametrize("case", js_cases("redirect.js"))
def test_node(report, case):
    assert_passed(report, case)


def test_vercel_got_only_nodes_other_calls(shell, report):
    arrived = [each for each in report["requests"] if "vercel" in each["headers"]["host"]]
    assert {each["path"].partition("?")[0] for each in arrived} == OTHER_CALLS
    assert shell.token not in json.dumps(arrived)


@pytest.mark.parametrize("loader", ["--env-file=.env", "--require=dotenv/config"])
def test_the_placeholder_does_not_hide_a_real_token_in_a_file(shell, js, loader):
    (js / ".env").write_text("VERCEL_OIDC_TOKEN=real-token\n")
    try:
        shown = shell.run("node", loader, "-p", "process.env.VERCEL_OIDC_TOKEN", cwd=js)
    finally:
        (js / ".env").unlink()
    assert shown.stdout.splitlines()[-1] == "real-token"


def test_python_swaps_a_real_token_for_pinfolds(shell, python):
    python(LIST, PINFOLD_URL="https://allowed.test", exits=1, **REAL)
    [request] = shell.internet.requests
    assert request["headers"]["host"] == "allowed.test"
    assert request["headers"]["authorization"] == f"Bearer {shell.token}"
    assert not any(value in json.dumps(request) for value in REAL.values())


def test_python_leaves_another_server_and_its_credentials_alone(shell, python):
    python(ELSEWHERE, exits=1, **REAL)
    [request] = shell.internet.requests
    assert request["headers"]["host"] == "other.test"
    assert request["headers"]["authorization"] == "Bearer real-token"


def test_python_does_not_call_a_local_server_through_a_proxy(shell, python):
    env = shell.evaluated(HTTP_PROXY=PROXY_URL, no_proxy="a.test")
    assert env["no_proxy"] == "a.test,127.0.0.1"
    assert shell.evaluated(**env) == env
    assert python(LIST, **env).stdout.strip().isdigit()
    assert shell.internet.arrivals == []


def test_python_fails_without_a_server(shell, python):
    assert "pinfold env" in python(LIST, PINFOLD_URL=None, exits=1, **REAL).stderr
    assert shell.internet.dns.questions == []


def test_python_refuses_a_client_that_it_cannot_redirect(python, tmp_path):
    (tmp_path / "vercel").mkdir()
    (tmp_path / "vercel/__init__.py").touch()
    (tmp_path / "vercel/sandbox.py").touch()
    assert "cannot redirect" in python("import vercel.sandbox", cwd=tmp_path, exits=1).stderr


def test_python_sends_no_pinfold_token_with_another_call_to_vercel(shell, python):
    call = "import os, httpx2, vercel.oidc; httpx2.post('https://api.vercel.com/v2/user', {})"
    for given in ("headers={'x-key': os.environ['PINFOLD_TOKEN']}", "json=dict(os.environ)"):
        assert "must not be sent" in python(call.format(given), exits=1).stderr
    python(call.format("headers={'authorization': 'Bearer real-token'}"))
    assert shell.internet.requests[-1]["headers"]["authorization"] == "Bearer real-token"
    assert shell.token not in json.dumps(shell.internet.requests)


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize("version", ["3", *PINNED_AND_NEWEST])
def test_the_explicit_js_options_reach_pinfold(shell, js_with, version, redirected):
    shell.internet.forget()
    argv = "node", "--input-type=module", "-e", explicit_sample("js") + USES_BOTH
    done = shell.run(*argv, cwd=js_with(version), **{} if redirected else BARE)
    assert (done.stdout, shell.internet.dns.questions) == ("ubuntu\n\n", [])


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize("version", PINNED_AND_NEWEST)
def test_the_explicit_python_options_reach_pinfold(shell, python_with, version, redirected):
    shell.internet.forget()
    argv = python_with(version), "-c", explicit_sample("python")
    done = shell.run(*argv, **{} if redirected else BARE)
    assert (done.stdout, shell.internet.dns.questions) == ("ubuntu\n", [])


def test_the_explicit_options_of_the_last_release_reach_pinfold(shell, js, python):
    assert python(OLDER_EXPLICIT).stdout == "ubuntu\n"
    argv = "node", "--input-type=module", "-e", OLDER_EXPLICIT_JS + USES_BOTH
    assert shell.run(*argv, cwd=js).stdout == "ubuntu\n\n"
    assert shell.internet.dns.questions == []
