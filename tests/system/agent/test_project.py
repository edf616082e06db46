"""What a run uploads and reaches, by default and by the project file."""

import json
import subprocess
from datetime import timedelta

import pytest

import pinfold
from pinfold.agent import Run
from pinfold.sdk.sandbox import keep_alive
from pinfold.workspace import Source, WorkspaceState
from tests.support.agent_scenario import Forge, bash
from tests.support.models import Reply, in_order
from tests.support.network import PUBLIC
from tests.support.projects import git, repository
from tests.support.server import TINY, eventually


def start(agent, *flags, **options):
    flags = ("--yes", "--base-url", agent.model.url + "/v1", *flags)
    return agent.cli("run", "Look around", *flags, **{"cwd": agent.work} | options)


def allowed(run):
    policy = pinfold.Sandbox.get(run.workspace.name).info.raw["networkPolicy"]
    return set(policy.get("allowedDomains", ["*"]))


def registries():
    presets = pinfold.Network.presets()
    return {host for name in ("pypi", "npm", "apt") for host in presets[name]}


def test_what_the_project_file_excludes_stays_here_and_the_network_is_a_panes(connected, online):
    agent, (private, app) = connected, (connected.work / "private", connected.work / "app")
    for directory in (private, app):
        directory.mkdir()
        (directory / "notes").write_text("words\n")
    (agent.work / "pinfold.toml").write_text('exclude = ["private/"]\n')
    for command in (["init", "-q"], ["remote", "add", "origin", "git@origin.test:team/app.git"]):
        subprocess.run(["git", *command], cwd=agent.work, check=True)
    for host in ("origin.test", "other.test"):
        online.internet.dns.add(host, PUBLIC)
    fetches = (bash(f"curl -fsS -m 30 http://{host}.test/") for host in ("origin", "other"))
    agent.model.script = in_order(bash("ls .."), *fetches, Reply("Done."))

    said = start(agent, cwd=app).stderr.decode()
    [run] = Run.list()
    assert agent.results[0].split("stdout:")[1].split() == ["app", "pinfold.toml"]
    assert "private/" in said
    assert [each.startswith("Exit code 0.") for each in agent.results[1:]] == [True, False]
    assert allowed(run) == {"origin.test", *registries()}
    assert f"pinfold net allow {run.workspace.name} other.test" in said
    assert pinfold.Sandbox.get(run.workspace.name).info.persistent


def test_a_run_gets_the_history_and_its_apply_tells_what_it_left_out(sandboxed):
    agent, root = sandboxed, sandboxed.work
    git(root, "init", "-q")
    git(root, "config", "user.name", "Zoë")
    git(root, "config", "user.email", "zoe@example.com")
    repository(root, {"a": "1\n", ".env": "MINE=1\n"})
    git(root, "tag", "-am", "One", "v1.0")
    work = "git describe; echo 2 >a; git commit -qam Count; git log -1 --format=%an; echo >.env"
    agent.model.script = in_order(bash(work), Reply("Done."))
    assert b"The git history goes too" in start(agent, "--history").stderr
    assert "v1.0-1-g" in agent.results[0]
    assert "Zoë" in agent.results[0]
    [run] = Run.list()
    done = agent.cli("apply", run.id, "--yes", "--branch", "work", exits=3)
    assert b"Left out:\n  .env" in done.stdout
    assert git(root, "log", "--format=%s", "work") == "Count\nFirst\n"
    assert b"--history" in start(agent, "--history", "--sandbox", "any", exits=2).stderr


def test_the_model_is_told_which_files_were_held_back_and_why(sandboxed):
    agent = sandboxed
    (agent.work / "app").mkdir()
    (agent.work / "app/.env").write_text("PASSWORD=sunshine\n")
    subprocess.run(["git", "init", "-q"], cwd=agent.work, check=True)
    agent.model.script = in_order(Reply("Done."))
    start(agent, cwd=agent.work / "app")
    prompt = agent.model.requests[0].system
    assert "`app/.env`: environment files usually hold secrets" in prompt
    assert "sunshine" not in prompt


def test_a_cloned_project_file_widens_nothing_unasked(sandboxed):
    agent = sandboxed
    (agent.work / ".env").write_text("PASSWORD=1\n")
    project = agent.work / "pinfold.toml"
    project.write_text("allow = ['far.test']\ninclude = ['.env']\npass_env = ['HOME']\n")
    refused = start(agent, exits=1).stderr.decode()
    for part in ("reach far.test", "upload .env", "your variable HOME", "add --trust"):
        assert part in refused
    assert not Run.list()

    agent.model.script = in_order(bash("cat .env"), Reply("Done."))
    start(agent, "--trust")
    assert "PASSWORD=1" in agent.results[0]
    assert allowed(Run.list()[0]) == {"far.test", *registries()}


@pytest.mark.slow
def test_the_command_lines_list_is_the_whole_list(sandboxed):
    (sandboxed.work / "pinfold.toml").write_text("allow = ['far.test']\n")
    sandboxed.model.script = in_order(Reply("Done."))
    start(sandboxed, "--allow", "mine.test")
    assert allowed(Run.list()[0]) == {"mine.test"}


def test_a_project_file_that_cannot_be_read_stops_the_upload(sandboxed):
    (sandboxed.work / "pinfold.toml").write_text("excludes = ['private/']\n")
    assert b"The nearest is 'exclude'" in start(sandboxed, exits=1).stderr
    assert not Run.list()


@pytest.mark.slow
def test_a_run_on_a_clone_reaches_its_host_and_the_registries(connected, online, tmp_path):
    with Forge(tmp_path / "forge").serving(online.internet) as forge:
        state = WorkspaceState("pinfold", source=Source(forge.url))
        replies = in_order(bash("echo new > file"), Reply("Done."))
        run = connected.create(state=state, push=True)
        connected.model.script = lambda asked: replies(asked) if asked.tools else Reply("Add it")
        assert connected.drive(run).status == "finished"
        assert forge.git("show", f"pinfold/{run.id}:file") == b"new\n"
    assert allowed(run) == {"git.test", *registries()}


def test_a_run_from_a_snapshot_is_not_opened_to_the_registries(sandboxed):
    with pinfold.Sandbox.create(image=TINY, network=pinfold.NetworkPolicy.deny_all()) as closed:
        snapshot = closed.snapshot()
    run = sandboxed.run(Reply("Done."), state=WorkspaceState("pinfold", snapshot_id=snapshot.id))
    policy = pinfold.Sandbox.get(run.workspace.name).info.raw["networkPolicy"]
    assert policy["mode"] == "deny-all"
    snapshot.delete()


def test_a_run_works_in_the_projects_dev_container(sandboxed):
    agent = sandboxed
    (agent.work / "pinfold.toml").write_text("devcontainer = true\n")
    (agent.work / ".devcontainer.json").write_text(
        '{"image": "default", "remoteUser": "root", "workspaceFolder": "/app",'
        ' "containerEnv": {"MODE": "dev"}, "postCreateCommand": "ls > /tmp/created"}'
    )
    assert b"build its own image" in start(agent, exits=1).stderr
    agent.model.script = in_order(bash("echo $MODE $(id -u) $PWD $(cat /tmp/created)"), Reply("."))
    start(agent, "--trust")
    assert "dev 0 /app pinfold.toml" in agent.results[0]


def test_the_deadline_keeps_ahead_of_a_long_upload_or_create_command(sandboxed, monkeypatch):
    monkeypatch.setattr(keep_alive, "_LOOK_SECONDS", 0.1)
    with pinfold.Sandbox.create(image=TINY, timeout="2m") as box, keep_alive.kept_running(box):
        first = (watched := pinfold.Sandbox.get(box.name)).info.expires_at
        assert first - watched.info.created_at > timedelta(minutes=4)
        eventually(lambda: watched.refresh().expires_at > first)


def test_a_restored_sandbox_has_its_variables_and_secrets_which_the_run_never_stores(
    sandboxed, agent_home, tmp_path, monkeypatch
):
    agent = sandboxed
    for name in ("MINE", "PASSED", "KEY"):
        monkeypatch.setenv(name, f"hush-{name}")
    (tmp_path / "vars").write_text("FILED=hush-FILED\n")
    (agent.work / "pinfold.toml").write_text("devcontainer = true\npass_env = ['PASSED']\n")
    (agent.work / ".devcontainer.json").write_text(
        '{"image": "default", "remoteEnv": {"LENT": "${localEnv:MINE}"},'
        ' "postStartCommand": "echo $LENT ${localEnv:MINE} > /dev/shm/started"}'
    )
    rules = [{"transform": [{"headers": {"Key": "hush-POLICY"}}]}]
    (policy := tmp_path / "policy").write_text(json.dumps({"allow": {"filed.test": rules}}))
    echo = bash("echo $LENT $PASSED $FILED $KEY")
    agent.model.script = in_order(bash("true"), Reply("."), echo, Reply("."))
    flags = ("--env-file", "../vars", "--secret", "api.test:Key=$KEY", "--tag", "team=a")
    flags += ("--policy", "../policy", "--env", "KEY=hush-KEY")
    start(agent, "--trust", "--idle-timeout", "0s", *flags)
    [run] = Run.list()
    eventually(lambda: not run._folder.is_driven())
    stored = [path.read_bytes() for path in agent_home.rglob("*") if path.is_file()]
    assert b"hush-" not in b"".join(stored)

    pinfold.Sandbox.get(run.workspace.name).delete()
    with monkeypatch.context() as later:
        later.delenv("MINE")
        assert b"your MINE, now unset" in agent.cli("resume", run.id, "Again.", exits=1).stdout
    eventually(lambda: not run._folder.is_driven())
    policy.rename(aside := tmp_path / "aside")
    assert b"Provide that, and try again" in agent.cli("resume", run.id, exits=1).stdout
    eventually(lambda: not run._folder.is_driven())
    aside.rename(policy)
    agent.cli("resume", run.id)
    restored = pinfold.Sandbox.get(run.workspace.name)
    assert "hush-MINE hush-PASSED hush-FILED hush-KEY" in agent.results[1]
    brokered = {rule["domain"] for rule in restored.info.raw["networkPolicy"]["injectionRules"]}
    assert brokered == {"api.test", "filed.test"}
    assert restored.info.tags["team"] == "a"
    started = "hush-MINE hush-MINE\n"
    eventually(lambda: restored.run(["cat", "/dev/shm/started"]).stdout_text == started)


def test_what_came_through_a_pipe_blocks_no_restore_and_its_secrets_are_reported_lost(sandboxed):
    agent, rules = sandboxed, [{"transform": [{"headers": {"Key": "hush"}}]}]
    agent.model.script = in_order(bash("true"), Reply("."), bash("true"), Reply("."))
    policy = json.dumps({"allow": {"piped.test": rules}}).encode()
    start(agent, "--idle-timeout", "0s", "--policy", "/dev/stdin", stdin=policy)
    [run] = Run.list()
    eventually(lambda: not run._folder.is_driven())
    pinfold.Sandbox.get(run.workspace.name).delete()
    assert b"The secrets for piped.test are gone" in agent.cli("resume", run.id, "Again.").stdout


def test_a_clone_on_a_snapshot_is_fresh_and_keeps_the_dependencies(connected, online, tmp_path):
    with Forge(tmp_path / "forge").serving(online.internet) as forge:
        work = "echo old > calc.py; git commit -qam Old; mkdir node_modules; touch node_modules/a b"
        look = "echo $(git log --format=%s) / $(ls) / $(ls node_modules)"
        connected.model.script = in_order(bash(work), Reply("."))
        start(connected, "--repo", forge.url)
        snapshot = pinfold.Sandbox.get(Run.list()[0].workspace.name).snapshot()
        forge.git("branch", "later", "trunk")
        connected.model.script = in_order(bash(look), Reply("."))
        start(connected, "--repo", forge.url, "--base", "later", "--from-snapshot", snapshot.id)
    assert connected.results[-1].endswith("Start / AGENTS.md calc.py node_modules test_calc.py / a")
    snapshot.delete(when_unused=True)


def test_agreeing_to_the_upload_grants_no_approval(sandboxed):
    agent, flags = sandboxed, ("run", "Tidy", "--base-url", sandboxed.model.url + "/v1")
    agent.model.script = in_order(bash("rm -r /workspace/.git"), Reply("Done."))
    assert b"add --upload" in agent.cli(*flags, "--unattended", cwd=agent.work, exits=1).stderr
    agent.cli(*flags, "--upload", cwd=agent.work, exits=3)
    assert Run.list()[0].report().pending[0]["type"] == "approval"


def test_a_clone_gets_the_sandboxs_flags_and_a_failed_one_leaves_nothing(
    connected, online, tmp_path
):
    with Forge(tmp_path / "forge").serving(online.internet) as forge:
        connected.model.script = in_order(bash("echo $A; git branch --show-current"), Reply("."))
        before = {each.name for each in pinfold.Sandbox.list()}
        failed = start(connected, "--repo", forge.url, "--base", "absent", exits=1)
        assert b"could not be set up" in failed.stderr
        assert ({each.name for each in pinfold.Sandbox.list()}, Run.list()) == (before, [])
        start(
            connected,
            "--repo",
            forge.url,
            "-e",
            "A=b",
            "--memory",
            "1G",
            "--deny",
            "198.51.100.0/24",
        )
    [run] = Run.list()
    assert f"b\npinfold/{run.id}" in connected.results[0]
    assert pinfold.Sandbox.get(run.workspace.name).info.memory == 2**30
    assert allowed(run) == {"git.test", *registries()}
