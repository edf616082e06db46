"""A run goes back to a step, or a new run branches from there."""

import asyncio
import json
import os
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from pinfold.agent import Run
from pinfold.agent.journal import Journal
from pinfold.agent.runs import worker
from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError, StorageFullError
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.workspace import Source, WorkspaceState
from tests.support.agent_scenario import MESSAGE, Forge, bash, events
from tests.support.cli import Cli
from tests.support.models import Call, Reply, in_order
from tests.support.server import TINY, eventually

NEW = {"state": WorkspaceState("pinfold"), "image": TINY, "allow": []}
COUNTING = (bash("echo one >> log"), bash("echo two >> log"), Reply("Done."))


def rewind(run, step):
    return asyncio.run(run.rewind(step))


def sandbox_of(run):
    return pinfold.Sandbox.get(run.workspace.name)


def log(run):
    return sandbox_of(run).run("cat log", shell=True).stdout_text.split()


def saved(run):
    return [step.number for step in run.steps() if step.saved]


def go_on(agent, run, *replies, message="Go on."):
    """Have the model give these replies next, and return the first request that it got."""
    queue, before = iter(replies), len(agent.model.requests)
    agent.model.script = lambda request: next(queue) if request.tools else Reply(MESSAGE)
    run.send(message) if message else run.resume()
    report = agent.drive(run)
    assert report.status == "finished", report.reason
    return agent.model.requests[before]


def todo(status):
    return Call("todo_write", todos=[{"id": "1", "content": "Count", "status": status}])


def test_files_and_conversation_go_back_together_and_nothing_is_lost(sandboxed):
    look = Reply("", Call("read", file_path="log"))
    run = sandboxed.run(COUNTING[0], look, *COUNTING[1:], **NEW)
    assert saved(run) == [0, 1, 2, 3, 4]
    assert len(list(pinfold.Snapshot.list(sandbox=run.workspace.name))) == 3
    sandbox_of(run).run("echo mine >> log", shell=True)

    done = rewind(run, 2)
    assert (done.left, done.processes, done.warnings) == (5, False, [])
    assert (run.report().status, log(run)) == ("rewound", ["one"])
    request = go_on(sandboxed, run, bash("echo other >> log"), Reply("Other."), message=None)
    assert (request.step, len(request.results)) == (2, 2)
    assert "every process is gone" in request.texts("user")[-1]
    assert log(run) == ["one", "other"]
    assert run.report().usage["steps"] == 6
    assert [step.number for step in run.steps() if step.is_current] == [0, 1, 2, 6, 7]

    rewind(run, done.left)
    assert (run.report().status, run.report().text) == ("finished", "Done.")
    assert log(run) == ["one", "two", "mine"]
    request = go_on(sandboxed, run, Reply("Back."))
    assert request.texts("assistant")[-1] == "Done."
    assert "every process is gone" in request.texts("user")[-2]

    rewind(run, 0)
    assert log(run) == []
    assert go_on(sandboxed, run, Reply("Anew."), message=None).turns == [("user", "Do it.")]
    name = run.workspace.name
    sandboxed.cli("rm", "--force", run.id)
    assert not list(pinfold.Snapshot.list(sandbox=name))


def test_a_call_that_waited_waits_again_and_runs_each_time_that_it_is_approved(sandboxed):
    asks = Call("task", subagent_type="executor", task="Tidy", instructions="Tidy up.")
    main = in_order(COUNTING[0], Reply("", asks), Reply("Done."))
    helper = in_order(bash("rm -r none; echo tidy >> log"), Reply("Tidied."))
    run = sandboxed.create(**NEW)
    sandboxed.model.script = lambda request: (main if "task" in request.tools else helper)(request)
    [prompt] = sandboxed.drive(run).pending

    left = rewind(run, 1).left
    assert not run.report().pending
    with pytest.raises(NotFoundError):
        run.approve()
    for _ in range(2):
        rewind(run, left)
        assert (run.report().pending, log(run)) == ([prompt], ["one"])
        run.approve()
        assert sandboxed.drive(run).status == "finished"
        assert (log(run), sandboxed.results[-1]) == (["one", "tidy"], "Tidied.")


def test_a_summary_and_the_to_do_list_go_back_too(sandboxed):
    first = Reply("", todo("pending"), Call("bash", command="echo one >> log"))
    long = [Reply("w" * 12_500, todo("completed")) for _ in range(4)]
    replies = iter([first, *long, Reply("Done.")])
    run = sandboxed.create(context_window=12_000, **NEW)

    def script(request):
        is_summary = "Write that summary now" in request.turns[-1][1]
        return Reply("The gist.") if is_summary else next(replies)

    sandboxed.model.script = script
    assert sandboxed.drive(run).status == "finished"
    assert "The gist." in sandboxed.model.requests[-1].texts("user")[0]

    rewind(run, 1)
    request = go_on(sandboxed, run, Reply("", todo("completed")), Reply("Done."))
    assert (request.texts("user")[0], request.step) == ("Do it.", 1)
    assert len(events(run, "todos")) == 3  # It would not be recorded if it changed nothing.


class _Crash(BaseException):
    pass


@pytest.mark.parametrize("place", ["_mark", "_rewinding", "rollback", "rewind"])
def test_a_crash_never_parts_the_files_from_the_conversation(sandboxed, monkeypatch, place):
    run, append = sandboxed.run(*COUNTING, **NEW), Journal.append

    def append_or_crash(self, kind, *arguments, **options):
        if kind == place:
            raise _Crash
        return append(self, kind, *arguments, **options)

    async def crash(*_):
        raise _Crash

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", append_or_crash)
        if place == "rollback":  # The snapshot has been chosen, and the old session still runs.
            patch.setattr(AsyncSandbox, "_stop", crash)
        with pytest.raises(_Crash):
            rewind(run, 1)
    has_begun = place in ("rollback", "rewind")
    assert run._folder.is_rewinding() == has_begun
    request = go_on(sandboxed, run, Reply("Here."))
    assert (request.step, log(run)) == ((1, ["one"]) if has_begun else (3, ["one", "two"]))


def test_what_cannot_be_rewound_is_refused_with_the_cause(sandboxed):
    run = sandboxed.create(COUNTING[0], bash("touch begun; sleep 600"), **NEW)
    with ThreadPoolExecutor() as pool:
        driving = pool.submit(sandboxed.drive, run)
        eventually(lambda: len(events(run, "tool_call")) == 2, within=90)
        with pytest.raises(ConflictError, match="is running"):
            rewind(run, 1)
        run.cancel()
        assert driving.result().status == "cancelled"
    with pytest.raises(NotFoundError, match="has no step 9"):
        rewind(run, 9)
    [*_, second, _] = pinfold.Snapshot.list(sandbox=run.workspace.name)
    second.delete()
    with pytest.raises(ConflictError, match=r"no checkpoint.*nearest before it is step 0"):
        rewind(run, 1)
    assert (run.report().status, log(run)) == ("cancelled", ["one"])

    with pytest.raises(InvalidRequestError, match="Only a run in a sandbox"):
        rewind(sandboxed.run(*COUNTING), 1)


def test_a_lent_sandbox_is_only_branched_and_keeps_its_owners_snapshots(sandboxed):
    with pinfold.Sandbox.create(image=TINY, keep_last_snapshots=3, env={"KEPT": "yes"}) as lent:
        theirs = lent.snapshot()
        run = sandboxed.run(*COUNTING, state=WorkspaceState("pinfold", lent.name))
        assert "No checkpoint was saved" in events(run, "notice")[0]["text"]
        assert saved(run) == [0, 1]
        with pytest.raises(ConflictError, match="never stops"):
            rewind(run, 1)
        branch = asyncio.run(run.branch(1))
        assert (log(run), log(branch)) == (["one", "two"], ["one"])
        assert (saved(branch), branch.report().usage["steps"]) == ([1], 0)
        run.delete()
        go_on(sandboxed, branch, bash("echo $KEPT >> log"), Reply("Done."))
        assert log(branch) == ["one", "yes"]
        lent.stop()
        left = [each.id for each in pinfold.Snapshot.list(sandbox=lent.name)]
        assert left == [lent.info.snapshot_id, theirs.id]
    theirs.delete()


def test_checkpoints_thin_out_at_the_limit_and_when_storage_is_full(sandboxed, monkeypatch):
    monkeypatch.setattr("pinfold.agent.timeline.MAX_CHECKPOINTS", 4)
    monkeypatch.setattr("pinfold.agent.workspace_keeper.MAX_CHECKPOINTS", 4)
    run = sandboxed.run(*[COUNTING[0]] * 6, Reply("Done."), **NEW)
    assert len(list(pinfold.Snapshot.list(sandbox=run.workspace.name))) == 4
    assert {0, 6, 7} < {*saved(run)}
    snapshot, quota = AsyncSandbox.snapshot, 4

    async def within_quota(self, **options):
        if len([each async for each in pinfold.AsyncSnapshot.list(sandbox=self.name)]) >= quota:
            raise StorageFullError("Full.")
        return await snapshot(self, **options)

    monkeypatch.setattr(AsyncSandbox, "snapshot", within_quota)
    go_on(sandboxed, run, COUNTING[1], Reply("Done."))
    assert (events(run, "notice"), saved(run)[-2:]) == ([], [8, 9])
    quota = 0
    with pytest.raises(ConflictError, match=r"Nothing was rewound.*Full"):
        rewind(run, 8)


def test_a_drive_is_not_taken_back_and_both_user_and_model_are_told(sandboxed):
    drive = pinfold.Drive.get_or_create(f"data-{uuid.uuid4().hex}")
    both = [bash(f"echo {word} | tee -a log /data/log") for word in ("one", "two")]
    run = sandboxed.run(*both, Reply("Done."), drives={"/data": drive.name}, **NEW)
    assert rewind(run, 1).warnings == ["The drive at /data is not taken back."]
    request = go_on(sandboxed, run, bash("cat log /data/log"), Reply("Done."))
    assert "The drive at /data may have other files" in request.texts("user")[-2]
    assert sandboxed.results[-1].split()[-3:] == ["one", "one", "two"]
    branch = asyncio.run(run.branch(2))
    assert sandbox_of(branch).info.mounts["/data"].read_only
    for each in (run, branch):
        sandbox_of(each).delete()

    on_drive = NEW | {"state": WorkspaceState("pinfold", directory="/data")}
    run = sandboxed.run(*COUNTING, drives={"/data": drive.name}, **on_drive)
    with pytest.raises(ConflictError, match="works on the drive at /data"):
        rewind(run, 1)
    sandbox_of(run).delete()
    drive.delete()


def test_apply_stays_right_for_a_rewound_run_and_its_branch(sandboxed):
    agent, cli = sandboxed, Cli(os.environ)
    (agent.work / "a.txt").write_text("a\n")
    agent.model.script = in_order(bash("echo 1 > one"), bash("echo 2 > two"), Reply("Done."))
    agent.cli("run", "Work", "--yes", "--base-url", agent.model.url + "/v1", cwd=agent.work)
    [run] = Run.list()

    def files():
        return sorted(path.name for path in agent.work.iterdir())

    assert b"bash echo 2 > two" in agent.cli("steps", run.id).stdout
    agent.cli("apply", run.id, "--yes")
    done = agent.cli("rewind", run.id, "1", "--branch")
    assert b"keeps what you have applied" in done.stderr
    branch = done.stdout.decode().strip()
    assert b"-2" in agent.cli("diff", branch).stdout
    agent.cli("undo", run.id)
    agent.cli("apply", branch, "--yes")
    assert files() == ["a.txt", "one"]
    agent.cli("apply", run.id, "--yes")
    assert files() == ["a.txt", "one", "two"]

    left = json.loads(agent.cli("rewind", run.id, "0", "--json").stdout)["left"]
    agent.cli("apply", run.id, "--yes")
    assert files() == ["a.txt"]
    later = asyncio.run(run.branch(left))
    cli("agent", "rm", "--force", run.id)
    agent.cli("apply", later.id, "--yes")
    assert files() == ["a.txt", "one", "two"]


@pytest.mark.slow
def test_a_push_is_not_taken_back_and_a_branch_delivers_apart(connected, online, tmp_path):
    with Forge(tmp_path / "forge").serving(online.internet) as forge:
        state = WorkspaceState("pinfold", source=Source(forge.url))
        run = connected.create(state=state, pull_request=True, forge_api=forge.api)
        go_on(connected, run, *COUNTING, message=None)
        with pytest.raises(ConflictError, match=r"has pushed since step 1.*--branch"):
            rewind(run, 1)
        assert rewind(run, 3).warnings == []
        branch = asyncio.run(run.branch(1))
        assert "stays on the remote" in events(branch, "rewind")[-1]["warnings"][0]
        assert branch.report().pull_request is None
        go_on(connected, branch, bash("echo other >> log"), Reply("Done."))
        assert forge.git("show", f"pinfold/{run.id}:log") == b"one\ntwo\n"
        assert forge.git("show", f"pinfold/{branch.id}:log") == b"one\nother\n"
        assert len(forge.pulls) == 2


def test_processes_outlast_hibernation_a_rewind_and_the_loss_of_the_sandbox(sandboxed):
    start = bash("sleep 600 >/dev/null 2>&1 & echo $! > pid")
    check, kill = bash("kill -0 $(cat pid)"), bash("kill $(cat pid)")
    run = sandboxed.create(start, Reply("Done."), pausable=True, idle_timeout=0, **NEW)
    assert run._folder.claim()
    asyncio.run(worker._serve(run._folder))
    assert sandbox_of(run).info.paused
    go_on(sandboxed, run, check, kill, Reply("Done."))
    assert rewind(run, 3).processes
    go_on(sandboxed, run, check, Reply("Done."))
    assert events(run, "notice") == []
    sandbox_of(run).delete()
    request = go_on(sandboxed, run, check, Reply("Done."))
    assert "Its processes are back too." in request.texts("user")[-1]
    assert sandboxed.results == ["Exit code 0."] * 4


@pytest.mark.slow
def test_a_pausable_run_gets_its_server_and_its_kernel_back(sandboxed):
    agent = sandboxed
    subprocess.run(["git", "init", "-q", agent.work], check=True)
    (agent.work / "a.txt").write_text("served\n")
    fetch = Call("bash", command="curl -s --retry 30 --retry-connrefused localhost:8123/a.txt")
    agent.model.script = in_order(
        bash("python3 -m http.server 8123", detached=True),
        Reply("", fetch, Call("run_code", code="n = 1")),
        Reply("", Call("run_code", code="n = 2"), Call("bash", command="pkill -f http.serve[r]")),
        Reply("Done."),
    )
    url = agent.model.url + "/v1"
    refused = agent.cli("run", "Work", "--pausable", "--from-snapshot", "any", exits=2)
    assert b"one or the other" in refused.stderr
    agent.cli("run", "Work", "--yes", "--pausable", "--base-url", url, cwd=agent.work)
    [run] = Run.list()
    assert {step.saved for step in run.steps()} == {"processes"}

    assert rewind(run, 2).processes
    branch = asyncio.run(run.branch(2))
    sandbox_of(run).pause()
    for each in (run, branch):
        check = Reply("", fetch, Call("run_code", code="n"))
        assert go_on(agent, each, check, Reply("Done.")).texts("user") == ["Work", "Go on."]
        assert agent.results[-2:] == ["Exit code 0.\nstdout:\nserved", "results:\n1"]
