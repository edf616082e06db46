"""Only Sandbox traffic is redirected, no token crosses over, and a failed redirect fails."""

import json
import sys

import pytest

from tests.support.api import EXTRAS
from tests.support.network import PROXY_URL
from tests.vercel.shell import assert_passed, js_cases
from tests.vercel.sites import serving_sites

REAL = {"VERCEL_TOKEN": "real-token", "VERCEL_TEAM_ID": "team_1", "VERCEL_PROJECT_ID": "prj_1"}
LIST = "from vercel.sandbox import sync; print(len(list(sync.query_sandboxes())))"
EXPLICIT = """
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
    found = shell.report("node", js / "redirect.js", **trust)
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
    assert len(arrived) == 3
    assert shell.token not in json.dumps(arrived)


@pytest.mark.parametrize("loader", ["--env-file=.env", "--require=dotenv/config"])
def test_the_placeholder_does_not_hide_a_real_token_in_a_file(shell, js, loader):
    (js / ".env").write_text("VERCEL_OIDC_TOKEN=real-token\n")
    try:
        shown = shell.run("node", loader, "-p", "process.env.VERCEL_OIDC_TOKEN", cwd=js)
    finally:
        (js / ".env").unlink()
    assert shown.stdout.splitlines()[-1] == "real-token"


def test_without_the_redirect_vercel_gets_only_the_placeholder(shell, python):
    python(LIST, PYTHONPATH=None, exits=1, **REAL)
    [request] = shell.internet.requests
    assert request["headers"]["authorization"].endswith(".pinfold-placeholder")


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


def test_the_explicit_options_need_no_redirect(shell, js, python):
    with shell.inside() as api:
        opaque = api.post(f"{EXTRAS}/tokens", {})["secret"]
    bare = dict.fromkeys(("NODE_OPTIONS", "PYTHONPATH", "VERCEL_OIDC_TOKEN"))
    assert python(EXPLICIT, PINFOLD_TOKEN=opaque, **bare).stdout == "ubuntu\n"
    assert (
        shell.run("node", js / "explicit.js", PINFOLD_TOKEN=opaque, **bare).stdout == "ubuntu\n\n"
    )
    assert shell.internet.dns.questions == []
