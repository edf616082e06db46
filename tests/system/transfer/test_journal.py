"""A real process is killed before each of its changes to the disk, in turn."""

import errno
import itertools
import os
import signal
import sys

import pytest

from pinfold import ConflictError
from pinfold.workspace.transfer.apply import journal
from tests.support.projects import exactly, write

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.symlink"}


def survives(step, action):
    if not (child := os.fork()):
        steps, status = itertools.count(), 1

        def die_at_step(event, arguments):
            writes = event == "open" and set(arguments[1] or "") & set("wx")
            if (writes or event in _CHANGES) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(die_at_step)
            action()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status == 0


@pytest.fixture
def pane(start, root):
    pane = start({"edit": "1", "old/gone": "2", "swap": "3"})
    (root / "old").chmod(0o750)
    pane.sh("echo >edit; rm -r old swap; mkdir swap; echo 4 >swap/new; ln -s edit link")
    return pane


@pytest.mark.parametrize("verb", ["apply", "undo"])
def test_a_kill_at_any_step_completes_or_rolls_back(pane, transfers, root, verb):
    changes, link = pane.changes(), pane.link
    actions = [lambda: link.apply(changes), link.undo][:: 1 if verb == "apply" else -1]
    forward, back = actions
    back()
    before = exactly(root)
    assert forward().result == "applied"
    after = exactly(root)
    back()
    halfway = completed = 0
    for step in itertools.count():
        if survives(step, forward):
            break
        halfway += exactly(root) not in (before, after)
        survives(step % 7, link.recover)  # The rollback is interrupted too.
        transfers.open(link.name)
        if exactly(root) == after:
            completed += 1
            assert back().result == "applied"
        assert exactly(root) == before
    assert exactly(root) == after
    assert halfway > 5
    assert completed


def test_a_rollback_keeps_what_was_edited_after_the_kill(pane, root):
    changes = pane.changes()
    for step in itertools.count():
        assert not survives(step, lambda: pane.link.apply(changes))
        if (root / "edit").read_text() != "1":
            break
        pane.link.recover()
    write(root, {"edit": "mine"})
    away = root.rename(root.with_name("unplugged"))
    pane.link.recover()  # With the directory gone, the journal must wait.
    away.rename(root)
    pane.link.recover()
    assert [(root / name).read_text() for name in ("edit", "old/gone")] == ["mine", "2"]


def test_an_upload_takes_no_half_of_an_apply(pane, transfers, root):
    changes, before = pane.changes(), transfers.plan(root).digest
    for step in itertools.count():
        assert not survives(step, lambda: pane.link.apply(changes))
        if not (root / "old/gone").exists():
            break
    assert transfers.plan(root).digest == before


def test_a_full_disk_rolls_back(pane, root, monkeypatch):
    before, real = exactly(root), journal.write_new

    def write_new(path, *arguments):
        if path.parent.name == "swap":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, *arguments)

    monkeypatch.setattr(journal, "write_new", write_new)
    with pytest.raises(OSError, match="No space"):
        pane.apply()
    assert exactly(root) == before


def test_a_save_while_the_files_are_written_is_kept(pane, root, monkeypatch):
    real = journal.write_new

    def write_new(*arguments):
        real(*arguments)
        write(root, {"edit": "mine"})

    expected = exactly(root) | {"edit": ((root / "edit").stat().st_mode, b"mine")}
    monkeypatch.setattr(journal, "write_new", write_new)
    with pytest.raises(ConflictError, match="last moment"):
        pane.apply()
    assert exactly(root) == expected


def test_no_file_is_replaced_by_one_that_failed_to_sync(pane, root, monkeypatch):
    changes, before, real = pane.changes(), exactly(root), os.fsync

    def fsync(descriptor):
        if "/swap/.pinfold-" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="Input/output"):
        pane.link.apply(changes)
    assert exactly(root) == before
