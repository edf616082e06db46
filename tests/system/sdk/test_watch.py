"""Watching a directory. A test reads up to a change that it made last, and so never waits."""

import os
import random
from contextlib import ExitStack

import pytest

import pinfold
from tests.support.server import TINY, eventually, scaled

WATCHERS = "ps | awk '/guest [w]atch/ {print $1}'"


@pytest.fixture
def box(client):
    with pinfold.Sandbox.create(image=TINY, client=client) as made:
        made.files.mkdir("w")
        yield made


def sh(box, script, **options):
    return box.run(script, shell=True, cwd="w", check=True, **options).stdout_text


def changes_by(box, watch, script, **options):
    sh(box, f"set -e\n{script}\nmkdir END", **options)
    found = []
    for change in watch:
        if change.path == "END":
            break
        found.append((change.kind, change.path, *filter(None, [change.old_path])))
    sh(box, "rmdir END")
    assert next(watch).path == "END"
    return found


def unseen(script):
    """The watcher gets to its events only once all of `script` is done."""
    return f"pid=$({WATCHERS})\nkill -STOP $pid\n{script}\nkill -CONT $pid"


def watchers(box):
    return len(box.run(WATCHERS, shell=True, sudo=True).stdout.split())


@pytest.mark.anyio
async def test_a_change_made_at_once_is_seen(tiny):
    async with await tiny() as sandbox, sandbox.files.watch() as watch:
        await sandbox.files.mkdir("new")
        change = await anext(watch)
    assert (change.kind, change.path, change.is_directory) == ("created", "new", True)


def test_each_kind_of_change(box):
    sh(box, "mkdir -p old/deep ../out; : > old/deep/f")
    with box.files.watch("w") as watch:
        for script, expected in [
            (": > a", [("created", "a")]),
            ("echo 1 >> old/deep/f", [("modified", "old/deep/f")]),
            ("chmod 600 a", [("modified", "a")]),
            ("mv a old/b", [("renamed", "old/b", "a")]),
            ("mv old new; rm new/deep/f", [("renamed", "new", "old"), ("removed", "new/deep/f")]),
            ("mv new ../out; : > ../out/new/deep/g", [("removed", "new")]),
            ("mv ../out/new/deep back", [("created", "back"), ("created", "back/g")]),
            ("ln -s ../out link; : > ../out/h", [("created", "link")]),
            (r": > $(printf '\377')", [("created", os.fsdecode(b"\xff"))]),
        ]:
            assert changes_by(box, watch, script) == expected, script


def test_an_upload_shows_under_its_own_name_alone(box):
    with box.files.watch("w") as watch:
        box.files.write("w/f", "one")
        box.files.write("w/f", "two")
        assert {path for _, path in changes_by(box, watch, ":")} == {"f"}


def random_script(chance, steps):
    """Commands that make, move and remove directories and files, of which many fail."""

    def path():
        return "/".join(chance.choices("abc", k=chance.randint(1, 3)))

    verbs = ["mkdir -p {}", "touch {}/f", "mv -T {} {}", "mv -T {} {}", "rm -r {}"]
    return "\n".join(f"{chance.choice(verbs).format(path(), path())} || :" for _ in range(steps))


@pytest.mark.parametrize("is_behind", [False, True])
def test_no_directory_is_left_unwatched_whatever_was_done_to_it(box, is_behind):
    chance = random.Random(20)
    with box.files.watch("w") as watch:
        for turn in range(scaled(12, microvm=2)):
            script = random_script(chance, 20)
            changes_by(box, watch, unseen(script) if is_behind else script, sudo=True)
            changes_by(box, watch, ":")
            script = f"for d in $(find * -type d); do : > $d/{turn}; done"
            seen = {path for _, path in changes_by(box, watch, script, sudo=True)}
            assert seen == set(sh(box, f"find * -name {turn} || :").split())


def test_what_a_new_directory_got_before_its_watch_is_reported(box):
    script = unseen("mkdir -p a/b; : > a/b/f")
    with box.files.watch("w") as watch:
        found = changes_by(box, watch, script, sudo=True)
    assert found == [("created", "a"), ("created", "a/b"), ("created", "a/b/f")]


def test_an_overflow_is_reported_and_the_watch_goes_on(box):
    most = int(sh(box, "cat /proc/sys/fs/inotify/max_queued_events"))
    flood = f"for i in $(seq {most // 2 + 1}); do echo >&3; echo >&4; done 3>a 4>b"
    with box.files.watch("w") as watch:
        script = unseen(f"{flood}; mkdir d")
        sh(box, script, sudo=True)
        assert next(each for each in watch if each.kind == "overflow").path == "."
        assert changes_by(box, watch, ": > d/f", sudo=True) == [("created", "d/f")]


def test_excluded_names_and_a_flat_watch(box):
    script = "mkdir -p d/node_modules; : > d/node_modules/f; : > d/x.pyc; : > d/x.py"
    with (
        box.files.watch("w", exclude=["node_modules", "*.pyc"]) as watch,
        box.files.watch("w", recursive=False) as flat,
    ):
        assert set(changes_by(box, watch, script)) == {("created", "d"), ("created", "d/x.py")}
        assert [next(flat).path, next(flat).path] == ["d", "END"]


def test_it_sees_only_what_its_user_may_read(box):
    sh(box, "mkdir -m 700 private", sudo=True)
    with pytest.raises(pinfold.InvalidRequestError, match="Permission denied"):
        box.files.watch("w/private").__enter__()
    with box.files.watch("w") as watch:
        assert changes_by(box, watch, ": > private/secret", sudo=True) == []
        opened = changes_by(box, watch, "chmod 755 private", sudo=True)
        assert ("created", "private/secret") in opened


def test_every_way_that_it_ends(box):
    with box.files.watch("w", timeout=0.05) as watch:
        assert list(watch) == []
    with box.files.watch("w"):
        assert watchers(box) == 1
    eventually(lambda: watchers(box) == 0)
    with box.files.watch("w") as watch:
        box.files.remove("w")
        with pytest.raises(pinfold.NotFoundError):
            next(watch)
    with pytest.raises(pinfold.NotFoundError):
        box.files.watch("w").__enter__()
    with box.files.watch("/tmp") as watch:
        box.stop()
        with pytest.raises(pinfold.SandboxStoppedError):
            list(watch)


@pytest.mark.container_only("a microVM has its own kernel's limits")
def test_too_many_watches_are_refused(box):
    with ExitStack() as stack:
        for _ in range(32):
            stack.enter_context(box.files.watch("w"))
        with pytest.raises(pinfold.TooLargeError, match="too many watches"):
            stack.enter_context(box.files.watch("w"))
