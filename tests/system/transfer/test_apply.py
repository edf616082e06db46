import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import ConflictError, InvalidRequestError, Sandbox
from pinfold.workspace.transfer import render_outcome, render_summary
from tests.support.projects import (
    LINES,
    Pane,
    as_it_travels,
    exactly,
    git,
    repository,
    write,
)
from tests.support.server import eventually


def test_changes_are_described_applied_and_undone(start, root):
    names = ("edit", "deep/er/gone", "moved", "mode", "to-dir", "to-file/a", "to-link")
    pane = start({name: LINES.replace("line", name) for name in names} | {".gitignore": "*.o\n"})
    (root / "edit").chmod(0o600)
    (root / "deep").chmod(0o710)
    before = exactly(root)
    pane.sh(
        r"""printf 'new\r\n' >>edit; rm -r deep to-*; mv moved né; chmod +x mode; echo >built.o
        mkdir to-dir; echo 1 >to-dir/a; echo 2 >to-file; ln -s edit to-link; printf '\0\1' >bin"""
    )
    changes = pane.changes()
    summary, diff = render_summary(changes), list(pane.link.diff(changes))
    for text in ("moved -> né", "bin  (binary)", "file -> executable", "file -> symlink"):
        assert text in summary
    assert diff[diff.index("modified edit  (+1 -0)") + 5] == "+new\\r"
    assert pane.link.apply(changes, dry_run=True).result == "applied"
    assert exactly(root) == before
    assert pane.link.apply(changes).result == "applied"
    pane.sh("rm built.o")
    assert as_it_travels(root) == pane.files()
    assert stat.S_IMODE((root / "edit").stat().st_mode) == 0o600
    assert not (root / "deep").exists()
    assert pane.link.apply(changes).result == "already-applied"
    assert pane.apply().result == "no-changes"
    assert pane.link.undo().result == "applied"
    assert exactly(root) == before
    assert pane.changes() == changes
    assert pane.link.undo().result == "no-changes"


def test_merging_needs_neither_repository(start, root):
    pane = start({"a": LINES, "b": LINES.upper()})
    pane.sh("sed -i 's/line 2$/agent/' a; mv b c; rm -rf .git /var/tmp/pinfold-*")
    shutil.rmtree(root / ".git")
    write(root, {"a": LINES.replace("line 19", "me"), "b": LINES.upper() + "me\n"})
    assert pane.apply().merged == ("a", "c")
    assert (root / "a").read_text() == LINES.replace("line 19", "me").replace("line 2\n", "agent\n")
    assert (root / "c").read_text() == LINES.upper() + "me\n"
    assert not (root / "b").exists()


def test_conflicts_change_nothing_unless_markers_or_overwrite_are_asked_for(start, root):
    pane = start({"text": "1\n", "binary": b"\0", "gone": "x\n"})
    pane.sh(r"echo agent >text; printf '\0a' >binary; rm gone; echo >fine")
    write(root, {"text": "me\n", "binary": b"\0m", "gone": "me\n"})
    before = exactly(root)
    for markers in (False, True):
        outcome = pane.apply(markers=markers)
        assert outcome.result == "conflict"
        assert [note.path for note in outcome.conflicts] == ["binary", "gone", "text"]
        assert exactly(root) == before
    outcome = pane.apply(markers=True, overwrite=["binary", "gone"])
    assert "Resolve the markers in:\n  text" in render_outcome(outcome)
    assert (root / "text").read_text() == "<<<<<<< local\nme\n=======\nagent\n>>>>>>> sandbox\n"
    pane.link.undo()
    assert exactly(root) == before


def test_chosen_paths_leave_the_rest_for_later(start, root):
    pane = start({"docs/a": "1", "docs-site/a": "2", "same": "3"})
    pane.sh("echo >>docs/a; echo >>docs-site/a; printf 4 >same")
    write(root, {"same": "4"})
    assert pane.apply(paths=["docs/"]).paths == ("docs/a",)
    assert pane.apply(paths=["same"]).result == "already-applied"
    assert [change.path for change in pane.changes().files] == ["docs-site/a"]
    with pytest.raises(InvalidRequestError, match="no change at 'typo'"):
        pane.apply(paths=["typo"])
    pane.sh("printf 1 >docs/a")
    assert pane.apply().paths == ("docs-site/a", "docs/a")


def test_what_was_previewed_is_applied_while_the_agent_works(start, root):
    pane = start({"a": "1"})
    pane.sh("echo staged >a; git add a; touch .git/index.lock")
    fingerprint = "find .git -type f | sort | xargs sha1sum"
    repository_before, previewed = pane.sh(fingerprint), pane.changes()
    pane.sh("echo later >a")
    pane.link.apply(previewed)
    assert (root / "a").read_text() == "staged\n"
    pane.apply()
    with pytest.raises(ConflictError, match="Fetch them again"):
        pane.link.apply(previewed)
    assert pane.sh(fingerprint) == repository_before


def test_files_in_new_repositories_and_tracked_ignored_ones_come_back(start):
    pane = start({".gitignore": "*.log\n", "kept.log": "1"})
    pane.sh("echo >>kept.log; git init -q a; git init -q a/b; touch a/1 a/b/2 a/b/3.log")
    assert pane.apply().paths == ("a/1", "a/b/2", "kept.log")


def test_undo_asks_only_if_files_changed_since(start, root):
    pane = start({"a": "0", "b": "0"})
    before = exactly(root)
    for content in "12":
        pane.sh(f"echo {content} >a")
        pane.apply()
    write(root, {"a": "mine"})
    assert [note.path for note in pane.link.undo().conflicts] == ["a"]
    assert (root / "a").read_text() == "mine"
    assert pane.link.undo(force=True).result == pane.link.undo().result == "applied"
    assert exactly(root) == before


def test_two_sandboxes_apply_at_once(start, root):
    panes = [start({"a": LINES}), start()]
    for pane, line in zip(panes, (3, 17), strict=True):
        pane.sh(f"sed -i '{line}s/.*/agent/' a; for n in $(seq 20); do echo $n >{line}-$n; done")
    fetched = [pane.changes() for pane in panes]
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda pane, each: pane.link.apply(each), panes, fetched))
    assert [outcome.result for outcome in outcomes] == ["applied", "applied"]
    assert (root / "a").read_text().count("agent") == 2


def test_changes_on_a_branch_are_stored_under_the_digest_that_every_version_knows(start, state):
    pane = start({"gone": "x"})
    pane.sh("rm gone; echo 2 >é")
    pane.link.apply_to_branch(pane.changes(), "work")
    [record] = state.glob("links/*.json")
    assert json.loads(record.read_bytes())["branched"] == (
        "e919b367567655225496ac59616d0d28c8be013872db3cf91d06ccf5bdf7eaf7"
    )


def test_a_branch_gets_the_work_and_nothing_else_moves(start, root):
    files = {"a": "1\n", "gone": "x", ".env": "A=1", ".gitattributes": "*.bat text eol=crlf\n"}
    repository(root, files | {"run.bat": "1\r\n"})
    write(root, {"draft": "uncommitted\n"})
    pane = start()
    pane.sh(r"""echo 2 >a; rm gone; printf '2\r\n' >>run.bat; echo >'é "x'; echo >.env""")
    before, index = exactly(root), (root / ".git/index").read_bytes()
    outcome = pane.link.apply_to_branch(pane.changes(["a", "gone"]), "agent/work")
    assert (exactly(root), (root / ".git/index").read_bytes()) == (before, index)
    assert git(root, "for-each-ref", "--format=%(refname:short)") == "agent/work\nmain\n"
    assert git(root, "diff", "--name-status", "main", "agent/work~") == "A\tdraft\n"
    assert git(root, "show", "--format=", "--name-status", outcome.commit) == "M\ta\nD\tgone\n"
    assert pane.link.apply_to_branch(pane.changes(), "all").skipped[0].path == ".env"
    assert git(root, "show", "all:run.bat", "all:.env", 'all:é "x') == "1\n2\nA=1\n"
    assert pane.link.has_unapplied(pane.sandbox)
    pane.sh("rm .env")
    pane.link.apply_to_branch(pane.changes(), "whole")
    assert not pane.link.has_unapplied(pane.sandbox)
    with pytest.raises(ConflictError, match="exists"):
        pane.link.apply_to_branch(pane.changes(), "main")
    with pytest.raises(InvalidRequestError, match="name of a branch"):
        pane.link.apply_to_branch(pane.changes(), "a..b")
    git(root, "fsck", "--no-dangling")


def test_a_subdirectory_goes_to_its_place_on_a_branch(sandbox, state, root):
    repository(root, {"top": "1", "sub/a": "1"})
    pane = Pane.start(sandbox, state, root / "sub")
    pane.sh("echo >>a")
    pane.link.apply_to_branch(pane.changes(), "work")
    assert git(root, "log", "--format=", "--name-status", "main..work") == "M\tsub/a\n"


def test_a_branch_takes_no_quirk_of_the_checkout_for_an_edit(start, root):
    write(root, {"in/run": "1\n"})
    (root / "in/run").chmod(0o755)
    repository(root, {"in/dos": "1\r\n", "out/a": ""})
    git(root, "sparse-checkout", "set", "in")
    git(root, "config", "core.fileMode", "false")
    git(root, "config", "core.autocrlf", "true")
    (root / "in/run").chmod(0o644)
    pane = start()
    pane.sh(r"printf '2\r\n' | tee -a in/dos >>in/run")
    pane.link.apply_to_branch(pane.changes(), "work")
    changed = git(root, "log", "--format=", "--numstat", "--summary", "main..work")
    assert changed == "1\t0\tin/dos\n1\t0\tin/run\n"


def test_a_stop_in_the_middle_of_reading_the_changes_loses_none(transfer_client, state, root):
    with Sandbox.create(client=transfer_client) as sandbox:
        pane = Pane.start(sandbox, state, repository(root, {"a": "old\n"}))
        pane.sh("echo new > a")
        slow_once = '#!/bin/sh\nmkdir /tmp/asked 2>/dev/null && sleep 60\nexec /usr/bin/git "$@"\n'
        sandbox.files.write("/usr/local/bin/git", slow_once, mode=0o755, sudo=True)
        with ThreadPoolExecutor() as pool:
            applying = pool.submit(pane.apply)
            eventually(lambda: sandbox.files.exists("/tmp/asked"))
            Sandbox.get(sandbox.name, client=transfer_client).stop()
            assert applying.result().result == "applied"
    assert (root / "a").read_text() == "new\n"
