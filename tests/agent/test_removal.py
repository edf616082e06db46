"""Every way to delete a run's sandbox keeps its unapplied work, and `agent rm` leaves nothing."""

import os

import pytest

import pinfold
from pinfold.agent import Run
from pinfold.workspace import Source, WorkspaceState
from tests.agent.scenario import Forge, bash
from tests.cli.conftest import Cli
from tests.support.models import Reply, in_order


def test_a_run_on_a_directory_is_kept_until_its_work_is_applied(sandboxed, tmp_path):
    agent, cli = sandboxed, Cli(os.environ)
    (agent.work / "a.txt").write_text("one\n")
    agent.model.script = in_order(bash("echo precious > result"), Reply("Done."))
    agent.cli("run", "Work", "--yes", "--base-url", agent.model.url + "/v1", cwd=agent.work)
    [run] = Run.list()
    name = run.workspace.name

    assert f"`pinfold agent diff {run.id}` shows it" in cli.error("rm", name)
    assert "add --force" in cli.error("agent", "rm", "--yes", run.id)
    elsewhere = Cli(os.environ | {"PINFOLD_AGENT_HOME": str(tmp_path / "another-machine")})
    assert f"{name} may have unapplied work" in elsewhere.error("rm", name)
    agent.cli("apply", run.id, "--yes")
    assert (agent.work / "result").read_text() == "precious\n"

    cli("rm", name)
    agent.cli("rm", "--yes", run.id)
    assert not list(pinfold.Snapshot.list(sandbox=name))


def test_a_run_on_a_clone_is_kept_until_its_work_is_pushed(connected, online, tmp_path):
    cli = Cli(os.environ)
    with Forge(tmp_path / "forge").serving(online.internet) as forge:
        state = WorkspaceState("pinfold", source=Source(forge.url))
        run = connected.run(bash("echo precious > result"), Reply("Done."), state=state)
        sandbox = pinfold.Sandbox.get(run.workspace.name)
        for step in ("git add -A; git commit -qm Work", "git push -q origin HEAD"):
            assert "not pushed" in cli.error("rm", sandbox.name)
            sandbox.run(step, shell=True, cwd=run.workspace.directory, check=True)
        connected.cli("rm", "--yes", run.id)
    with pytest.raises(pinfold.NotFoundError):
        sandbox.refresh()
    assert not list(pinfold.Snapshot.list(sandbox=sandbox.name))
