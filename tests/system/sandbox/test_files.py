import gzip
import hashlib
import io
import os
import random
import tarfile
import zlib

import pytest

from pinfold.model.units import GIB, MIB
from tests.support import oci
from tests.support.api import ApiError, refusal, tar_of
from tests.support.server import scaled


def header(name, size):
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.PAX_FORMAT)


def gzipped(chunks):
    compressor = zlib.compressobj(1, wbits=31)
    yield from filter(None, map(compressor.compress, chunks))
    yield compressor.flush()


@pytest.mark.parametrize("size", [0, 1, 19_000, 5 * MIB + 1])
def test_a_file_goes_there_and_back(box, size):
    content = random.Random(size).randbytes(size)
    box.write("deep/er/file", content)
    assert box.read("deep/er/file") == content
    assert box.sh("sha256sum < deep/er/file")[:64] == hashlib.sha256(content).hexdigest()


@pytest.mark.slow
def test_a_gigabyte_goes_there_and_back(box):
    block, sent = random.Random(4).randbytes(MIB), hashlib.sha256()
    size = scaled(GIB, microvm=128 * MIB)

    def archive():
        yield header("big", size)
        for number in range(size // MIB):
            sent.update(chunk := b"%08d" % number + block[8:])
            yield chunk
        yield bytes(1024)

    box.upload(archive())
    received = hashlib.sha256()
    with box.api.http.stream("POST", f"{box.session_path}/fs/read", json={"path": "big"}) as back:
        for chunk in back.iter_bytes():
            received.update(chunk)
    assert received.digest() == sent.digest()


def test_a_script_written_with_its_mode_runs(box):
    box.write("run.sh", b"#!/bin/sh\necho ran", mode=0o755)
    assert box.run("./run.sh").stdout == "ran\n"


def test_files_belong_to_the_user_and_get_the_present_time(box):
    box.write("/tmp/new/file", b"x")
    assert box.sh("stat -c '%U %a' /tmp/new /tmp/new/file") == "app 755\napp 644\n"
    assert int(box.sh("stat -c %Y /tmp/new/file")) > box.session["createdAt"] // 1000 - 2


def test_the_root_directory_is_writable_only_with_sudo(box):
    error = refusal(box.write, "/file", b"x")
    assert (error.status, error.code, error.error["errno"]) == (400, "file_error", "EACCES")
    box.write("/file", b"x", mode=0o600, sudo=True)
    assert refusal(box.read, "/file").error["errno"] == "EACCES"
    assert box.read("/file", sudo=True) == b"x"


def test_a_missing_file_is_not_found(box):
    for error in (refusal(box.read, "nothing"), refusal(box.fs, "mkdir", "a/b", recursive=False)):
        assert (error.status, error.code) == (404, "not_found")
        assert "No such file or directory" in error.message


def test_a_read_is_an_octet_stream_and_works_in_proc(box):
    response = box.api.request("POST", f"{box.session_path}/fs/read", {"path": "/proc/uptime"})
    assert response.headers["content-type"] == "application/octet-stream"
    assert float(response.text.split()[0]) > 0


def test_long_unicode_and_undecodable_names(box):
    names = ["é" * 120 + "/" + "x" * 200, "sp ace\n'$(id)'", os.fsdecode(b"\xff")]
    box.upload(tar_of({name: os.fsencode(name) for name in names}))
    assert [box.read(name) for name in names] == [os.fsencode(name) for name in names]
    listed = {entry["name"] for entry in box.fs("list", ".")["entries"]}
    assert listed == {name.split("/")[0] for name in names}


def test_a_directory_comes_back_as_an_archive(box):
    box.sh("mkdir -p d/empty; echo hi > d/f; chmod 751 d/f; ln -s /etc/passwd d/link; mkfifo d/p")
    content = box.api.request("POST", f"{box.extras_path}/fs/archive", {"path": "d"}).content
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        assert sorted(archive.getnames()) == ["empty", "f", "link"]
        assert (archive.extractfile("f").read(), archive.getmember("f").mode) == (b"hi\n", 0o751)
        assert archive.getmember("link").linkname == "/etc/passwd"
    box.upload(content, cwd="copy")
    assert (
        box.sh("cat copy/f; readlink copy/link; ls -d copy/empty")
        == "hi\n/etc/passwd\ncopy/empty\n"
    )


def test_stat_and_remove(box):
    box.write("d/f", b"abc", mode=0o640)
    entry = box.fs("stat", "f", cwd="d")["entry"]
    assert entry | {"modifiedAt": 0} == {
        "name": "f",
        "type": "file",
        "size": 3,
        "mode": 0o640,
        "uid": 1000,
        "gid": 1000,
        "modifiedAt": 0,
    }
    assert refusal(box.fs, "remove", "/", recursive=True, sudo=True).status == 400
    box.fs("remove", "d", recursive=True)
    assert refusal(box.fs, "stat", "d").status == 404


GOOD = tar_of({"f": random.Random(5).randbytes(100_000)})
BAD_ARCHIVES = {
    "dot-dot": (tar_of({"a/../../f": b"x"}), 400, ".."),
    "hard link out": (oci.layer(oci.hard_link("f", "../x")), 400, ".."),
    "device": (oci.layer(oci.entry("f", tarfile.CHRTYPE)), 400, "device"),
    "empty": (b"", 400, "ends too early"),
    "not tar": (b"hello" * 500, 400, "tar"),
    "gzip of not tar": (gzip.compress(b"hello" * 500), 400, "tar"),
    "cut short": (GOOD[:50_000], 400, "ends too early"),
    "corrupt": (GOOD[:20] + bytes(50) + GOOD[70:60_000], 400, "archive"),
    "claims a petabyte": (gzip.compress(header("f", 2**50)), 413, "more than"),
    "huge header": (gzip.compress(header("x" * 100_000, 0)), 400, "header"),
    "endless padding": (gzip.compress(bytes(20 * MIB)), 400, "follows its end"),
}


@pytest.mark.parametrize("name", BAD_ARCHIVES)
def test_a_bad_archive_is_refused_and_harms_no_file(box, name):
    archive, status, cause = BAD_ARCHIVES[name]
    box.write("f", b"old")
    error = refusal(box.upload, archive)
    assert (error.status, error.message[:5]) == (status, "body:")
    assert cause in error.message
    assert (box.sh("ls -A"), box.read("f")) == ("f\n", b"old")


@pytest.mark.slow
@pytest.mark.container_only("the server refuses it, after more than an emulator should write")
def test_a_bomb_that_would_fit_the_disk_is_refused_too(box):
    bomb = b"".join([gzip.compress(header("f", 4 * GIB)), gzip.compress(bytes(64 * MIB)) * 64])
    error = refusal(box.upload, bomb)
    assert (error.status, "bomb" in error.message) == (413, True)
    assert box.sh("ls -A") == ""


def test_a_chunked_upload_with_several_gzip_members(box):
    archive = tar_of({"f": b"abc" * 1000}, compress=False)
    box.upload(chunk for part in (archive[:700], archive[700:]) for chunk in gzipped([part]))
    assert box.read("f") == b"abc" * 1000


def test_a_file_that_was_made_read_only_is_not_replaced(box):
    box.sh("echo kept > file; chmod 444 file")
    with pytest.raises(ApiError, match="Permission denied"):
        box.write("file", b"lost")
    assert box.sh("cat file; stat -c %a file") == "kept\n444\n"
    box.write("file", b"root may", sudo=True)
    assert box.read("file") == b"root may"
