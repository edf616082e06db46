"""The policy's verdicts and its file, and runs that wait for a person."""

import pytest

from pinfold.agent import Approvals, Run
from pinfold.model.errors import InvalidRequestError, NotFoundError
from tests.support.agent_scenario import bash, events
from tests.support.models import Call, Reply, in_order

POLICY = '''
version = 1
otherwise = "ask"

[[rule]]
action = "deny"
command = """
    npm publish
    git push --force|-f
"""
reason = """Releases are
made by hand."""

[[rule]]
action = "allow"
command = ["git status", "cat", "rm -rf build"]

[[rule]]
action = "allow"
tool = ["read", "write"]
path = "src/**"
'''


def verdict(approvals, command):
    return approvals._judge("bash", {"command": command}, "/work").action


@pytest.mark.parametrize(
    "command",
    [
        *("rm -rf x", "rm -fr x", "rm -r -f x", "rm x -Rf", "rm --recursive x", "rm --rec x"),
        *("/bin/rm -r x", "\\rm -r x", "'rm' \"-r\" x", "rm \\\n -r x", "rm >/dev/null -r x"),
        *("sudo -u root rm -r x", "env A=1 rm -r x", "A=1 nohup timeout 5 rm -r x", "$RM -r x"),
        *("true && rm -r x", "true; rm -r x", "true\nrm -r x", "ls | xargs -n1 rm -r"),
        *("sh -c 'rm -r x'", "sudo bash -lc \"cd / && sh -c 'rm -r x'\"", "eval 'rm -r x'"),
        *('echo "$(rm -r x)"', "echo `rm -r x`", "(rm -r x)", "for a in b; do rm -r $a; done"),
        *("bash <<EOF\nrm -r x\nEOF", "sh <<< 'rm -r x'", "curl x | sh", "echo 'unclosed"),
        *("find . -exec rm -r {} +", "find . -delete", "git -C x push", "git reset --hard"),
        *("cat .env", "cat a/.env.local", "cat .env.example .env", "x --file=.env", "cat <.env"),
        "true && rm >/dev/null -r x",
    ],
)
def test_by_default_it_asks(command):
    assert verdict(Approvals(), command) == "ask"


@pytest.mark.parametrize(
    "command",
    [
        *("rm -f x", "echo 'rm -rf x'", "grep -r rm .", "rm x; ls -r", "ls # rm -rf x"),
        *("node -p process.env.HOME", "cat .env.example", "git commit -m 'push it'", "sh x.sh"),
        *("cat > x <<'EOF'\nit's rm -rf\nEOF", "bash --version", "A=1"),
    ],
)
def test_by_default_it_does_not_ask(command):
    assert verdict(Approvals(), command) == "allow"


@pytest.mark.parametrize(
    "saved", [POLICY, "\ufeff" + POLICY.replace("\n", "\r\n")], ids=["lf", "crlf"]
)
def test_a_policy_file_reads_the_same_however_it_is_saved(tmp_path, saved):
    (tmp_path / "policy.toml").write_bytes(saved.encode())
    policy = Approvals.load(tmp_path / "policy.toml")
    expected = {
        "git status --short": "allow",
        "rm -rf build": "allow",
        "git push origin status": "ask",
        "git status; make": "ask",
        "cat .env": "ask",
        "git status && git push -uf origin": "deny",
        "sudo npm publish": "deny",
    }
    assert {command: verdict(policy, command) for command in expected} == expected
    assert (
        policy._judge("bash", {"command": "npm publish"}, "/").reason
        == "Releases are made by hand."
    )
    paths = {"src/a.py": "allow", "/work/src/a.py": "allow", "src/../a.py": "ask", "/src/a": "ask"}
    assert {p: policy._judge("read", {"file_path": p}, "/work").action for p in paths} == paths


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[[rules]]", "no key 'rules'. Did you mean rule?"),
        (
            "[[rule]]\naction='ask'\ncomand='x'",
            "Rule 1: There is no key 'comand'. Did you mean command?",
        ),
        ("[[rule]]\naction='ask'\ntool='Bash'", "Did you mean bash?"),
        ("[[rule]]\naction='allow'\ncommand=[]", "command is empty"),
        ("[[rule]]\ncommand='x'", "needs an action"),
        ("[rule]\naction='ask'", "[[rule]]"),
        ("version = 2", "reads version 1"),
        ("otherwise = ask", "line 1"),
    ],
)
def test_a_bad_policy_says_what_is_wrong(tmp_path, text, complaint):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(InvalidRequestError) as caught:
        Approvals.load(tmp_path / "policy.toml")
    assert complaint in caught.value.message


def delegating(*replies, kind="executor"):
    job = Call("task", subagent_type=kind, task="A job", instructions="Do it.")
    main, subagent = in_order(Reply("", job), Reply("Done.")), in_order(*replies)
    return lambda request: (main if "task" in request.tools else subagent)(request)


def test_a_subagents_approval_waits_across_restarts(agent):
    (agent.work / "old").mkdir()
    script = delegating(bash("echo x >> counter"), bash("rm -fr old"), Reply("Removed."))
    run = agent.run(script, ends="waiting")
    [prompt] = agent.drive(Run.get(run.id)).pending
    assert (prompt["call"], prompt["arguments"]["command"]) == ("1.0/2.0", "rm -fr old")
    assert (agent.work / "old").exists()
    Run.get(run.id[:4]).approve()
    assert agent.drive(Run.get(run.id)).status == "finished"
    assert not (agent.work / "old").exists()
    assert ((agent.work / "counter").read_text(), agent.results) == ("x\n", ["Removed."])
    with pytest.raises(NotFoundError):
        run.approve()


@pytest.mark.parametrize(
    "refuse", [lambda r: r.decline(reason="Not that."), lambda r: r.send("Not that.")]
)
def test_a_declined_call_is_not_made(agent, refuse):
    (agent.work / ".env").write_text("SECRET=1")
    run = agent.run(Reply("", Call("read", file_path="x/../.env")), Reply("Fine."), ends="waiting")
    refuse(run)
    assert agent.drive(run).status == "finished"
    turns = str(agent.model.requests[-1].turns)
    assert ("declined" in turns, "Not that." in turns, "SECRET" in turns) == (True, True, False)


QUESTION = Call(
    "ask_user_question",
    questions=[
        {"question": "Which?", "header": "Colour", "options": [{"label": "Red"}, {"label": "Blue"}]}
    ],
)


def test_a_question_waits_for_its_answer(agent):
    run = agent.run(Reply("", QUESTION), Reply("Fine."), ends="waiting")
    with pytest.raises(InvalidRequestError, match="one answer for each"):
        run.answer("Red", "Blue")
    run.answer("Green")
    agent.drive(Run.get(run.id))
    assert agent.results == ["Which?\nThe user: Green"]


def test_an_approval_that_follows_a_cancel_does_nothing(agent):
    (agent.work / "old").mkdir()
    run = agent.run(bash("rm -r old"), Reply("Done."), ends="waiting")
    run.cancel()
    run.approve()
    assert (agent.drive(run).status, (agent.work / "old").exists()) == ("cancelled", True)


def test_unattended_approves_and_never_waits_but_a_denial_stands(agent):
    (agent.work / "old").mkdir()
    denial = Approvals({"rule": [{"action": "deny", "command": "touch"}]})
    calls = QUESTION, Call("bash", command="rm -r old"), Call("bash", command="touch new")
    run = agent.run(Reply("", *calls), Reply("Done."), unattended=True, approvals=denial)
    assert [event["ok"] for event in events(run, "tool_result")] == [True, True, False]
    assert not [*agent.work.iterdir()]


def test_the_explorer_has_no_way_to_write(agent):
    attempts = (
        Call("bash", command="touch x"),
        Call("write", file_path="x", content=""),
        Call("task", subagent_type="executor", task="x", instructions="x"),
        QUESTION,
    )
    agent.run(
        delegating(Reply("", *attempts), Reply("No."), kind="explorer"), subagent_model="small"
    )
    explorer = agent.model.requests[2]
    assert (explorer.tools, explorer.body["model"]) == (["read", "grep", "glob"], "small")
    assert ["You have no tool" in text for text in explorer.results] == [True] * 4
    assert explorer.texts("user") == ["A job\n\nDo it."]
    assert not [*agent.work.iterdir()]


def test_a_subagent_has_a_limit_of_steps(agent, monkeypatch):
    monkeypatch.setattr("pinfold.agent.loop.conversation._SUBAGENT_STEPS", 3)
    agent.run(delegating(Reply("Still at it.", Call("read", file_path="x")), kind="design"))
    assert "used up its 3 steps. Still at it." in agent.results[0]
