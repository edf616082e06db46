"""Saved processes find their drives as they left them, or are not restored."""

import pytest

import pinfold
from tests.support.server import TINY
from tests.system.pausing.conftest import count, counter


@pytest.fixture
def write(client, name):
    """Has another sandbox commit a word to a drive's file."""

    def run(drive, word):
        with pinfold.Sandbox.create(name(), image=TINY, mounts={"/d": drive}, client=client) as box:
            box.files.write("/d/word", word)

    return run


@pytest.fixture
def drive(client, name, write):
    made = pinfold.Drive.get_or_create(name(), client=client)
    write(made, "first")
    return made


def test_a_pause_commits_and_frees_a_drive_and_the_writer_carries_on(pausable, drive):
    box = pausable(mounts={"/d": drive})
    writer = box.start("exec cat >> /d/word", shell=True, open_stdin=True)
    box.files.write("/d/other", "work")
    box.pause()
    assert (drive.refresh().version, drive.info.holder) == (2, None)
    writer.write_stdin(" and second")
    writer.close_stdin()
    assert writer.wait() == 0
    assert drive.refresh().holder == box.name
    assert box.files.read_text("/d/word") == "first and second"
    with pytest.raises(pinfold.InvalidRequestError, match="only one writer"):
        box.fork(with_memory=True)


def test_a_writer_whose_drive_has_changed_starts_from_its_files(pausable, drive, write):
    box = pausable(mounts={"/d": drive})
    command = counter(box)
    box.files.write("/tmp/work", "kept")
    box.pause()
    write(drive, "second")
    with pytest.warns(pinfold.ProcessesLostWarning, match="has changed"):
        assert box.run(["cat", "/tmp/work", "/d/word"]).stdout == b"keptsecond"
    with pytest.raises(pinfold.CommandInterruptedError, match="has changed"):
        command.wait()


def test_a_reader_keeps_the_version_that_it_saw_and_so_does_its_fork(pausable, drive, write, name):
    drive.update(keep_versions=1)
    box = pausable(mounts={"/d": pinfold.Mount(drive, read_only=True)})
    command = counter(box)
    assert count(command, "one") == 1
    box.pause()
    write(drive, "second")
    for each in (box.fork(name(), with_memory=True), box, box.fork(name(), with_memory=True)):
        assert each.files.read_text("/d/word") == "first"
        assert count(each.get_command(command.id), each.name) >= 2


def test_a_snapshots_files_outlast_a_drive_that_its_processes_read(pausable, drive, name, client):
    box = pausable(mounts={"/d": pinfold.Mount(drive, read_only=True)})
    box.files.write("/tmp/work", "kept")
    snapshot = box.snapshot(with_memory=True)
    box.update(mounts={})
    drive.delete()
    with pytest.warns(pinfold.ProcessesLostWarning, match="other drives"):
        copy = pinfold.Sandbox.create(name(), snapshot=snapshot, client=client)
    assert copy.files.read_text("/tmp/work") == "kept"


def test_changes_that_are_to_be_discarded_last_through_a_pause(pausable, drive):
    box = pausable(mounts={"/d": pinfold.Mount(drive, discard=True)})
    box.files.write("/d/word", "scratch")
    box.pause()
    assert box.files.read_text("/d/word") == "scratch"
    box.stop()
    assert (drive.refresh().version, box.files.read_text("/d/word")) == (1, "first")


def test_other_mounts_cost_the_processes_and_no_file(pausable, drive):
    box = pausable()
    box.files.write("/tmp/work", "kept")
    box.pause()
    box.update(mounts={"/d": drive})
    with pytest.warns(pinfold.ProcessesLostWarning, match="other drives"):
        assert box.resume().restore.code == "processes_lost"
    assert box.run(["cat", "/tmp/work", "/d/word"]).stdout == b"keptfirst"
