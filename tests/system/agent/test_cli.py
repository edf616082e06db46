"""The `pinfold agent` command, with real workers."""

import json
import os
import signal
import subprocess
import sys

import pytest

from pinfold import NotFoundError, Sandbox
from pinfold.agent import Run
from pinfold.cli.commands.agent import directory
from pinfold.workspace import WorkspaceState
from tests.support.agent_scenario import KEY, bash, events, worker_pid
from tests.support.checkout import CHECKOUT
from tests.support.cli import Cli
from tests.support.models import Call, Reply, in_order
from tests.support.server import TINY, eventually

HOSTILE = "a\x1b]52;c;AAAA\x07\x9b2J\r\u202eb[bold]"


@pytest.mark.slow
def test_a_run_on_the_current_directory_from_upload_to_apply(sandboxed):
    agent, app = sandboxed, sandboxed.work / "app"
    app.mkdir()
    (app / "a.txt").write_text("one\n")
    (app / ".env").write_text("SECRET=1\n")
    subprocess.run(["git", "init", "-q", agent.work], check=True)
    edit = Call("edit", file_path="a.txt", old_string="one", new_string="two")
    agent.model.script = in_order(Reply("Editing.", edit), bash("ls -A; pwd"), Reply("Done."))
    start = ("run", "Count up", "--model", "scripted", "--base-url", agent.model.url + "/v1")

    assert b"add --upload" in agent.cli(*start, cwd=app, exits=1).stderr
    assert not Run.list()
    done = agent.cli(*start, "--yes", cwd=app)
    [run] = Run.list()
    assert b".env" in done.stderr
    assert agent.results[1].split()[-2:] == ["a.txt", "/workspace/app"]
    shown = done.stdout.decode()
    for part in (
        "Editing.",
        "-one",
        "+two",
        "app/a.txt  +1 -1",
        "3 steps",
        f"agent apply {run.id}",
    ):
        assert part in shown
    assert (app / "a.txt").read_text() == "one\n"
    assert b"+two" in agent.cli("diff", run.id).stdout
    agent.cli("apply", run.id, "--yes")
    assert (app / "a.txt").read_text() == "two\n"
    agent.cli("undo", run.id)
    assert (app / "a.txt").read_text() == "one\n"

    last = json.loads(agent.cli("attach", run.id, "--json").stdout.splitlines()[-1])
    assert (last["type"], last["status"]) == ("status", "finished")
    agent.cli("rm", run.id, exits=1)
    name = run.workspace.name
    agent.cli("rm", run.id, "--force")
    assert not Run.list()
    with pytest.raises(NotFoundError):
        Sandbox.get(name)


def test_rm_deletes_a_sandbox_that_the_run_made_and_never_recorded(sandboxed):
    run = sandboxed.create(state=WorkspaceState("pinfold"))
    with pytest.raises(NotFoundError, match=f"agent resume {run.id}"):
        directory.sandbox_of(run)
    sandbox = Sandbox.create(run.workspace.name, image=TINY)
    sandboxed.cli("rm", run.id, "--yes")
    with pytest.raises(NotFoundError):
        Sandbox.get(sandbox.name)


@pytest.mark.slow
def test_the_worker_outlives_the_command_and_is_answered_from_a_script(agent):
    wait = bash("touch began; until [ -e go ]; do sleep 0.05; done")
    run = agent.create(wait, bash("rm -r go"), bash("sleep 600"), Reply("Done."))
    with Cli(os.environ).spawn("agent", "resume", run.id) as watching:
        eventually((agent.work / "began").exists, within=90)
        watching.kill()
    with open(f"/proc/{worker_pid(run)}/cmdline") as argv:
        assert KEY not in argv.read()
    (agent.work / "go").touch()

    lines = agent.cli("attach", run.id, "--json", exits=3).stdout.splitlines()
    stream = [json.loads(line) for line in lines]
    assert not [name for event in stream for name in (event["type"], *event) if name[0] == "_"]
    assert [event["type"] for event in stream] == [
        *("created", "status", "user", "workspace", "response", "tool_call", "tool_result"),
        *("response", "tool_call", "approval", "status"),
    ]
    agent.cli("approve", run.id)
    eventually(lambda: len(events(run, "tool_call")) == 3)
    agent.cli("cancel", run.id)
    [listed] = json.loads(agent.cli("ls", "--json").stdout)
    assert (listed["id"], listed["status"]) == (run.id, "cancelled")
    assert b"Done." in agent.cli("chat", run.id, stdin=b"Wrap up.\n").stdout
    assert agent.model.requests[-1].turns[-1] == ("user", "Wrap up.")


@pytest.mark.slow
def test_a_killed_worker_shows_as_interrupted_and_resumes(agent):
    run = agent.create(
        bash("echo x >> began; until [ -e go ]; do sleep 0.05; done"), Reply("Done.")
    )
    assert agent.cli("resume", run.id, "--detach").stdout.decode().strip() == run.id
    eventually((agent.work / "began").exists, within=90)
    os.kill(worker_pid(run), signal.SIGKILL)
    assert b"agent resume" in agent.cli("attach", run.id, exits=1).stdout
    (agent.work / "go").touch()
    agent.cli("resume", run.id)
    assert (agent.work / "began").read_text() == "x\n"


def test_nothing_from_the_model_or_the_workspace_reaches_the_terminal_raw(agent):
    subprocess.run(["git", "init", "-q", agent.work], check=True)
    options = [{"label": HOSTILE, "description": HOSTILE}] * 2
    calls = (
        Call("todo_write", todos=[{"id": "1", "content": HOSTILE, "status": "pending"}]),
        Call("write", file_path=HOSTILE, content=HOSTILE),
        Call("bash", command=f"cat a*; echo '{HOSTILE}'"),
        Call(HOSTILE, command=[HOSTILE]),
        Call(
            "ask_user_question",
            questions=[{"question": HOSTILE, "header": "\x1b", "options": options}],
        ),
    )
    run = agent.run(Reply(HOSTILE, *calls), Reply("Done."), ends="waiting")
    run.answer(HOSTILE)
    agent.drive(run)
    shown = agent.cli("show", run.id).stdout.decode()
    assert shown.count("\\x1b]52") >= 10
    assert "b[bold]" in shown
    assert shown.replace("\n", "").isprintable()


@pytest.mark.slow
def test_all_that_is_to_be_approved_is_shown_in_any_encoding(agent, monkeypatch):
    write = Call("write", file_path=".env", content="A=é\n" * 100 + "LAST=1\n")
    run = agent.run(Reply("", write), ends="waiting")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert b"LAST=1" in agent.cli("show", run.id).stdout


@pytest.mark.slow
def test_listing_runs_imports_no_model_library(agent):
    agent.create(Reply("Done."))
    argv = [sys.executable, "-X", "importtime", "-m", "pinfold", "agent", "ls"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "interrupted" in done.stdout
    assert "pydantic_ai" not in done.stderr


@pytest.mark.slow
def test_the_example(sandboxed, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", sandboxed.model.url)
    edit = Call("edit", file_path="calc.py", old_string="-", new_string="+")
    sandboxed.model.script = in_order(Reply("", edit), Reply("Fixed."))
    example = CHECKOUT / "examples/agent_fixes_a_test.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    assert printed == "finished after 2 steps: 'Fixed.'\nThe test passes.\n"


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "told"), [("container", True), ("microvm", False)])
def test_the_model_is_told_what_needs_a_microvm(sandboxed, engine, told):
    agent = sandboxed
    (agent.work / "a.txt").write_text("one\n")
    agent.model.script = in_order(bash("unshare -U true && echo made"), Reply("Done."))
    start = ("run", "Try it", "--model", "scripted", "--base-url", agent.model.url + "/v1")
    agent.cli(*start, "--engine", engine, "--yes", cwd=agent.work)
    assert ("--engine microvm" in agent.results[0], "made" in agent.results[0]) == (told, not told)
