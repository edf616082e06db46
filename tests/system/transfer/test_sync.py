import shutil

import pytest

from pinfold import ConflictError
from pinfold.workspace.missing_files import MAX_BYTES, NOTE
from tests.support.projects import LINES, as_it_travels, git, repository, write


def test_both_sides_keep_their_edits(start, root):
    pane = start({"a": LINES, "gone": "x", "run": "y", "dir/a": "z"})
    assert pane.sync().result == "no-changes"
    pane.sh("sed -i '2s/.*/agent/' a; echo >theirs")
    write(root, {"a": LINES + "me\n", "new/b": b"\0"})
    (root / "gone").unlink()
    (root / "run").chmod(0o755)
    (root / "dir").rename(root / "other")
    (root / "dir").symlink_to("other")
    before = pane.files()
    assert pane.sync(dry_run=True).result == "applied"
    assert pane.files() == before
    assert pane.sync().merged == ("a",)
    assert pane.sh("sed -n '2p;$p' a") == "agent\nme\n"
    assert pane.apply().paths == ("a", "theirs")
    assert pane.files() == as_it_travels(root)


def test_a_conflict_sends_nothing_unless_markers_are_asked_for(start, root):
    pane = start({"a": "1\n"})
    pane.sh("echo agent >a")
    write(root, {"a": "me\n", "b": ""})
    assert pane.sync().result == "conflict"
    assert pane.files() == {"a": (False, b"agent\n")}
    assert pane.sync(markers=True).paths == ("a", "b")
    assert pane.sh("cat a") == "<<<<<<< local\nme\n=======\nagent\n>>>>>>> sandbox\n"


def test_a_file_that_the_sandbox_ignores_is_not_overwritten(start, root):
    pane = start({"a": ""})
    pane.sh("echo notes >.gitignore; echo agent >notes")
    write(root, {"notes": "me"})
    assert pane.sync().result == "conflict"
    assert pane.sh("cat notes") == "agent\n"


def test_new_secrets_stay_here(start, root):
    pane = start({"a": "1"})
    write(root, {"a": "ghp_" + "aB3" * 12, ".env": "A=1", "b": ""})
    outcome = pane.sync()
    assert [note.path for note in outcome.skipped] == [".env", "a"]
    assert pane.files() == {"a": (False, b"1"), "b": (False, b"")}


def test_a_pattern_takes_in_no_later_secret(start, root):
    token = "ghp_" + "aB3" * 12
    repository(root, {".gitignore": "*.log\n", "t/key": token, "t/a": "1", ".npmrc": "fund=false"})
    write(root, {"t/a.log": "1", "t/b.log": "1"})
    pane = start(include=["t/**"])
    write(root, dict.fromkeys(["t/a", "t/a.log", "t/new"], token))
    write(root, {"t/key": f"{token}\n", "t/b.log": "2", ".npmrc": "_password=sunshine"})
    outcome = pane.sync()
    assert outcome.paths == ("t/b.log", "t/key")
    assert [note.path for note in outcome.skipped] == [".npmrc", "t/a", "t/a.log", "t/new"]


def test_a_tracked_file_with_a_common_name_goes_both_ways(start, root):
    pane = start({"locales/en/auth.json": "{}\n", "t/node_modules/a.js": "1\n"})
    pane.sh("echo '[]' | tee locales/en/auth.json t/node_modules/a.js")
    assert not pane.changes().files[0].flags
    assert len(pane.apply().paths) == 2
    write(root, {"locales/en/auth.json": "{ }\n"})
    assert pane.sync().paths == ("locales/en/auth.json",)
    assert pane.files() == as_it_travels(root)


def test_a_rename_cannot_carry_a_password_out_from_under_the_close_search(start, root):
    pane = start({".npmrc": LINES})
    write(root, {".npmrc": f"{LINES}_password=sunshine\n"})
    pane.sh("mv .npmrc plain")
    assert pane.apply().result == "conflict"
    assert not (root / "plain").exists()


def test_the_note_of_what_is_held_back_follows_a_sync_and_names_nothing_excluded(start, root):
    token = "ghp_" + "aB3" * 12
    pane = start({"a": "1", "b": token, "hr/layoffs.env": "", "x\ny.p12": ""}, excludes=["hr/"])
    assert pane.sh(f"cat {NOTE}").splitlines()[3:] == [
        "- What matches `hr/`: the developer excluded it",
        "- `b`: it holds what looks like a GitHub token",
        "- `x\\ny.p12`: it usually holds credentials",
    ]
    assert (pane.sh("git status --short --ignored"), bool(pane.changes())) == ("", False)
    write(root, {"a": token, "b": "clean"})
    pane.sync(dry_run=True)
    assert "`b`" in pane.sh(f"cat {NOTE}")
    pane.sync()
    note = pane.sh(f"cat {NOTE}")
    assert ("`a`" in note, "`b`" in note) == (True, False)
    pane.sh("rm -rf .git")
    write(root, {"b": "later"})
    assert pane.sync().paths == ("b",)


def test_a_long_note_is_cut_to_what_a_prompt_takes(start):
    pane = start({"\u00e9" * 50 + f"{number}.p12": "" for number in range(300)})
    note = pane.sh(f"cat {NOTE}")
    assert len(note.encode()) <= MAX_BYTES
    assert note.endswith(f"- And {300 - note.count('.p12')} more.\n")


def test_an_edit_at_the_last_moment_is_not_lost(start, root):
    pane = start({"a": LINES, "b": "1"})
    write(root, {"a": LINES + "me\n", "b": "2"})

    def agent_edits(step, done, total):
        if (step, done) == ("send", 0):
            pane.sh("sed -i '2s/.*/agent/' a")

    with pytest.raises(ConflictError, match="Sync again"):
        pane.sync(progress=agent_edits)
    assert pane.sh("cat b") == "1"
    assert pane.sync().merged == ("a",)


def test_a_sandbox_cannot_quietly_widen_what_is_sent(start, root):
    pane = start({".gitignore": "local.yml\n"})
    pane.sh("rm .gitignore; echo default >local.yml")
    assert pane.changes().files[0].flags == ("it decides which local files a sync sends",)
    pane.apply(paths=["local.yml"])
    write(root, {"local.yml": "private"})
    assert pane.sync().result == "no-changes"
    write(root, {":x/local.yml": "private", "new": ""})
    assert pane.apply().paths == (".gitignore",)
    outcome = pane.sync()
    assert [note.path for note in outcome.skipped] == [":x/local.yml", "local.yml"]
    assert (outcome.paths, pane.sh("cat local.yml")) == (("new",), "default\n")
    git(root, "add", "local.yml")
    assert pane.sync().paths == ("local.yml",)


def test_an_edit_that_could_not_be_sent_is_not_reverted_later(start, root):
    pane = start({"a": "old"})
    pane.sh("chmod 0 a")
    write(root, {"a": "mine"})
    assert [note.path for note in pane.sync().skipped] == ["a"]
    pane.sh("chmod 644 a")
    assert pane.apply().result == "no-changes"
    assert pane.sync().paths == ("a",)


@pytest.mark.parametrize(("theirs", "mine"), [("out/notes.log", "out"), ("a.log", "a.log/file")])
def test_an_ignored_file_is_not_lost_where_a_file_and_a_directory_trade_places(
    start, root, theirs, mine
):
    pane = start({"out/tracked": ""})
    pane.sh(f"echo '*.log' >.gitignore; echo agent >{theirs}")
    shutil.rmtree(root / "out")
    write(root, {mine: "me"})
    outcome = pane.sync()
    assert (outcome.result, [note.path for note in outcome.conflicts]) == ("conflict", [theirs])
    assert pane.sh(f"cat {theirs}; rm {theirs}") == "agent\n"
    assert pane.sync().result == "applied"
