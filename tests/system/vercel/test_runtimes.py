"""Bun, Deno, and programs that start without the redirect in a shell where the line has run."""

import json
import sys

import pytest

from tests.system.vercel.shell import QUIET

CREATE = 'import { Sandbox } from "@vercel/sandbox"; await Sandbox.create();'
WITH_REAL_TOKEN = """
import { Drive, Sandbox } from "@vercel/sandbox";
const real = { token: "real-token", teamId: "team", projectId: "project" };
for (const credentials of [{}, real]) {
  const box = await Sandbox.create({ ...credentials, ports: [3000] });
  await Drive.getOrCreate({ name: "any", ...credentials });
  console.log(await (await box.runCommand("echo", [box.domain(3000).slice(0, 11)])).stdout());
  await box.delete();
}
"""
LIST = "from vercel.sandbox import sync; list(sync.query_sandboxes())"
REAL = {"VERCEL_TOKEN": "real-token", "VERCEL_TEAM_ID": "team_1", "VERCEL_PROJECT_ID": "prj_1"}


@pytest.fixture
def run(shell):
    """Runs a program that must not so much as look up a name."""
    shell.internet.forget()
    yield shell.run
    assert shell.internet.dns.questions == []


@pytest.mark.parametrize("option", ["-I", "-E"])
def test_a_python_that_ignores_the_redirect_sends_nothing(run, option):
    assert "can't encode" in run(sys.executable, option, "-c", LIST, exits=1, **REAL).stderr


@pytest.mark.parametrize("version", ["3", "pinned"])
def test_a_node_whose_options_were_replaced_sends_nothing(run, js_with, version):
    argv = "node", "--input-type=module", "-e", CREATE
    assert "ByteString" in run(*argv, cwd=js_with(version), exits=1, NODE_OPTIONS="").stderr


def test_an_npm_script_that_replaces_the_options_sends_nothing(run, js, tmp_path):
    (js / "create.js").write_text(CREATE)
    scripts = {"start": f"NODE_OPTIONS=--no-warnings node {js}/create.js"}
    (tmp_path / "package.json").write_text(json.dumps({"scripts": scripts}))
    done = run("npm", "start", "--no-update-notifier", cwd=tmp_path, exits=1)
    assert "ByteString" in done.stderr


@pytest.mark.parametrize(
    "call",
    [
        'execSync("printenv VERCEL_OIDC_TOKEN")',
        'execFileSync("printenv", ["VERCEL_OIDC_TOKEN"], { env: { ...process.env } })',
        'spawnSync("printenv", ["VERCEL_OIDC_TOKEN"]).stdout',
    ],
)
def test_a_child_of_node_gets_the_shells_placeholder(shell, run, call):
    shown = run("node", "-p", f"String(child_process.{call})").stdout
    assert shown.strip() == shell.env["VERCEL_OIDC_TOKEN"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "options", "version"),
    # Version 5 does not load in Bun, whose own undici lacks a class that it uses.
    [("bun", [], "3"), ("deno", ["run", "-A"], "3"), ("deno", ["run", "-A"], "pinned")],
)
def test_another_runtime_is_redirected(run, runtimes, js_with, runtime, options, version):
    (program := js_with(version) / "real.js").write_text(WITH_REAL_TOKEN)
    done = run(runtimes[runtime], *options, program, cwd=program.parent, **QUIET)
    assert done.stdout.split() == ["http://127."] * 2


@pytest.mark.slow
def test_a_deno_without_permissions_starts_and_sends_nothing(run, runtimes, tmp_path):
    (program := tmp_path / "call.js").write_text(
        'console.log("started"); await fetch("https://api.vercel.com/v1/drives")'
    )
    done = run(runtimes["deno"], "run", "--allow-net", program, exits=1, **QUIET)
    assert (done.stdout, "needs --allow-env" in done.stderr) == ("started\n", True)
