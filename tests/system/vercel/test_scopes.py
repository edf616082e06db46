"""Narrow tokens through Vercel's clients. The JS cases are in js/scopes.js."""

import json
import sys

import pytest

from tests.support.api import EXTRAS
from tests.system.vercel.shell import PINNED_AND_NEWEST, assert_passed, js_cases

GRANTS = {
    "coder": {"sandbox": "shared", "user": "coder"},
    "coderJwt": {"sandbox": "shared", "user": "coder", "form": "jwt"},
    "reviewer": {"sandbox": "shared", "user": "reviewer"},
    "sandbox": {"sandbox": "shared"},
    "reader": {"readOnly": True},
}
JWTS = {"coderJwt": GRANTS["coderJwt"], "expiringJwt": GRANTS["coderJwt"] | {"expiration": 240_000}}
WHOAMI_IN_JS = """
import { Sandbox } from "@vercel/sandbox";
const credentials = { token: process.env.TOKEN, teamId: "", projectId: "" };
const box = await Sandbox.get({ name: "shared", ...credentials });
console.log(await (await box.runCommand("whoami")).stdout());
"""
WHOAMI = """
from vercel.sandbox import sync
print(sync.get_sandbox(name="shared").run_process("whoami", capture_output=True).stdout, end="")
"""


@pytest.fixture(scope="module")
def tokens(shell):
    with shell.inside() as api:
        api.create(name="neighbour", image="default")
        session = api.create(name="shared", image="default").full["session"]["id"]
        users = f"{EXTRAS}/sessions/{session}/users"
        api.post(users, {"name": "coder", "memory": 64, "vcpus": 0.5, "processes": 16})
        api.post(users, {"name": "reviewer"})
        return {name: api.post(f"{EXTRAS}/tokens", each)["secret"] for name, each in GRANTS.items()}


@pytest.fixture(scope="module")
def report(shell, js, tokens):
    return shell.report("node", js / "scopes.js", TOKENS=json.dumps(tokens))


@pytest.mark.parametrize("case", js_cases("scopes.js"))
def test_case(report, case):
    assert_passed(report, case)


@pytest.mark.parametrize("version", ["3", *PINNED_AND_NEWEST])
@pytest.mark.parametrize("token", ["coderJwt", "expiringJwt"])
def test_a_narrow_jwt_given_as_an_option_stays_narrow(shell, js_with, tokens, version, token):
    argv = "node", "--input-type=module", "-e", WHOAMI_IN_JS
    with shell.inside() as api:
        given = api.post(f"{EXTRAS}/tokens", JWTS[token])["secret"]
    assert shell.run(*argv, cwd=js_with(version), TOKEN=given).stdout == "coder\n\n"


@pytest.mark.parametrize(
    ("variable", "token"), [("PINFOLD_TOKEN", "coder"), ("VERCEL_OIDC_TOKEN", "coderJwt")]
)
def test_python_acts_as_the_tokens_user(shell, tokens, variable, token):
    assert shell.run(sys.executable, "-c", WHOAMI, **{variable: tokens[token]}).stdout == "coder\n"
