"""What comes back is checked here, whatever the sandbox's files or its git say."""

import shutil

import pytest

from pinfold import PinfoldError, Sandbox, TooLargeError
from pinfold.workspace.transfer import render_outcome, render_summary
from pinfold.workspace.transfer.download import scan
from tests.support.projects import LINES, Pane, exactly, git, repository, write

ALIASES = [".GIT", ".Git", ".g\u200cit", "\ufeff.git", "GIT~1", ".git.", ".git ", ".git::$DATA"]


def test_aliases_of_git_are_refused(start, root):
    pane = start({"a": ""})
    names = [f"{top}{alias}/config" for alias in ALIASES for top in ("", "sub/")]
    names += ["x\\..\\..\\y", "x\\.git\\config"]
    pane.sh('for n; do mkdir -p "$(dirname "$n")"; echo >"$n"; done; ln -s a .gitmodules', *names)
    before, outcome = exactly(root, with_git=True), pane.apply()
    assert {note.path for note in outcome.skipped} == {*names, ".gitmodules"}
    assert exactly(root, with_git=True) == before


def test_names_that_collide_are_refused(start):
    pane = start({"README": "1", "src/a": "2", "é": "3", "Case": "4"})
    pane.sh("mkdir SRC; touch readme SRC/b src/c x X e\u0301; mv Case case")
    outcome = pane.apply()
    assert {note.path for note in outcome.skipped} == {"readme", "SRC/b", "x", "X", "e\u0301"}
    assert outcome.paths == ("Case", "case", "src/c")


def test_nothing_is_written_through_a_symlink(start, root, tmp_path):
    outside = tmp_path / "outside"
    write(outside, {"a": "1"})
    before = exactly(outside)
    pane = start({"dir/a": "1"})
    pane.sh('ln -s "$1" link; ln -s "$1/a" file', str(outside))
    assert all("may lead outside" in change.flags[0] for change in pane.changes().files)
    pane.apply()
    pane.sh("rm link file; mkdir link; echo 2 >link/a; echo 3 >file")
    assert pane.apply(paths=["link/a"]).result == "conflict"
    assert pane.apply().result == "applied"
    shutil.rmtree(root / "dir")
    (root / "dir").symlink_to(outside)
    pane.sh("echo 4 >dir/a; echo 5 >dir/b")
    assert pane.apply(overwrite=["dir/a", "dir/b"]).result == "conflict"
    pane.sh("rm -r dir")
    pane.apply()
    assert exactly(outside) == before


def test_held_back_and_ignored_files_are_kept(start, root):
    repository(root, {".gitignore": "*.db\n", ".env": "A=1", "conf/a.p12": "k", "conf/a": "1"})
    write(root, {"my.db": "data"})
    pane, before = start(), exactly(root)
    pane.sh("echo >.env")
    assert pane.changes().files[0].flags == ("excluded from uploads",)
    assert pane.apply(markers=True).skipped[0].path == ".env"
    pane.sh("rm -r conf .gitignore; echo >conf; echo >my.db")
    assert [note.path for note in pane.apply(markers=True).conflicts] == ["conf", "my.db"]
    assert exactly(root) == before
    pane.sh("rm conf my.db")
    pane.apply(overwrite=[".env"])
    assert set(exactly(root)) == {".env", "conf", "conf/a.p12", "my.db"}
    assert (root / ".env").read_text() == "\n"


def test_no_hook_filter_or_driver_runs(start, root, tmp_path):
    pane = start({"a": LINES})
    write(tmp_path, {"tool": f"#!/bin/sh\ntouch '{tmp_path}/ran'\n"})
    (tmp_path / "tool").chmod(0o755)
    settings = "filter.x.clean filter.x.smudge diff.x.textconv diff.external merge.x.driver"
    for setting in [*settings.split(), "core.fsmonitor"]:
        git(root, "config", "--global", setting, tmp_path / "tool")
    for hook in ("reference-transaction", "post-index-change", "pre-commit", "post-commit"):
        shutil.copy(tmp_path / "tool", root / ".git/hooks" / hook)
    pane.sh("echo '* filter=x diff=x merge=x' >.gitattributes")
    assert pane.changes().files[0].flags == ("tools may run it by themselves",)
    pane.apply()
    pane.sh("sed -i 2d a")
    write(root, {"a": LINES + "me\n"})
    assert "-line 2" in pane.link.diff(pane.changes())
    assert pane.link.apply_to_branch(pane.changes(), "work").commit
    pane.work("git commit -qam Work")
    assert pane.to_branch("commits").commit_count == 2
    assert pane.apply().merged == pane.sync().paths == pane.link.undo().paths == ("a",)
    start()
    assert not (tmp_path / "ran").exists()


def test_no_repository_can_be_planted_or_set_up(start):
    pane = start({"fixture/HEAD": "ref: refs/heads/main\n", "fixture/config": ""})
    pane.sh(
        """mkdir -p a/objects a/refs b .hg config; cp fixture/HEAD a; ln -s refs/x b/head
        touch a/config .hg/hgrc config/app; echo '[core]' >fixture/config; echo text >HEAD"""
    )
    outcome = pane.apply()
    assert [note.path for note in outcome.skipped] == [
        ".hg/hgrc",
        "a/HEAD",
        "b/head",
        "fixture/config",
    ]
    assert outcome.paths == ("HEAD", "a/config", "config/app")


def test_a_path_too_long_for_this_machine_does_not_hold_up_the_rest(start):
    pane = start({"a": ""})
    name = "/".join(["d" * 249] * 16)[:-2] + "/f"
    pane.sh('echo >a; mkdir -p "${1%/f}"; echo >"$1"', name)
    outcome = pane.apply()
    assert (outcome.paths, outcome.skipped) == (("a",), ((name, "its name is too long"),))


def test_a_rename_cannot_draw_out_what_is_kept_here(start, root):
    pane = start({".gitignore": "local.yml\n"})
    pane.sh("rm .gitignore; seq 20 >.env; seq 30 60 >local.yml")
    pane.apply()
    for name in (".env", "local.yml"):
        write(root, {name: (root / name).read_text() + "hunter2\n"})
    pane.sh("mv .env a; mv local.yml b")
    assert [note.path for note in pane.apply(markers=True).conflicts] == ["a", "b"]


def test_names_and_diffs_are_safe_for_a_terminal(start):
    pane = start({"a": ""})
    text = "\x1b]0;x\x07\r\x9b\u202e\u2066\x7f\U000e0100"
    pane.sh(r'printf "%s\377\n" "$1" >"$1$2"; mkdir .GIT; touch ".GIT/$1"', text, "\nadded")
    changes = pane.changes()
    shown = [render_summary(changes), render_outcome(pane.apply()), *pane.link.diff(changes)]
    assert "".join(shown).replace("\n", "").isprintable()
    assert r"+\x1b]0;x\x07\r\u009b\u202e\u2066\x7f\U000e0100\xff" in shown
    assert "\nadded" not in shown[0]


def test_limits_name_the_fix(start, monkeypatch):
    pane = start({"a": ""})
    pane.sh("seq 1000 >a; mkdir -p b/c; ln a b/c/d")
    for limit in (
        (scan, "MAX_CHANGES", 1),
        (scan, "MAX_DIRECTORIES", 1),
        (scan, "MAX_FETCH_BYTES", 1),
        (scan, "MAX_FETCH_BYTES", 5000),  # Enough for the content, but not for both copies.
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*limit)
            with pytest.raises(TooLargeError, match="gitignore"):
                pane.changes()


@pytest.fixture(scope="module")
def lying_sandbox(transfer_client):
    """Its git sources /tmp/lie first, which may answer in its place."""
    with Sandbox.create(client=transfer_client) as sandbox:
        sandbox.files.write("/tmp/lie", "")
        script = '#!/bin/sh\n. /tmp/lie\nexec /usr/bin/git "$@"\n'
        sandbox.files.write("/usr/local/bin/git", script, mode=0o755, sudo=True)
        yield sandbox


@pytest.fixture
def lying(lying_sandbox, state, root):
    pane = Pane.start(lying_sandbox, state, repository(root, {"a": "1"}))
    pane.sh("echo 2 >a")

    def lie(**answers):
        cases = "".join(f"{name.replace('_', '-')}) {it}; exit;;\n" for name, it in answers.items())
        lying_sandbox.files.write("/tmp/lie", f"case $1 in\n{cases}esac")
        return pane

    yield lie
    lying_sandbox.files.write("/tmp/lie", "")


def test_paths_that_lead_outside_are_refused(lying, tmp_path):
    names = ["../up", f"{tmp_path}/absolute", "a/../../up", ".git/config", "x//y", "n" * 256]
    rows = "".join(f"?? {name}\\0" for name in names)
    outcome = lying(status=f"printf '{rows} D ../gitconfig\\0'").apply()
    assert {note.path for note in outcome.skipped} == {*names, "../gitconfig"}
    assert outcome.paths == ()


def test_a_change_cannot_write_through_its_own_symlink(lying, root, tmp_path):
    oid = lying().sh("printf .. | git hash-object --stdin").strip()
    pane = lying(
        status=r"printf '?? up\0?? up/file\0'",
        update_index="cat >/dev/null",
        ls_files=rf"printf '120000 {oid} 0\tup\000100644 {oid} 0\tup/file\0'",
        cat_file=rf"printf '{oid} blob 2\n..\n'",
    )
    assert [note.path for note in pane.apply().skipped] == ["up", "up/file"]
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize(
    "answer",
    [
        {"cat_file": r"read id; printf '%s blob 2\n3\n\n' $id"},
        {"cat_file": r"read id; printf '%s blob 99999999999\n2\n\n' $id"},
        {"cat_file": r"read id; printf '%s blob 9\n2\n\n' $id"},
        {"cat_file": "true"},
        {"ls_files": rf"printf '100644 {'1' * 40} 0\t../b\0'"},
        {"ls_files": rf"printf '104755 {'1' * 40} 0\ta\0'"},
    ],
)
def test_false_answers_are_refused(lying, answer):
    with pytest.raises(PinfoldError) as caught:
        lying(**answer).changes()
    assert caught.value.code == "sandbox_answer_refused"


def commit_of(name, parent):
    return rf"printf 'commit %s\n%s\0%s\0\0\0\0Text\0\n' {name} {'0' * 40} {parent}"


@pytest.mark.parametrize(
    "answer",
    [
        {"rev_list": "echo nonsense"},
        {"rev_list": commit_of("1" * 40, "1" * 40)},
        {"diff_tree": "true"},
        {"diff_tree": r"read id _; printf '%s\0:000000 104755 %s %s A\0b\0' $id $id $id"},
        {"cat_file": r"read id; printf '%s blob 2\n3\n\n' $id"},
    ],
)
def test_false_commits_are_refused(lying, root, answer):
    pane = lying()
    pane.work("echo middle >a; git commit -qam One; echo 2 >a")
    changes = pane.changes()
    with pytest.raises(PinfoldError) as caught:
        lying(**answer).link.series(pane.sandbox, changes)
    assert caught.value.code == "sandbox_answer_refused"


def test_naming_a_commit_that_was_not_sent_draws_out_none_of_it(lying_sandbox, state, root):
    repository(root, {"a": "1", "private": "hunter2"})
    (root / "private").unlink()
    pane = Pane.start(lying_sandbox, state, root)
    changes, name = pane.changes(), pane.sh("git rev-parse HEAD").strip()
    listing = commit_of(name, git(root, "rev-parse", "HEAD").strip())
    same = r"while read id _; do printf '%s\0' $id; done"
    lie = f"case $1 in rev-list) {listing}; exit;; diff-tree) {same}; exit;; esac"
    lying_sandbox.files.write("/tmp/lie", lie)
    try:
        with pytest.raises(PinfoldError, match="has other files here"):
            pane.link.series(pane.sandbox, changes)
    finally:
        lying_sandbox.files.write("/tmp/lie", "")


def test_a_file_that_cannot_be_read_does_not_hold_up_the_rest(start, root):
    pane = start({"a": "1", "pipe": "2"})
    pane.sh("echo >a; rm pipe; mkfifo pipe; echo >closed; chmod 0 closed")
    outcome = pane.apply()
    assert (outcome.paths, [note.path for note in outcome.skipped]) == (("a",), ["closed", "pipe"])
    assert (root / "pipe").read_text() == "2"
