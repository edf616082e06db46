import os
import random

import pytest

from pinfold import ConflictError, InvalidRequestError, PinfoldError, Sandbox
from pinfold.workspace.transfer.state import StateDirectory
from tests.support.labelled import filled
from tests.support.projects import (
    LINES,
    Pane,
    as_it_travels,
    exactly,
    git,
    repository,
    write,
)
from tests.support.server import TINY


def test_every_kind_of_file_arrives_in_a_sound_repository(start, root):
    files = {"crlf": "a\r\nb\r\n", "empty": "", "é 日本\n\"'$x": "1", "-rf": "1", "run": "#!"}
    write(root, files | {"big": random.Random(0).randbytes(3_000_000), os.fsdecode(b"\xff"): ""})
    (root / "run").chmod(0o755)
    (root / "link").symlink_to("/nowhere")
    pane = start({".gitattributes": "empty text eol=crlf\nlf text eol=crlf\n", "lf": "a\n"})
    assert pane.files() == as_it_travels(root)
    assert pane.sh("git fsck --full; git status -s; git log --format=%s%d") == (
        "Baseline (HEAD -> main)\n"
    )
    assert not pane.changes()


def test_only_what_was_approved_is_sent(transfers, state, sandbox, root):
    plan = transfers.plan(repository(root, {"a": "approved", ".env": "hunter2"}))
    write(root, {"a": "later", "b": "later"})
    steps = []
    link = transfers.upload(plan, sandbox, progress=lambda *step: steps.append(step))
    first = Pane(sandbox, link)
    assert (link.directory, first.files()) == ("/workspace", {"a": (False, b"approved")})
    assert steps[-1] == ("unpack", 1, 1)
    with pytest.raises(ConflictError, match="not empty"):
        transfers.upload(plan, sandbox, name="again")
    first.sh("echo >.env")
    first.apply()  # This reads the local .env.
    second = Pane(sandbox, transfers.upload(plan, sandbox, name="second", directory="/tmp/second"))
    assert "hunter2" not in second.sh("git cat-file --batch --batch-all-objects | tr -cd a-z0-9")
    assert {each.name for each in StateDirectory(state).records()} == {sandbox.name, "second"}


def test_history_is_opt_in(start, root, sandbox, state, tmp_path):
    repository(root, {"sub/a": "1"})
    git(root, "commit", "-qm", "Second", "--allow-empty")
    assert start().sh("git log --format=%s") == "Baseline\n"
    assert start(history=True).sh("git log --format=%s") == "Second\nFirst\n"
    git(tmp_path, "clone", "-q", "--depth=1", root.as_uri(), "shallow")
    write(tmp_path / "shallow", {"b": "uncommitted"})
    shallow = Pane.start(sandbox, state, tmp_path / "shallow", history=True)
    assert shallow.sh("git fsck; git log --format=%s") == "Baseline\nSecond\n"
    with pytest.raises(InvalidRequestError, match="top of"):
        Pane.start(sandbox, state, root / "sub", history=True)


def test_history_brings_its_tags_and_the_remotes_without_logins(start, root):
    repository(root, {"a": "1"})
    git(root, "tag", "-am", "One", "v1.0")
    git(root, "switch", "-qc", "private")
    git(root, "commit", "-qm", "hunter2", "--allow-empty")
    git(root, "tag", "-am", "hunter2", "elsewhere")
    git(root, "switch", "-q", "main")
    git(root, "commit", "-qm", "Second", "--allow-empty")
    git(root, "tag", "light/é")
    git(root, "remote", "add", "origin", "https://zoe:hunter2@forge.test/shop.git")
    git(root, "remote", "add", "up.stream", "short:shop.git")
    git(root, "remote", "add", "disk", "/home/hunter2/shop")
    git(root, "remote", "add", "token", filled("https://forge.test/ghp_«alnum 36»/shop.git"))
    git(root, "config", "url.https://hunter2@other.test/.insteadOf", "short:")
    git(root, "config", "http.extraHeader", "Authorization: hunter2")
    assert start().sh("git tag; git remote") == ""
    pane = start(history=True)
    assert pane.sh("git describe") == git(root, "describe")
    assert pane.sh("git fsck; git tag; git remote -v | grep fetch").splitlines() == [
        "light/é",
        "v1.0",
        "origin\thttps://forge.test/shop.git (fetch)",
        "up.stream\thttps://other.test/shop.git (fetch)",
    ]
    stored = "git cat-file --batch --batch-all-objects; cat .git/config /var/tmp/pinfold-*/remotes"
    assert "hunter2" not in pane.sh(f"({stored}) | tr -cd a-z0-9")


def test_an_empty_directory_can_be_filled(start, root):
    root.mkdir()
    pane = start()
    assert pane.apply().result == "no-changes"
    pane.sh("echo 1 >a")
    assert pane.apply().paths == ("a",)


def test_an_image_without_git_is_named(transfers, state, transfer_client, root):
    plan = transfers.plan(repository(root, {"a": ""}))
    with (
        Sandbox.create(image=TINY, client=transfer_client) as tiny,
        pytest.raises(PinfoldError, match="lacks 'git'"),
    ):
        transfers.upload(plan, tiny)
    assert not any(StateDirectory(state).records())


def test_three_forks_make_conflicting_edits(transfers, transfer_client, root, state):
    plan = transfers.plan(repository(root, {"a": LINES}))
    before = exactly(root, with_git=True)
    with Sandbox.create(client=transfer_client) as first:
        link = transfers.upload(plan, first)
        with first.fork() as second, first.fork() as third:
            panes = [Pane(first, link), *(Pane(s, link.fork(s.name)) for s in (second, third))]
            for number, pane in enumerate(panes):
                pane.sh(f"sed -i 's/line 5/pane {number}/' a; echo >only-{number}")
                assert pane.link.has_unapplied(pane.sandbox)
            assert exactly(root, with_git=True) == before
            assert panes[0].apply().result == "applied"
            assert not link.has_unapplied(first)
            applied = exactly(root, with_git=True)
            outcome = panes[1].apply()
            assert (outcome.result, outcome.conflicts[0].path) == ("conflict", "a")
            assert exactly(root, with_git=True) == applied
            assert link.undo().result == "applied"
            assert exactly(root, with_git=True) == before
            link.forget()
            third.stop()
            assert panes[2].apply().paths == ("a", "only-2")
    assert len(list((state / "uploads").iterdir())) == 1
    for pane in panes[1:]:
        pane.link.forget()
    assert not list((state / "uploads").iterdir())


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_tens_of_thousands_of_files_go_and_come_back(start, root):
    write(root, {f"{number % 200}/{number}": str(number) for number in range(25_000)})
    pane = start()
    pane.sh("find . -path ./.git -prune -o -type f -print0 | xargs -0 truncate -s +1")
    assert len(pane.apply().paths) == 25_000
    assert pane.files() == as_it_travels(root)
