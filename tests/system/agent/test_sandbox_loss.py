"""The sandbox stops, dies, is deleted or hibernates under a run."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from pinfold.agent.runs import worker
from pinfold.workspace import WorkspaceState
from tests.support.agent_scenario import bash, events, kill
from tests.support.models import Reply
from tests.support.server import TINY, eventually

NEW = {"state": WorkspaceState("pinfold"), "image": TINY, "allow": []}
SCRIPT = (
    bash("echo first >> counter"),
    bash("echo second >> counter; sync; sleep 600"),
    bash("echo third >> counter; cat counter"),
    Reply("Done."),
)


def in_second_command(run):
    eventually(lambda: len(events(run, "tool_call")) == 2, within=90)
    sandbox = pinfold.Sandbox.get(run.workspace.name)
    eventually(lambda: "second" in sandbox.files.read_text("counter"))
    return sandbox


@pytest.fixture(autouse=True)
def _checkpoint_every_step(monkeypatch):
    monkeypatch.setattr("pinfold.agent.workspace_keeper._CHECKPOINT_SHARE", float("inf"))


@pytest.mark.parametrize(
    ("blow", "notice", "counter"),
    [
        (pinfold.Sandbox.stop, "restarted", ["first", "second", "third"]),
        (kill, "restarted", ["first", "second", "third"]),
        (pinfold.Sandbox.delete, "restored", ["first", "third"]),
    ],
    ids=["stopped", "killed", "deleted"],
)
def test_the_run_goes_on_and_the_model_is_told(sandboxed, blow, notice, counter):
    run = sandboxed.create(*SCRIPT, **NEW)
    with ThreadPoolExecutor() as pool:
        driving = pool.submit(sandboxed.drive, run)
        blow(in_second_command(run))
        assert driving.result().status == "finished"
    assert sandboxed.results[1].startswith("Interrupted")
    assert sandboxed.results[2].split()[-len(counter) - 1 :] == ["stdout:", *counter]
    [told] = events(run, "notice")
    assert told["kind"] == notice
    assert sandboxed.model.requests[2].turns[-1] == ("user", f"[Notice] {told['text']}")


def test_a_command_is_not_sent_again_to_a_replacement(sandboxed):
    run = sandboxed.create(*SCRIPT, **NEW)
    sandbox = sandboxed.abandon(run, lambda: in_second_command(run))
    sandbox.snapshot()
    assert run.wait().status == "interrupted"
    sandbox.delete()
    assert sandboxed.drive(run).status == "finished"
    assert "was not run again" in sandboxed.results[1]
    assert sandboxed.results[2].count("second") <= 1


def test_with_no_snapshot_left_the_run_goes_on_from_its_drive(sandboxed):
    drive = pinfold.Drive.get_or_create(f"work-{uuid.uuid4().hex}")

    def once_deleted(_):
        pinfold.Sandbox.get(run.workspace.name).delete(snapshots="all")
        return bash("cat counter; ls /tmp/scratch")

    replies = bash("echo first >> counter; touch /tmp/scratch"), once_deleted, Reply("Done.")
    state = WorkspaceState("pinfold", directory="/data")
    run = sandboxed.create(*replies, state=state, image=TINY, drives={"/data": drive.name})
    assert sandboxed.drive(run).status == "finished"
    assert "stdout:\nfirst\nstderr:\nls: /tmp/scratch: No such" in sandboxed.results[1]
    told = sandboxed.model.requests[-1].texts("user")[-1]
    assert "all files are lost, except on the drives at /data" in told
    pinfold.Sandbox.get(run.workspace.name).delete()
    drive.delete()


def test_a_sandbox_lost_for_good_fails_the_run_clearly(sandboxed):
    run = sandboxed.run(Reply("Hello."), **NEW)
    pinfold.Sandbox.get(run.workspace.name).delete(snapshots="all")
    run.send("Again.")
    report = sandboxed.drive(run)
    assert (report.status, "is gone" in report.reason) == ("failed", True)


def test_the_timeout_is_extended_during_a_run(sandboxed, monkeypatch):
    monkeypatch.setattr("pinfold.agent.workspace_keeper._LOOK_SECONDS", 0.05)
    with pinfold.Sandbox.create(image=TINY, timeout=100) as sandbox:

        def once_extended(_):
            eventually(lambda: pinfold.Sandbox.get(sandbox.name).info.expires_at > first_deadline)
            return Reply("Done.")

        first_deadline = sandbox.info.expires_at
        sandboxed.run(once_extended, state=WorkspaceState("pinfold", sandbox.name))
        assert len(sandboxed.model.requests) == 1


def test_it_hibernates_when_idle_and_wakes_on_a_message(sandboxed):
    replies = bash("sleep 0.4; echo kept > file"), Reply("Done."), bash("cat file"), Reply("Done.")
    run = sandboxed.create(*replies, idle_timeout=0.2, **NEW)
    assert run._folder.claim()
    asyncio.run(worker._serve(run._folder))
    assert events(run, "hibernated")
    assert pinfold.Sandbox.get(run.workspace.name).info.status == "stopped"
    run.send("Is it there?")
    assert sandboxed.drive(run).status == "finished"
    assert "kept" in sandboxed.results[-1]
    assert "every process is gone" in sandboxed.model.requests[-1].texts("user")[-1]


@pytest.mark.slow
def test_the_run_outlasts_a_restart_of_the_server(agent, start_server, monkeypatch):
    private = start_server()
    monkeypatch.setenv("PINFOLD_HOME", str(private.home))
    wait = bash("echo second >> counter; until [ -e go ]; do sleep 0.1; done")
    run = agent.create(SCRIPT[0], wait, *SCRIPT[2:], **NEW)
    with ThreadPoolExecutor() as pool:
        driving = pool.submit(agent.drive, run)
        sandbox = in_second_command(run)
        private.kill()
        private.start()
        sandbox.files.write("go", "")
        assert driving.result().status == "finished"
    assert agent.results[1:] == ["Exit code 0.", "Exit code 0.\nstdout:\nfirst\nsecond\nthird"]


def test_no_commit_is_reported_that_was_lost_for_want_of_a_checkpoint(sandboxed):
    with pinfold.Sandbox.create(keep_last_snapshots=1) as lent:
        start = "git init -q; git -c user.name=A -c user.email=a@a.test commit --allow-empty -m One"
        lent.files.mkdir("/tmp/app")
        lent.run(start, shell=True, cwd="/tmp/app", check=True)
        theirs = lent.snapshot()  # There is now no room for a checkpoint.
        state = WorkspaceState("pinfold", lent.name, "/tmp/app")
        run = sandboxed.create(state=state, commit=True)

        def script(request):
            if not request.tools:
                lent.delete()
                return Reply("Add the work")
            return Reply("Done.") if request.results else bash("echo work > file")

        sandboxed.model.script = script
        assert sandboxed.drive(run).status == "finished"
    assert [each["kind"] for each in events(run, "notice")][-1] == "restored"
    assert events(run, "git") == []
    theirs.delete()


def test_a_command_that_answers_a_stop_with_success_still_counts_as_interrupted(sandboxed):
    polite = bash("trap 'exit 0' TERM; echo second >> counter; sleep 600 & wait")
    run = sandboxed.create(SCRIPT[0], polite, Reply("Done."), **NEW)
    with ThreadPoolExecutor() as pool:
        driving = pool.submit(sandboxed.drive, run)
        in_second_command(run).stop()
        assert driving.result().status == "finished"
    assert sandboxed.results[1].startswith("Interrupted")
    assert "deleted" not in sandboxed.results[1]
