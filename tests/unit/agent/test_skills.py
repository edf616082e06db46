"""Skills and AGENTS.md."""

import subprocess

import pytest

from pinfold.agent.prompts import skills
from pinfold.workspace import WorkspaceState
from tests.support.agent_scenario import bash, events
from tests.support.models import Call, Reply

REVIEW = """---
name: review
description: >
  Reviews a change,
  line by line.
allowed-tools:
  - Read
  - Bash(echo:*)
  - Bash(rm -rf *)
---
Review $ARGUMENTS.
Be kind.
"""
LOAD = Reply("", Call("skill", skill="review", args=r"$& \1"))


def put(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_bytes(text.encode())


def plain(name, more=""):
    return f"---\ndescription: About {name}.\n{more}---\nThe body of {name}."


def test_they_read_the_same_however_they_are_saved(agent):
    seen = []
    for save in (str, lambda text: "\ufeff" + text.replace("\n", "\r\n")):
        put(agent.work, ".claude/skills/r/SKILL.md", save(REVIEW))
        put(agent.work, "AGENTS.md", save("Use tabs.\nAlways.\n"))
        agent.run(LOAD, Reply("Done."))
        seen.append((agent.model.requests[-1].system, agent.results))
    assert seen[0] == seen[1]
    system, [loaded] = seen[0]
    assert "\nUse tabs.\nAlways." in system
    assert "- review: Reviews a change, line by line." in system
    assert "Be kind" not in system
    assert loaded.endswith("Review $& \\1.\nBe kind.")


def test_characters_lost_to_another_encoding_are_mentioned(agent):
    (agent.work / "AGENTS.md").write_bytes("Ask José first.".encode("cp1252"))
    put(agent.work, ".agents/skills/a/SKILL.md", plain("\ufffd"))
    [notice] = events(agent.run(Reply("Done.")), "notice")
    assert "AGENTS.md are lost: it is not UTF-8" in notice["text"]
    assert "Ask Jos" in agent.model.requests[0].system


@pytest.mark.parametrize(
    ("value", "meant"),
    [
        ("Use when: it fails", "Use when: it fails"),
        ("|\n  One\n  two", "One two"),
        ("One\n  two", "One two"),
        ('"One\n  two"', "One two"),
        ("no", "no"),
    ],
)
def test_descriptions_as_people_write_them(value, meant):
    assert skills.parse(f"---\ndescription: {value}\nname: x\n---\nBody", "/d").description == meant


def test_where_they_are_found_and_who_may_call_them(agent, tmp_path):
    subprocess.run(["git", "init", "-q", agent.work], check=True)
    put(agent.work, "AGENTS.md", "From the root.")
    put(agent.work, "app/AGENTS.md", "From the app.")
    put(agent.work, ".claude/skills/a/SKILL.md", plain("the first"))
    put(agent.work, ".agents/skills/a/SKILL.md", plain("the second"))
    put(agent.work, ".agents/skills/broken/SKILL.md", "No front matter.")
    put(
        agent.work,
        ".agents/skills/ship/SKILL.md",
        plain("shipping", "disable-model-invocation: yes\n"),
    )
    put(tmp_path, "home/.agents/skills/mine/SKILL.md", plain("mine", "user-invocable: false\n"))
    state = WorkspaceState("local", directory=str(agent.work / "app"))
    run = agent.run(
        Reply("", Call("skill", skill="ship")), Reply("Done."), state=state, task="/mine"
    )
    system = agent.model.requests[0].system
    assert system.index("From the root.") < system.index("From the app.")
    assert system.endswith("- a: About the first.\n- mine: About mine.")
    assert "The body" not in str(agent.model.requests[-1].turns)
    assert "broken/SKILL.md is left out" in events(run, "notice")[0]["text"]
    run.send("/ship to staging")
    agent.drive(run)
    assert agent.model.requests[-1].turns[-1][1].endswith("shipping.\n\nArguments: to staging")


def test_allowed_tools_restrict_and_approve_nothing(agent):
    put(agent.work, ".claude/skills/r/SKILL.md", REVIEW)
    calls = (
        Call("bash", command="echo fine"),
        Call("bash", command="echo a && touch x"),
        Call("write", file_path="x", content=""),
    )
    run = agent.run(
        LOAD,
        Reply("", *calls),
        bash("rm -rf .claude"),
        bash("touch y"),
        Reply("Done."),
        ends="waiting",
    )
    assert [event["ok"] for event in events(run, "tool_result")] == [True, True, False, False]
    run.send("Leave that.")
    agent.drive(run)
    assert sorted(path.name for path in agent.work.iterdir()) == [".claude", "y"]
