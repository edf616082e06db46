import io
import os
import random
from pathlib import PurePosixPath

import pytest

import pinfold

pytestmark = pytest.mark.anyio


def describe(root):
    def entry(path):
        if path.is_symlink():
            return os.readlink(path)
        if path.is_dir():
            return None
        return path.read_bytes(), path.stat().st_mode & 0o700, int(path.stat().st_mtime)

    return {str(path.relative_to(root)): entry(path) for path in root.rglob("*")}


async def test_19_kb_there_and_back(sandbox):
    content = random.Random(19).randbytes(19_000)
    await sandbox.files.write("new/dir/file", content)
    assert await sandbox.files.read_bytes("new/dir/file") == content


async def test_each_kind_of_source(sandbox, tmp_path):
    (tmp_path / "file").write_bytes(b"skip rest")
    with (tmp_path / "file").open("rb") as file:
        file.read(5)
        for source, expected in [
            (b"", ""),
            ("é\r\n", "é\r\n"),
            (file, "rest"),
            (io.StringIO("text"), "text"),
            (iter([b"a", "b"]), "ab"),
        ]:
            await sandbox.files.write("/tmp/file", source)
            assert await sandbox.files.read_text("/tmp/file") == expected


@pytest.mark.parametrize("path", ["/tmp/é ☃?&#\n.txt", "../tmp/up", PurePosixPath("a", "b" * 200)])
async def test_odd_paths(sandbox, path):
    await sandbox.files.write(path, "here")
    assert (await sandbox.run(["cat", path])).stdout == b"here"


async def test_a_script_written_with_mode_755_runs(sandbox):
    await sandbox.files.write("script", "#!/bin/sh\necho ran", mode=0o755)
    assert (await sandbox.run(["./script"])).stdout == b"ran\n"


async def test_a_file_that_only_claims_to_be_empty(sandbox):
    await sandbox.files.upload("/proc/version", "version")
    assert (await sandbox.files.read_text("version")).startswith("Linux")


async def test_sudo(sandbox):
    with pytest.raises(pinfold.InvalidRequestError) as raised:
        await sandbox.files.write("/bin/mine", "x")
    assert raised.value.details["errno"] == "EACCES"
    await sandbox.files.write("/bin/mine", "x", mode=0o600, sudo=True)
    assert await sandbox.files.read_text("/usr/bin/mine", sudo=True) == "x"


async def test_reading_is_capped_and_streaming_is_not(sandbox):
    await sandbox.files.write("big", bytes(3 << 20))
    with pytest.raises(pinfold.TooLargeError, match="1M"):
        await sandbox.files.read_bytes("big", max_size="1M")
    assert sum([len(chunk) async for chunk in sandbox.files.read_chunks("big")]) == 3 << 20


async def test_inspecting_and_removing(sandbox):
    files = sandbox.files
    await files.mkdir("top/inner")
    await files.write("top/file", "12345", mode=0o640)
    await sandbox.run(["ln", "-s", "file", "top/link"])
    assert [(entry.name, entry.type) for entry in await files.list("top")] == [
        ("file", "file"),
        ("inner", "directory"),
        ("link", "symlink"),
    ]
    followed = await files.stat("top/link")
    assert (followed.size, followed.mode) == (5, 0o640)
    assert (await files.stat("top/link", follow_symlinks=False)).target == "file"
    assert not await files.exists("top/file/below")
    with pytest.raises(pinfold.InvalidRequestError):
        await files.remove("top")
    await files.remove("top", recursive=True)
    assert not await files.exists("top")
    with pytest.raises(pinfold.NotFoundError, match="top"):
        await files.read_bytes("top/file")
    with pytest.raises(pinfold.NotFoundError):
        await files.mkdir("top/inner", parents=False)


async def test_a_directory_there_and_back(sandbox, tmp_path):
    source = tmp_path / "source"
    (source / "empty").mkdir(parents=True)
    (source / "a" / ("long" * 50)).mkdir(parents=True)
    (source / "a" / ("long" * 50) / "é").write_bytes(random.Random(2).randbytes(700_000))
    (source / os.fsdecode(b"not-utf8-\xff")).write_bytes(b"")
    (source / "script").write_text("#!/bin/sh\n")
    (source / "script").chmod(0o755)
    os.utime(source / "script", (1e9, 1e9))
    (source / "link").symlink_to("/etc/hostname")
    expected = describe(source)
    os.mkfifo(source / "fifo")

    await sandbox.files.upload(source, "project")
    await sandbox.files.download("project", tmp_path / "copy")
    assert describe(tmp_path / "copy") == expected


async def test_uploading_into_a_directory_leaves_its_mode(sandbox, tmp_path):
    (tmp_path / "file").write_text("x")
    await sandbox.files.upload(tmp_path, "/tmp")
    assert (await sandbox.files.stat("/tmp")).mode == 0o1777
    assert await sandbox.files.exists("/tmp/file")


async def test_a_download_brings_no_setuid_file_or_fifo(sandbox, tmp_path):
    script = "mkdir d; cd d; echo x > file; chmod 6755 file; ln file twin; mkfifo fifo"
    await sandbox.run(script, shell=True, check=True)
    await sandbox.files.download("d", tmp_path)
    await sandbox.files.download("d/file", tmp_path / "alone")
    found = {
        path.name: (path.read_text(), path.stat().st_mode & 0o7100) for path in tmp_path.iterdir()
    }
    assert found == dict.fromkeys(["file", "twin", "alone"], ("x\n", 0o100))


async def test_a_download_does_not_replace_a_special_file(sandbox, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(pinfold.InvalidRequestError, match="not a regular file"):
        await sandbox.files.download("/etc/passwd", tmp_path / "fifo")
    assert (tmp_path / "fifo").is_fifo()


async def test_an_upload_is_replayed_after_a_resume(sandbox):
    await sandbox.stop()
    await sandbox.files.write("file", iter([bytes(2 << 20), b"end"]))
    assert await sandbox.files.read_bytes("file") == bytes(2 << 20) + b"end"


async def test_a_local_failure_is_not_blamed_on_the_network(sandbox, tmp_path):
    class Failing(io.BytesIO):
        def read(self, size):
            raise ConnectionResetError("the disk is remote")

    with pytest.raises(ConnectionResetError, match="the disk"):
        await sandbox.files.write("file", Failing(b"content"))
    with pytest.raises(FileNotFoundError):
        await sandbox.files.upload(tmp_path / "missing", "file")
    assert not await sandbox.files.exists("file")


async def test_writing_keeps_the_mode_unless_one_is_given(sandbox):
    async def mode_after_writing(**options):
        await sandbox.files.write("script", "#!/bin/sh\n", **options)
        return (await sandbox.files.stat("script")).mode

    assert await mode_after_writing() == 0o644
    assert await mode_after_writing(mode=0o750) == 0o750
    assert await mode_after_writing() == 0o750
    assert await mode_after_writing(mode=0o644) == 0o644
