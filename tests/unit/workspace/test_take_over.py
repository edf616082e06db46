"""A link moves from one state directory to another, as those of the first release's runs do."""

import errno
import os

import pytest

from pinfold.workspace.transfer import DirectoryLink, Transfers
from pinfold.workspace.transfer.state import LinkRecord, StateDirectory
from tests.support.projects import write


def fail(*_):
    raise OSError(errno.EXDEV, "It cannot be done")


@pytest.mark.parametrize("cut_at", ["save", "remove"])
def test_a_move_to_another_disk_that_is_cut_short_is_finished_later(tmp_path, monkeypatch, cut_at):
    write(tmp_path / "work", {"a": "the baseline\n"})
    old, new = Transfers(tmp_path / "old"), Transfers(tmp_path / "new")
    plan = old.plan(tmp_path / "work")
    DirectoryLink.create(old._state, LinkRecord("run", plan.id, "/workspace"))
    monkeypatch.setattr(os, "link", fail)
    with monkeypatch.context() as cut:
        cut.setattr(StateDirectory, cut_at, fail)
        with pytest.raises(OSError, match="cannot be done"):
            new.take_over(tmp_path / "old", "run")

    for _ in range(2):
        assert new.take_over(tmp_path / "old", "run").root == tmp_path / "work"
    assert b"the baseline\n" in b"".join(new.archive(plan))
    assert not [*tmp_path.glob("old/uploads/*"), *tmp_path.glob("old/links/*")]
