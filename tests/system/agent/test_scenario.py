"""From a clone to a pull request, and with the agent's process killed on the way."""

import base64
import socket
import subprocess
import sys

import httpx
import pytest

import pinfold
from pinfold.agent import Run, providers
from pinfold.workspace import Source, WorkspaceState
from tests.support.agent_scenario import (
    COMMANDS,
    KEY,
    LOGIN,
    MESSAGE,
    TOKEN,
    Forge,
    bash,
    events,
    fixing,
    kill,
)
from tests.support.checkout import CHECKOUT
from tests.support.models import Call, Reply

SECRETS = [KEY, TOKEN, LOGIN.split()[1], base64.b64encode(TOKEN.encode()).decode()[:32]]


@pytest.fixture(autouse=True)
def _short_look_at_servers(monkeypatch):
    monkeypatch.setattr("pinfold.workspace.tools.shell._EARLY_FAILURE_SECONDS", 0.3)


@pytest.fixture
def forge(tmp_path):
    with Forge(tmp_path / "forge").serving() as serving:
        yield serving


@pytest.fixture
def far_forge(online, tmp_path):
    with Forge(tmp_path / "forge").serving(online.internet) as serving:
        yield serving


def in_sandbox(agent, forge, **settings):
    state = WorkspaceState("pinfold", source=Source(forge.url))
    settings |= {"pull_request": True, "forge_api": forge.api, "ports": [3000]}
    return agent.create(fixing(3000), state=state, **settings)


def in_directory(agent, forge, *replies, **settings):
    with socket.create_server(("127.0.0.1", 0)) as free:
        script = replies or [fixing(free.getsockname()[1])]
    state = WorkspaceState("local", directory=str(agent.work / "calc"), source=Source(forge.url))
    return agent.create(
        *script, state=state, **{"pull_request": True, "forge_api": forge.api} | settings
    )


def check_outcome(run, forge, counter):
    report, branch = run.report(), f"pinfold/{run.id}"
    assert report.status == "finished", report.reason
    assert counter().split() == COMMANDS
    assert forge.git("log", "--format=%s", branch).decode().splitlines() == [MESSAGE, "Start"]
    fixed = b"def add(a, b):\r\n    return a + b  # not a - b\r\n"
    assert forge.git("show", f"{branch}:calc.py") == fixed
    [pull] = forge.pulls
    assert (pull["head"], pull["base"], pull["title"]) == (branch, "trunk", MESSAGE)
    assert (report.pull_request, report.text) == (pull["html_url"], pull["body"])
    assert [change["path"] for change in report.changes] == ["NOTES.md", "calc.py"]
    results = {event["call"]: event["text"] for event in events(run, "tool_result")}
    assert "AssertionError" in results["1.1"]
    assert results["2.0"].startswith("calc.py:1:def add")
    assert "passed" in results["4.0"]
    assert "return a + b" in results["6.0"]


def counter_in_sandbox(run):
    sandbox = pinfold.Sandbox.get(run.workspace.name)
    return lambda: sandbox.files.read_text(f"{run.workspace.directory}/../counter")


def stored(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file()).decode()


@pytest.mark.parametrize(  # The run that is killed, below, is in OpenAI's format too.
    "model", [pytest.param("scripted", marks=pytest.mark.slow), "anthropic:claude-sonnet-4-6"]
)
def test_from_a_clone_to_a_pull_request_with_no_key_inside(connected, far_forge, agent_home, model):
    run = in_sandbox(connected, far_forge, model=model)
    connected.drive(run)
    check_outcome(run, far_forge, counter_in_sandbox(run))

    sandbox, first = pinfold.Sandbox.get(run.workspace.name), connected.model.requests[0]
    [preview] = events(run, "workspace")[0]["previews"].values()
    assert "a + b" in httpx.get(f"{preview}/calc.py").text
    for fact in (run.workspace.directory, f"pinfold/{run.id}", preview, "Keep functions short."):
        assert fact in first.system
    assert KEY in str(first.headers)

    # The search is made out here, as its own argv would otherwise bring the keys in.
    processes = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true"
    files = """
        find / -xdev -type f -cnewer /etc/hostname -exec cat {} +
        find /etc /tmp /run /dev/shm -type f -exec cat {} +; true
    """
    searches = (processes, False), (processes, True), (files, True)
    found = (sandbox.run(["sh", "-c", script], sudo=sudo).stdout for script, sudo in searches)
    inside = b"".join(found).decode("latin-1")
    marks = "SANDBOX_URL_3000=", "http.server\0-b", f"url = {far_forge.url}"
    assert [mark for mark in marks if mark not in inside] == []
    commands = [str(command.info.raw) for command in sandbox.commands()]
    bodies = [str(request.body) for request in connected.model.requests]
    for text in (inside, stored(agent_home), *commands, *bodies):
        assert not [secret for secret in SECRETS if secret in text]


@pytest.mark.slow
def test_the_same_run_from_the_command_line(connected, far_forge):
    connected.model.script = fixing(3000)
    model = "--model", "scripted", "--base-url", connected.model.url + "/v1"
    git = "--repo", far_forge.url, "--pr", "--forge-api", far_forge.api
    shown = connected.cli("run", "-", *model, *git, stdin=b"Fix the test.").stdout
    [run] = Run.list()
    check_outcome(run, far_forge, counter_in_sandbox(run))
    assert b"Pull request: https://git.test/pull/1" in shown


def test_githubs_token_goes_to_github_alone(monkeypatch):
    monkeypatch.delenv("PINFOLD_GIT_PASSWORD")
    monkeypatch.setenv("GH_TOKEN", TOKEN)
    hosts = "https://github.com", "https://github.com.git.test", "http://github.com"
    assert [providers.git_token(Source(f"{host}/a/b")) for host in hosts] == [TOKEN, None, None]


def test_the_same_run_on_the_local_backend(agent, forge):
    run = in_directory(agent, forge)
    agent.drive(run)
    check_outcome(run, forge, (agent.work / "counter").read_text)


def kill_along(run, share):
    argv = [sys.executable, "-m", "tests.system.agent.killer", run.id, str(share)]
    return int(subprocess.check_output(argv, cwd=CHECKOUT))


@pytest.mark.parametrize("share", [0.05, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_killed_at_each_step_nothing_runs_twice_in_a_sandbox(connected, far_forge, share):
    run = in_sandbox(connected, far_forge)
    assert kill_along(run, share) >= int(72 * share)
    check_outcome(run, far_forge, counter_in_sandbox(run))


@pytest.mark.slow
def test_killed_at_each_step_nothing_runs_twice_in_a_directory(agent, forge):
    run = in_directory(agent, forge)
    assert kill_along(run, 1) == 72
    check_outcome(run, forge, (agent.work / "counter").read_text)


@pytest.mark.slow
@pytest.mark.parametrize("blow", [pinfold.Sandbox.stop, kill], ids=["stopped", "killed"])
def test_the_sandbox_goes_down_before_the_edit_and_before_the_commit(connected, far_forge, blow):
    run = in_sandbox(connected, far_forge)
    script = connected.model.script

    def striking(request):
        if not request.tools or ("task" in request.tools and request.step == 2):
            blow(pinfold.Sandbox.get(run.workspace.name))
        return script(request)

    connected.model.script = striking
    connected.drive(run)
    check_outcome(run, far_forge, counter_in_sandbox(run))
    assert [notice["kind"] for notice in events(run, "notice")] == ["restarted"] * 2


def writing(request):
    if not request.tools:
        return Reply(f"```\n{MESSAGE} $(touch pwned)\n```")
    if request.turns[-1][0] == "tool":
        return Reply("Written.")
    return Reply("", Call("write", file_path=f"{request.step}.txt", content="new\n"))


@pytest.mark.parametrize("api", ["v3", "v4"])
@pytest.mark.slow
def test_a_refused_pull_request_can_be_resumed_and_later_turns_add_to_it(agent, forge, api):
    forge.refusal = f"{TOKEN} has no right to that"
    run = in_directory(agent, forge, writing, forge_api=forge.api.replace("v3", api))
    assert "$PINFOLD_GIT_PASSWORD has no right" in agent.drive(run).reason
    forge.refusal = None
    run.resume()
    assert agent.drive(run).pull_request == "https://git.test/pull/1"
    run.send("Once more.")
    assert agent.drive(run).pull_request == "https://git.test/pull/1"
    subjects = forge.git("log", "--format=%s", f"trunk..pinfold/{run.id}").decode().splitlines()
    assert subjects == [f"{MESSAGE} $(touch pwned)"] * 2
    assert [pull["base" if api == "v3" else "target_branch"] for pull in forge.pulls] == ["trunk"]


def test_a_rate_limit_is_waited_out_on_a_renamed_repository(agent, forge):
    forge.name = "other/sums"
    forge.rate_limits = [(403, {"message": "Slow down."}, ("retry-after", "1"))]
    run = in_directory(agent, forge, writing)
    assert agent.drive(run).pull_request == "https://git.test/pull/1"
    assert [each["seconds"] for each in events(run, "retry")] == [1]


def test_nothing_is_pushed_without_changes_from_another_branch_or_elsewhere(agent, forge):
    before = forge.git("for-each-ref")
    divert = "git checkout -qB @{-1}; git init -q --bare ../fork; git config remote.origin.pushurl"
    replies = Reply("Fine as it is."), bash("git checkout -q trunk; touch new"), Reply("Done.")
    replies += bash(f"{divert} ../fork"), Reply("Done.")
    run = in_directory(agent, forge, *replies)
    assert agent.drive(run).status == "finished"
    run.send("Change something.")
    assert "on trunk, not on the run's branch" in agent.drive(run).reason
    run.send("Move it.")
    assert f"origin is no longer {forge.url}" in agent.drive(run).reason
    assert (forge.git("for-each-ref"), forge.pulls) == (before, [])
