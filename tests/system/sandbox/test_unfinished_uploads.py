"""No copy of a sandbox's files holds a trace of an upload that was under way."""

import contextlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from pinfold.model.units import MIB
from tests.support import leftovers
from tests.support.api import DRIVES, ApiError
from tests.support.server import eventually
from tests.system.sandbox.test_files import header

_SENT = 4 * MIB


@pytest.fixture
def drive(server):
    server.api.drive(name := f"uploads-{uuid.uuid4().hex[:8]}")
    yield name
    server.api.delete(f"{DRIVES}/{name}")


@contextlib.contextmanager
def half_uploaded(box, directory):
    """The new content of `file` stalls halfway, and arrives whole once the block has ended."""
    go_on = threading.Event()

    def archive():
        yield header("tmp/begun", 0) + header(f"{directory[1:]}/file", 2 * _SENT) + bytes(_SENT)
        go_on.wait()
        yield bytes(_SENT + 1024)

    def upload():
        with contextlib.suppress(ApiError, httpx.TransportError):
            box.upload(archive(), cwd="/")

    box.sh(f"mkdir -p {directory}; echo old > {directory}/file; sync {directory}/file {directory}")
    with ThreadPoolExecutor() as pool:
        uploading = pool.submit(upload)
        try:
            eventually(lambda: box.run("ls", "/tmp/begun").code == 0)
            yield
        finally:
            go_on.set()
        uploading.result()


def contents(box, directory):
    return box.sh(f"ls -A {directory}; wc -c < {directory}/file").split()


def test_a_stop_leaves_the_old_files_alone(drive, create):
    box = create(mounts={"/d": {"drive": drive}})
    with half_uploaded(box, "/d"):
        box.stop()
    box.resume()
    assert contents(box, "/d") == ["file", "4"]


@pytest.mark.parametrize("directory", ["/d", "/home/app/own"])
def test_so_does_a_crash(server, drive, create, directory):
    box = create(mounts={"/d": {"drive": drive}})
    with half_uploaded(box, directory):
        leftovers.kill_session(server, box.id)
        eventually(lambda: box.refresh().session["status"] == "failed")
    box.resume()
    assert contents(box, directory) == ["file", "4"]


def test_a_reader_sees_none_of_it_and_the_upload_goes_on(drive, create):
    writer = create(mounts={"/d": {"drive": drive}})
    with half_uploaded(writer, "/d"):
        reader = create(mounts={"/d": {"drive": drive, "mode": "snapshot"}})
        assert contents(reader, "/d") == ["file", "4"]
    assert contents(writer, "/d") == ["file", str(2 * _SENT)]


def test_nor_does_a_fork(server, box):
    with half_uploaded(box, "/home/app/own"):
        fork = box.fork(live=True)
    try:
        assert contents(fork, "own") == ["file", "4"]
        assert contents(box, "own") == ["file", str(2 * _SENT)]
    finally:
        fork.delete()
