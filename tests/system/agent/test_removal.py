"""Every way to delete a run's sandbox keeps its unapplied work, and `agent rm` leaves nothing."""

import os
import subprocess
import sys

import pytest

import pinfold
from pinfold.agent import Run
from pinfold.workspace import Source, WorkspaceState
from tests.support.agent_scenario import Forge, bash
from tests.support.cli import Cli
from tests.support.models import Reply, in_order
from tests.support.server import TINY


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


@pytest.mark.slow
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


def test_rm_takes_a_runs_checkpoints_out_of_a_sandbox_that_it_was_lent(sandboxed):
    with pinfold.Sandbox.create(image=TINY) as lent:
        theirs = lent.snapshot()
        state = WorkspaceState("pinfold", lent.name)
        run = sandboxed.run(bash("touch a"), bash("touch b"), Reply("Done."), state=state)
        sandboxed.cli("rm", "--yes", run.id)
        lent.fork(live=False).delete()  # The latest stays while it is needed.
        lent.stop()
        left = [each.id for each in pinfold.Snapshot.list(sandbox=lent.name)]
        assert left == [lent.info.snapshot_id, theirs.id]
    theirs.delete()


@pytest.mark.slow
def test_a_kill_during_the_upload_leaves_no_files_on_the_server(sandboxed, tmp_path):
    (sandboxed.work / "a.txt").write_text("one\n")
    program = """
import os, pinfold.cli
from pinfold.workspace.transfer import DirectoryLink
DirectoryLink.create = lambda *_: os._exit(9)
pinfold.cli.main()
"""
    before = {each.name for each in pinfold.Sandbox.list()}
    argv = [sys.executable, "-c", program, "agent", "run", "Work", "--yes"]
    assert subprocess.run(argv, cwd=sandboxed.work, check=False).returncode == 9
    [left] = [each for each in pinfold.Sandbox.list() if each.name not in before]
    left.stop()  # As its timeout would.
    assert not list(pinfold.Snapshot.list(sandbox=left.name))
    Cli(os.environ)("rm", left.name)
