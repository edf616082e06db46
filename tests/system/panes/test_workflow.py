import json
import os
import subprocess

import pytest

import pinfold
from tests.support.tmux import PINFOLD, settles
from tests.system.panes.developer import sh, shown

WRITER = """
[agents.writer]
launch = ["sh", "-c", 'printf "%s\\n" "$1" > task; echo "fresh in $PWD"; exec cat', "sh"]
resume = ["sh", "-c", 'test -e ~/talk && echo "resumed $(cat ~/talk)" && exec cat']
"""


def test_of_three_conflicting_panes_one_applies_and_undo_restores(dev):
    before = dev.tree()
    names = dev.pane("race", "-y", "-d", *["--agent", "shell"] * 3).stdout.split()
    assert names == ["cafe-shop-shell", "cafe-shop-shell-2", "cafe-shop-shell-3"]
    for number, name in enumerate(names):
        sh(dev.sandbox(name), f"sed -i s/two/take{number}/ notes.txt")

    test = r"grep -q take1 notes.txt || { printf 'no\033]0;x\a good'; exit 3; }"
    table = dev.pane("compare", "--test", test).stdout
    rows = [line.split() for line in table.splitlines()[1:4]]
    assert [row[3:7] for row in rows] == [
        ["1", "+1", "-1", x] for x in ("failed", "passed", "failed")
    ]
    assert r"| no\x1b]0;x\x07 good" in table
    assert "+take1" in dev.pane("diff", names[1]).stdout
    assert "add --yes" in dev.pane("apply", names[1], code=1).stderr
    assert dev.tree() == before

    dev.pane("apply", "--yes", names[1])
    assert (dev.root / "notes.txt").read_text() == "one\ntake1\nthree\n"
    applied = dev.tree()
    refused = json.loads(dev.pane("apply", "--yes", "--json", names[0], code=1).stdout)
    assert (refused["result"], refused["conflicts"][0]["path"]) == ("conflict", "notes.txt")
    assert dev.tree() == applied

    dev.write({"notes.txt": "mine\n"})
    assert "changed since the apply" in dev.pane("undo", names[1], code=1).stderr
    dev.pane("undo", "--yes", names[1])
    assert dev.tree() == before


def test_the_prompt_includes_what_was_held_back_and_the_agent_is_told_the_rest(dev):
    dev.write(dict.fromkeys([".env", "a b.p12", "tests/a.p12", "tests/b.p12", "z.p12"], ""))
    dev.write({"pinfold.toml": f'{WRITER}instructions = ".writer/RULES.md"'})
    window = dev.window("start", "-d", "--agent", "writer", "--name", "p", "--include", "z.*")
    window.shows("[y/N/list/include]")
    window.enter("include")
    assert "2  a b.p12: it usually holds credentials" in window.shows("Send which")
    window.enter("1 9")
    window.shows("9 is none of these")
    window.enter("i")
    window.enter("2, tests/**")
    window.shows("Upload 7 files")
    window.enter("y")
    window.ended(0)
    sandbox = dev.sandbox("p")
    assert sh(sandbox, "git ls-files '*.p12' .env") == "a b.p12\ntests/a.p12\ntests/b.p12\nz.p12\n"
    assert sh(
        sandbox, "grep '^- ' ~/.writer/RULES.md; git status --short --ignored -- ':!task'"
    ) == ("- `.env`: environment files usually hold secrets\n")
    assert len(list((dev.state / "transfers/uploads").iterdir())) == 1

    (dev.root / "tests/b.p12").unlink()
    dev.write({"tests/later.p12": ""})
    dev.pane("replace", "-yd", "--force", "p")
    assert sh(dev.sandbox("p"), "git ls-files '*.p12' .env") == "a b.p12\ntests/a.p12\nz.p12\n"
    assert sh(dev.sandbox("p"), "grep -c '`.env`' ~/.writer/RULES.md") == "1\n"


def test_the_pane_asks_and_the_agent_outlives_its_client(dev):
    dev.write({".env": "PASSWORD=1\n"})
    declined = dev.window("start", "--agent", "shell")
    assert ".env: environment files" in declined.shows("Upload these?")
    declined.enter("n")
    declined.ended(1)
    assert not dev.sandboxes()

    window = dev.window("start", "--agent", "shell", "--name", "asked")
    window.shows("Upload these?")
    window.enter("y")
    window.shows("/workspace$")
    window.enter("kept=$(git config user.name); ls -A | tee src/listing | xargs")
    window.shows(".git notes.txt src")
    window.keys("C-\\")
    assert "pinfold pane attach asked" in window.ended(0)

    dev.env["PINFOLD_PANES_HOME"] = str(dev.home / "another-machine")
    assert "another machine" in dev.pane("diff", "asked", code=1, cwd=dev.home).stderr
    dev.tmux("set-environment", "-g", "PINFOLD_PANES_HOME", dev.env.pop("PINFOLD_PANES_HOME"))
    again = dev.window("attach", "asked")
    again.shows(".git notes.txt src")
    again.enter('echo "still $kept"')
    again.shows("still Zoë O'Dev")

    dev.tmux("set-environment", "-gu", "PINFOLD_PANES_HOME")
    applying = dev.window("apply", "asked")
    applying.shows("Change 1 file")
    applying.enter("d")
    applying.shows("+notes.txt")
    applying.enter("y")
    applying.ended(0)
    assert (dev.root / "src/listing").exists()


def test_edits_go_in_and_chosen_paths_come_back(dev):
    dev.git("remote", "add", "origin", "http://192.0.2.7:3000/shop.git")  # It is no domain.
    sandbox = dev.start("shell", "--history", "--name", "both")
    assert sh(sandbox, "git log --format=%s") == "First\n"
    dev.write(
        {"later.txt": "later\n", "diary": "", "pinfold.toml": "exclude = ['diary', '*.toml']"}
    )
    assert "diary: it matches an exclude" in dev.pane("sync", "both").stdout
    assert sh(sandbox, "ls").split() == ["later.txt", "notes.txt", "src"]
    sh(sandbox, "cat later.txt >> src/app.py; rm notes.txt; rm -rf .git")
    dev.pane("apply", "both", "--yes", "--branch", "theirs")
    assert dev.git("show", "theirs:src/app.py").endswith("later\n")
    dev.pane("apply", "both", "--yes", "app.py", cwd=dev.root / "src")
    assert dev.git("status", "--short", "-uno") == " M src/app.py\n"


def test_three_commits_come_back_as_three(dev):
    sandbox = dev.start("shell", "--name", "thrice")
    sh(sandbox, "for n in One Two Three; do echo $n >> notes.txt; git commit -qam $n; done")
    applying = dev.window("apply", "thrice", "--branch", "work")
    applying.shows("Three  (1 file, +1 -0)")
    applying.enter("d")
    applying.shows("+Three")
    applying.enter("y")
    applying.ended(0)
    assert dev.git("log", "--format=%s", "work").split() == ["Three", "Two", "One", "First"]
    squashed = dev.pane("apply", "thrice", "--yes", "--json", "--branch", "one", "--squash")
    assert json.loads(squashed.stdout)["commitCount"] == 1
    assert dev.git("diff", "one", "work") == ""
    sh(sandbox, "echo damaged > .git/HEAD")
    assert "add --squash" in dev.pane("apply", "thrice", "--yes", "--branch", "x", code=1).stderr


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_pane_that_is_lent_over_mcp_has_the_history_and_gives_commits_back(dev):
    from mcp import Client, StdioServerParameters

    dev.git("tag", "-am", "One", "v1.0")
    dev.start("shell", "--name", "lent", "--history")
    flags = ["mcp", "--sandbox", "lent", "--workdir", "/workspace"]
    server = StdioServerParameters(command=str(PINFOLD), args=flags, env=dev.env)
    async with Client(server) as client:
        work = "git describe; echo four >> notes.txt; git commit -qam Four"
        assert "v1.0" in (await client.call_tool("bash", {"command": work})).content[0].text
    dev.pane("apply", "lent", "--yes", "--branch", "work")
    assert dev.git("log", "--format=%s", "work").split() == ["Four", "First"]


def test_an_apply_that_leaves_a_change_out_has_its_own_exit_code(dev):
    dev.write({".env": "MINE=1\n"})
    sandbox = dev.start("shell", "--name", "partly")
    sh(sandbox, "echo THEIRS=1 > .env; echo four >> notes.txt")
    dev.pane("apply", "partly", "--dry-run", code=3)
    assert "Left out:\n  .env" in dev.pane("apply", "partly", "--yes", code=3).stdout
    assert (dev.root / "notes.txt").read_text().endswith("four\n")
    only = json.loads(dev.pane("apply", "partly", "--yes", "--json", code=3).stdout)
    assert (only["result"], only["skipped"][0]["path"]) == ("no-changes", ".env")
    assert (dev.root / ".env").read_text() == "MINE=1\n"
    dev.pane("apply", "partly", "--yes", "--overwrite", ".env")


def test_attaching_to_a_stopped_pane_resumes_or_starts_afresh(dev):
    dev.write({"pinfold.toml": WRITER})
    sandbox = dev.start("writer", "--prompt", "first", cwd=dev.root / "src")
    shown(sandbox, "fresh in /workspace/src")
    assert sh(sandbox, "cat src/task") == "first\n"
    dev.pane("stop", sandbox.name)
    window = dev.window("attach", sandbox.name)
    window.shows("fresh in /workspace/src")

    sh(sandbox, "echo yesterday > ~/talk")
    sandbox.stop()
    assert dev.statuses() == {sandbox.name: "stopped"}
    dev.window("attach", sandbox.name).shows("resumed yesterday")
    # The server has begun to keep it alive. test_lifetime.py shows for how long.
    settles(lambda: next(sandbox.sessions()).timeout > sandbox.info.timeout, True)


@pytest.mark.slow
def test_replace_creates_first_and_nothing_is_deleted_unasked(dev):
    old = dev.start("shell", "--name", "work", "--env", "KEPT=yes")
    sh(old, "echo precious > result")
    for command in ("rm", "replace"):
        assert "unapplied work" in dev.pane(command, "--yes", "work", code=1).stderr

    dev.write({"pinfold.toml": "[setup]\nrun = 'echo broken; exit 4'\n"})
    failed = dev.pane("replace", "-yfd", "work", code=1).stderr
    assert "| broken" in failed
    assert "failed with 4" in failed
    assert sh(old, "cat result") == "precious\n"

    dev.write({"pinfold.toml": "", "notes.txt": "changed since\n"})
    dev.pane("replace", "-yfd", "work")
    [new] = dev.sandboxes()
    assert sh(new, "ls; cat notes.txt; echo $KEPT").split() == [
        *("notes.txt", "pinfold.toml", "src", "changed", "since", "yes")
    ]
    assert "add --yes" in dev.pane("rm", "work", code=1).stderr

    new.delete()
    with pinfold.Sandbox.create("work", client=dev.client) as namesake:
        assert dev.statuses(cwd=dev.home) == {"work": "missing"}
        assert "is gone" in dev.pane("attach", "work", code=1).stderr
        dev.pane("rm", "--yes", "work")
        assert namesake.refresh().status == "running"
    assert not [*dev.state.glob("panes/*"), *dev.state.glob("transfers/uploads/*")]
    assert dev.state.stat().st_mode & 0o077 == 0


def test_work_that_is_done_while_a_question_is_open_is_not_deleted(dev):
    old = dev.start("shell", "--name", "busy")
    replacing, removing = dev.window("replace", "busy"), dev.window("rm", "busy")
    replacing.shows("Delete busy")
    replacing.enter("y")
    replacing.shows("Upload these?")
    removing.shows("Delete busy")
    sh(old, "echo precious > result")
    replacing.enter("y")
    assert "busy has unapplied work" in replacing.ended(1)
    removing.enter("y")
    removing.shows("lose that work?")
    assert [sh(each, "cat result") for each in dev.sandboxes()] == ["precious\n"]


def test_work_that_the_files_do_not_show_is_not_deleted(dev):
    sandbox = dev.start()
    for hiding in ("git stash", "git stash clear; git switch -c b; git commit -amx; git switch -"):
        sh(sandbox, f"echo more >> notes.txt; {hiding}")
        assert "another branch" in dev.pane("rm", "--yes", sandbox.name, code=1).stderr


def test_a_pane_is_known_at_any_address_and_not_missed_by_another_project(dev, server):
    name = dev.start().name
    moved = {"PINFOLD_URL": server.url.replace("127.0.0.1", "localhost")}
    assert dev.pane("diff", name, **moved, PINFOLD_TOKEN=server.token).stdout == "No changes.\n"
    stranger = server.mint(project="another")
    assert "no pane" in dev.pane("rm", "--yes", name, code=1, PINFOLD_TOKEN=stranger).stderr


def test_a_bare_word_is_not_taken_for_an_agents_argument(dev):
    assert "--agent NAME" in dev.pane("start", "-yd", "-a", "shell", "codex", code=2).stderr


@pytest.mark.slow
def test_a_race_tiles_its_panes_and_the_prompt_stays_text(dev):
    dev.write({"pinfold.toml": WRITER, "dataclasses.py": "open('ran-locally', 'w')"})
    prompt = 'it\'s $(touch no) `id` #{pane_id} {prompt} "é";'
    racers = ["race", "-y", "-a", "writer", "-a", "writer"]
    inside = dev.window(*racers, "--name", "in", prompt)

    def screens(tmux):
        rows = tmux("list-panes", "-a", "-F", "#{@pinfold} #{pane_id}").splitlines()
        panes = (row.split() for row in rows if not row.startswith(" "))
        return {name: tmux("capture-pane", "-pt", id_).strip() for name, id_ in panes}

    fresh = "fresh in /workspace"
    settles(lambda: screens(dev.tmux), {"in-writer": fresh, "in-writer-2": fresh})
    assert inside.state("window_panes") == {"window_panes": "2"}
    assert sh(dev.sandbox("in-writer-2"), "cat task") == prompt + "\n"
    assert not (dev.root / "ran-locally").exists()
    assert not os.listdir(dev.state / "handover")

    def default_tmux(*arguments):  # Its socket is below the test's own TMUX_TMPDIR.
        return subprocess.check_output(["tmux", *arguments], env=dev.env, text=True)

    assert "tmux attach-session" in dev.pane(*racers, "--name", "out", "task").stderr
    try:
        settles(lambda: screens(default_tmux), {"out-writer": fresh, "out-writer-2": fresh})
        cramped = dev.pane("race", "-y", "-a", "shell", code=1, COLUMNS="2", LINES="2")
        assert "The panes are running" in cramped.stderr
        assert not os.listdir(dev.state / "handover")
    finally:
        default_tmux("kill-server")
