"""A real process is killed before each of its changes to the disk, in turn."""

import errno
import itertools
import os
import signal
import sys

import pytest

from pinfold.workspace.transfer import journal
from tests.transfer.projects import exactly, write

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
    pane.link.recover()
    assert [(root / name).read_text() for name in ("edit", "old/gone")] == ["mine", "2"]


def test_a_full_disk_rolls_back(pane, root, monkeypatch):
    before, real = exactly(root), journal.write_entry

    def write_entry(path, *arguments, **options):
        if path.name == "new":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, *arguments, **options)

    monkeypatch.setattr(journal, "write_entry", write_entry)
    with pytest.raises(OSError, match="No space"):
        pane.apply()
    assert exactly(root) == before
