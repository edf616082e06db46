import os
import stat

import pytest

from pinfold.model.io.durable import locked, replacing, write_durably


def test_a_write_replaces_a_link_with_a_private_file(tmp_path):
    (path := tmp_path / ("n" * 255)).symlink_to("elsewhere")
    write_durably(path, b"new")
    assert (path.read_bytes(), path.lstat().st_mode) == (b"new", stat.S_IFREG | 0o600)
    write_durably(path, b"newer", mode=0o644)
    assert (os.listdir(tmp_path), path.lstat().st_mode) == ([path.name], stat.S_IFREG | 0o644)


def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path):
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_bytes()) == (["file"], b"old")


def test_an_error_names_the_file_and_not_its_draft(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing/file'"):
        write_durably(tmp_path / "missing/file", b"")


@pytest.mark.parametrize("name", ["lock", "."])
def test_a_lock_has_one_holder_at_a_time(tmp_path, name):
    path = tmp_path / name
    with locked(path), pytest.raises(BlockingIOError), locked(path, wait=False):
        pass
    with locked(path, wait=False):
        pass
