"""A sandbox's commits come back as commits, each checked as any other change."""

import subprocess

import pytest

from pinfold import NotFoundError, TooLargeError
from pinfold.workspace.transfer import render_series
from pinfold.workspace.transfer.download import log, scan
from tests.support.labelled import filled
from tests.support.projects import LINES, exactly, git, repository, write

USER = "Dev <dev@example.com>"


def subjects(root, revisions="main..work"):
    return git(root, "log", "--reverse", "--topo-order", "--format=%s", revisions).splitlines()


def touched(root, revisions="main..work"):
    return git(root, "log", "--reverse", "--format=", "--name-status", revisions).split()


@pytest.mark.parametrize("history", [False, True])
def test_commits_keep_their_messages_dates_and_changes(start, root, history):
    repository(root, {"a": LINES, ".env": "A=1", ".gitignore": "*.o\n"})
    write(root, {"draft": "mine\n"})
    pane = start(history=history)
    pane.work(
        r"""echo 1 >>a; git commit -qam "$(printf 'One\n\nWhy, in\tdétail.')" --date='@99999 +0530'
        git mv a b; echo >built.o; git add -f built.o; git commit -qm Two
        git commit -qm Empty --allow-empty; echo 2 >>b; echo >new"""
    )
    before, index = exactly(root), (root / ".git/index").read_bytes()
    outcome = pane.to_branch("work")
    assert (exactly(root), (root / ".git/index").read_bytes()) == (before, index)
    assert (outcome.commit_count, outcome.skipped) == (4, ())
    assert subjects(root)[1:] == ["One", "Two", "Empty", "The rest"]
    assert " ".join(touched(root)) == "A draft M a R100 a b A built.o M b A new"
    shown = git(root, "log", "-1", "--date=raw", "--format=%ad %B", "work~3")
    assert shown == "99999 +0530 One\n\nWhy, in\tdétail.\n\n"
    assert git(root, "for-each-ref", "--format=%(refname:short)") == "main\nwork\n"
    assert not pane.link.has_unapplied(pane.sandbox)
    git(root, "fsck", "--strict", "--no-dangling")


def test_a_later_branch_shares_the_commits_whatever_was_applied_or_synced(start, root):
    repository(root, {"a": "1\n"})
    write(root, {"draft": "mine\n"})
    pane = start()
    pane.work("echo 2 >a; git commit -qam One")
    first = pane.to_branch("first").commit
    pane.apply()
    assert pane.to_branch("again").commit == first
    write(root, {"later": "mine\n"})
    pane.sync()
    pane.work("echo 3 >a; git commit -qam Two")
    pane.to_branch("work")
    assert subjects(root, "first..work") == ["Two", "The rest"]
    assert touched(root, "first..work") == ["M", "a", "A", "later"]
    assert git(root, "rev-parse", "work~2").strip() == first


def test_a_merge_stays_a_merge(start, root):
    pane = start({"a": "0\n"})
    pane.work(
        """git switch -qc side; echo side >a; echo >b; git add .; git commit -qm Side
        git switch -q main; echo main >a; git commit -qam Main
        git merge -q side >/dev/null || echo both >a; git commit -qam Merge"""
    )
    pane.to_branch("work")
    assert git(root, "show", "-s", "--format=%s", "work", "work^1", "work^2").split() == [
        "Merge",
        "Main",
        "Side",
    ]
    assert git(root, "rev-parse", "work^{tree}") == pane.sh("git rev-parse HEAD^{tree}")


@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize(
    "rewrite",
    [
        "git commit -qam Work --amend",
        "rm -rf .git; git init -q; git add .; git commit -qm Work",
        "git reset -q --soft HEAD~ 2>/dev/null || :; git commit -qam Work",
    ],
)
def test_rewriting_the_first_commit_loses_and_leaks_nothing(start, root, rewrite, history):
    repository(root, {"a": "1\n", ".env": "A=1"})
    write(root, {".env.local": "hunter2"})
    pane = start(history=history, include=[".env.local"])
    pane.work(f"echo 2 >a; {rewrite}")
    assert pane.to_branch("work").skipped == ()
    assert (subjects(root), touched(root)) == (["Work"], ["M", "a"])


def test_work_on_an_older_commit_of_the_history_goes_on_that_commit(start, root):
    repository(root, {"a": "1\n"})
    write(root, {"a": "2\n", "b": "2\n"})
    git(root, "add", ".")
    git(root, "commit", "-qm", "Second")
    pane = start(history=True)
    pane.work("git reset -q --hard HEAD~; echo 3 >>a; git commit -qam Instead")
    changes = pane.changes()
    series = pane.link.series(pane.sandbox, changes)
    assert git(root, "rev-parse", "main~")[:12] in render_series(series, changes)
    pane.link.apply_to_branch(changes, "work", series=series)
    assert subjects(root, "work") == ["First", "Instead"]
    assert git(root, "rev-parse", "work^{tree}") == pane.sh("git rev-parse HEAD^{tree}")


def test_a_rebase_on_what_the_sandbox_fetched_needs_that_commit_here(start, root):
    pane = start({"a": "1\n", ".env": "A=1"}, history=True)
    git(root, "switch", "-qc", "upstream")
    write(root, {"theirs": "1\n"})
    git(root, "add", ".")
    git(root, "commit", "-qm", "Upstream")
    git(root, "bundle", "create", "-q", root.parent / "bundle", "upstream")
    git(root, "switch", "-q", "main")
    pane.sandbox.files.upload(root.parent / "bundle", "/tmp/bundle")
    pane.work(
        """echo 2 >a; git commit -qam Work
        git fetch -q /tmp/bundle upstream:refs/remotes/origin/main; git rebase -q origin/main"""
    )
    with pytest.raises(NotFoundError, match="git fetch"):  # A private branch does not count.
        pane.to_branch("work")
    git(root, "update-ref", "refs/remotes/origin/main", "upstream")
    assert pane.to_branch("work").skipped == ()
    assert (subjects(root, "upstream..work"), touched(root, "upstream..work")) == (
        ["Work"],
        ["M", "a"],
    )


def test_chosen_paths_keep_the_commits_that_touch_them(start, root):
    pane = start({"docs/a": "1\n", "b": "1\n"})
    pane.work(
        """echo 2 | tee docs/a >b; git commit -qam Both; echo 3 >b; git commit -qam Other
        echo 3 >docs/a; git commit -qam Docs; echo 4 >b"""
    )
    pane.to_branch("work", ["docs"])
    assert (subjects(root), touched(root)) == (["Both", "Docs"], ["M", "docs/a"] * 2)
    assert pane.link.has_unapplied(pane.sandbox)


def test_changes_that_the_commits_have_moved_on_from_still_count_as_unapplied(start):
    pane = start({"a": "1\n"})
    pane.work("git commit -qm Empty --allow-empty; echo 2 >a")
    changes = pane.changes()
    pane.work("git stash -q")
    pane.link.apply_to_branch(changes, "work", series=pane.link.series(pane.sandbox, changes))
    pane.work("git stash pop -q")
    assert pane.link.has_unapplied(pane.sandbox)


def test_a_repository_with_no_commit_yet_gets_them(start, root):
    root.mkdir()
    git(root, "init", "-qb", "main")
    pane = start()
    pane.work("echo >a; git add a; git commit -qm One; git rm -q a; git commit -qm Two")
    pane.to_branch("work")
    assert subjects(root, "work") == ["One", "Two"]


def test_a_checkouts_quirks_and_filters_are_no_part_of_a_commit(start, root):
    repository(root, {"run": "1\n", "big": "pointer\n", ".gitattributes": "big filter=lfs\n"})
    git(root, "config", "core.fileMode", "false")
    write(root, {"big": "content\n"})
    pane = start()
    pane.work(
        """chmod +x run; echo other >big; git commit -qam One
        echo 2 >>run; echo content >big; git commit -qam Two"""
    )
    pane.to_branch("work")
    assert git(root, "diff", "--numstat", "--summary", "main", "work") == (
        "1\t0\trun\n mode change 100644 => 100755 run\n"
    )


def test_files_outside_a_sparse_checkout_are_not_deleted(start, root):
    repository(root, {"in/a": "1\n", "out/a": "1\n", "out/b": "1\n"})
    git(root, "sparse-checkout", "set", "in")
    pane = start()
    pane.work(
        """mkdir out; echo 2 >out/a; git add out; git commit -qm One
        git rm -qr out; echo 2 >in/a; git commit -qam Two"""
    )
    pane.to_branch("work")
    assert git(root, "diff", "--name-status", "main", "work") == "M\tin/a\n"


def test_what_is_forbidden_stays_out_of_a_middle_commit_too(start, root):
    repository(root, {"README": "1\n", ".env": "A=1", "conf/.env": "A=1"})
    write(root, {".env.local": "hunter2\n"})
    pane = start(include=[".env.local"])
    pane.work(
        r"""file=$(echo 'ref: refs/heads/x' | git hash-object -w --stdin)
        empty=$(git hash-object -w /dev/null); echo >>.env.local; git add .env.local
        inner=$(printf '100644 blob %s\tconfig\n' $file | git mktree)
        tree=$({
            git ls-tree $(git write-tree)
            for n in .git .GIT .. .hg; do printf '040000 tree %s\t%s\n' $inner $n; done
            for n in HEAD readme .env conf .envrc; do printf '100644 blob %s\t%s\n' $file $n; done
            printf '120000 blob %s\t%s\n' $file .gitmodules $empty link
            printf '160000 commit %s\tmodule\n' $(git rev-parse HEAD)
        } | git mktree)
        middle=$(git commit-tree -p HEAD -m Adds $tree)
        git reset -q --hard $(git commit-tree -p $middle -m Removes HEAD^{tree})"""
    )
    changes = pane.changes()
    series = pane.link.series(pane.sandbox, changes)
    assert not changes
    assert "! tools may run it by themselves" in render_series(series, changes)
    outcome = pane.link.apply_to_branch(changes, "work", series=series)
    assert [note.path for note in outcome.skipped] == [
        *("../config", ".GIT/config", ".env", ".env.local", ".git/config", ".gitmodules"),
        *(".hg/config", "HEAD", "conf", "link", "module", "readme"),
    ]
    assert (subjects(root), touched(root)) == (["Adds", "Removes"], ["A", ".envrc", "D", ".envrc"])
    git(root, "fsck", "--strict", "--no-dangling")


def test_a_secret_that_only_the_history_would_show_stays_out(start, root):
    repository(root, {"app.py": "1\n"})
    write(root, {".env.local": "hunter2\n"})
    pane = start(include=[".env.local"])
    pane.work(
        """echo "$1" | tee app.py notes >test.py; cp .env.local copy; git add .; git commit -qm One
        echo 2 | tee -a test.py >app.py; git rm -q notes copy; git commit -qam Two""",
        filled("ghp_«alnum 36»"),
    )
    assert [note.path for note in pane.to_branch("work").skipped] == ["app.py", "copy", "notes"]
    assert " ".join(touched(root)) == "A test.py M app.py M test.py"
    assert git(root, "show", "work:app.py") == "2\n"


def test_checking_the_branch_out_destroys_no_file_that_the_sandbox_never_got(start, root):
    ignored = dict.fromkeys([".env", "data/db", "data/deep/a", "keys/a", "log", "src/a.o"], "mine")
    rules = ".env\n/data\n/keys\n/log\n*.o\n"
    write(repository(root, {".gitignore": rules, "src/a": "", "a.p12": ""}), ignored)
    pane = start()
    pane.work(
        """mkdir data log; rm -r src; touch .env data/db data/deep data/new keys log/a src A.P12
        git add -Af; git commit -qm One"""
    )
    skipped = [note.path for note in pane.to_branch("work").skipped]
    assert skipped == [".env", "A.P12", "data/db", "data/deep", "keys", "log/a", "src"]
    git(root, "switch", "-q", "work")
    assert {path: (root / path).read_text() for path in ignored} == ignored
    assert (root / "data/new").exists()


def test_each_side_of_a_merge_is_checked_against_its_own_files(start, root):
    pane = start({"a": "0\n"})
    pane.work(
        """git switch -qc side; echo >Name; git add .; git commit -qm Side; git switch -q main
        echo >name; git add .; git commit -qm Main; git merge -q --no-edit side"""
    )
    [note] = pane.to_branch("work").skipped
    assert (note.path, "only in case" in note.reason) == ("Name", True)
    assert git(root, "ls-tree", "--name-only", "work^2").split() == ["Name", "a"]
    assert git(root, "ls-tree", "--name-only", "work").split() == ["a", "name"]


def test_a_commit_brings_no_author_signature_or_control_character(start, root):
    pane = start({"a": "1\n"})
    headers = (
        "author Boss <boss@example.com> 99999999999 +0000\ncommitter Boss <b@example.com> 5 +9999\n"
        "encoding ISO-8859-1\ngpgsig -----BEGIN PGP SIGNATURE-----\n forged\n -----END\n"
    )
    pane.work(
        r"""git reset -q $({
            echo tree $(git write-tree); echo parent $(git rev-parse HEAD); echo "$1"
            printf 'Caf\351 \033]0;x\007\r\233\r\n\ndone\nreset refs/heads/main\n'
        } | git hash-object -w -t commit --literally --stdin)""",
        headers,
    )
    main = git(root, "rev-parse", "main")
    pane.to_branch("work")
    heading, _, message = git(root, "cat-file", "commit", "work").partition("\n\n")
    assert message == "Café \\x1b]0;x\\x07\\r\\x9b\n\ndone\nreset refs/heads/main\n"
    fields = dict(line.split(" ", 1) for line in heading.splitlines())
    assert list(fields) == ["tree", "parent", "author", "committer"]
    assert fields["author"] == fields["committer"]
    assert fields["author"].startswith(f"{USER} ")
    assert git(root, "rev-parse", "main") == main
    git(root, "fsck", "--strict", "--no-dangling")


def test_no_object_of_the_sandbox_is_taken_over(start, root):
    pane = start({"a": "1\n"}, history=True)
    pane.work("echo 2 >a; git commit -qam One; git config log.showSignature true; git gc -q")
    pane.to_branch("work")
    with pytest.raises(subprocess.CalledProcessError):
        git(root, "cat-file", "-e", pane.sh("git rev-parse HEAD").strip())


def test_commits_have_limits(start, root, monkeypatch):
    pane = start({"a": ""})
    pane.work(
        """mkdir -p b/c; seq 1000 >b/c/d; git add b; git commit -qm One
        git rm -qr b; git commit -qm Two"""
    )
    changes = pane.changes()
    for limit in (
        (log, "MAX_COMMITS", 1),
        (log, "MAX_MESSAGE_BYTES", 3),
        (log, "MAX_CHANGES", 1),
        (scan, "MAX_DIRECTORIES", 1),
        (scan, "MAX_FETCH_BYTES", 1000),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*limit)
            with pytest.raises(TooLargeError):
                pane.link.series(pane.sandbox, changes)
    monkeypatch.setattr(log, "MAX_COMMITS", 2)
    assert pane.to_branch("work").commit_count == 2
