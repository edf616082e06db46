"""The store of runs, and processes that share one."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.agent import Run
from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError
from tests.support.agent_scenario import bash, events
from tests.support.models import Call, Reply
from tests.support.server import eventually

BLOCKED = bash("echo $$ >> pids; until [ -e go ]; do sleep 0.05; done; echo released")


def command_pid(agent):
    path = agent.work / "pids"
    return int(eventually(lambda: path.exists() and path.read_text(), within=90))


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


def abandon(agent, run):
    return agent.abandon(run, lambda: command_pid(agent))


def test_the_store_is_private_and_versioned(agent, agent_home):
    run = agent.run(Reply("Done."))
    assert {stat.S_IMODE(p.stat().st_mode) for p in (agent_home, run._folder.directory)} == {0o700}
    header = run._folder.directory / "run.json"
    original = header.read_text()
    header.write_text(json.dumps({"version": 3}))
    with pytest.raises(InvalidRequestError, match="newer Pinfold"):
        Run.get(run.id)
    header.write_text(original)
    run.delete()
    with pytest.raises(NotFoundError):
        Run.get(run.id)
    assert not [*(agent_home / "runs").iterdir()]


def test_a_torn_last_line_loses_nothing(agent):
    run = agent.run(Reply("One."), Reply("Two."))
    with (run._folder.directory / "journal").open("ab") as journal:
        journal.write(b'{"type": "status", "ti')
    assert run.report().text == "One."
    run.send("More.")
    assert agent.drive(run).text == "Two."
    assert [event["text"] for event in events(run, "response")] == ["One.", "Two."]


def test_a_resume_joins_the_command_that_is_still_running(agent):
    run = agent.create(BLOCKED, Reply("Done."))
    pid = abandon(agent, run)
    assert (run.report().status, is_alive(pid)) == ("interrupted", True)
    (agent.work / "go").touch()
    agent.drive(run)
    assert ("released" in agent.results[0], command_pid(agent)) == (True, pid)


def test_one_process_drives_and_a_message_joins_the_next_step(agent):
    run = agent.create(BLOCKED, Reply("Done."))
    with ThreadPoolExecutor() as pool:
        driving = pool.submit(agent.drive, run)
        command_pid(agent)
        other = Run.get(run.id)
        for intrude in (lambda: agent.drive(other), other.delete):
            with pytest.raises(ConflictError):
                intrude()
        other.send("Also this.")
        (agent.work / "go").touch()
        assert driving.result().status == "finished"
    assert [role for role, _ in agent.model.requests[1].turns] == [
        "user",
        "assistant",
        "tool",
        "user",
    ]


@pytest.mark.parametrize("driven", [True, False])
def test_cancel_kills_the_command_and_the_run_can_go_on(agent, driven, monkeypatch):
    run = agent.create(Reply("", *BLOCKED.calls, Call("bash", command="touch x")), Reply("Done."))
    with ThreadPoolExecutor() as pool:
        driving = pool.submit(agent.drive, run) if driven else abandon(agent, run)
        pid = command_pid(agent)
        Run.get(run.id).cancel()
        assert (driving.result() if driven else agent.drive(run)).status == "cancelled"
    eventually(lambda: not is_alive(pid))
    run.resume()
    assert agent.drive(run).status == "finished"
    assert ["part done" in agent.results[0], "before it began" in agent.results[1]] == [True, True]
    assert not (agent.work / "x").exists()


def test_bad_calls_go_back_to_the_model(agent):
    calls = (
        Call("nope"),
        Call("bash"),
        Call("read", file_path="x", limt=1),
        Call("read", file_path="x"),
    )
    agent.run(Reply("", *calls), Reply(""))
    expected = ("no tool 'nope'", "command: Field required", "limt", "No such file")
    assert [part in text for part, text in zip(expected, agent.results, strict=True)] == [True] * 4
