import asyncio
import ctypes
import os
import random
import stat
from pathlib import Path

import pytest

from pinfold.host.guest.files import Files
from pinfold.host.linux.files import closing_fd
from pinfold.model.errors import InvalidRequestError, NotFoundError, UnavailableError
from pinfold.model.machine.execution import EtcFiles, FileEntry, Identity

pytestmark = pytest.mark.anyio

FILE, DIRECTORY, LINK = stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK


@pytest.fixture
def files(guest):
    return Files(guest, Identity("app"), durable=True)


async def stream(*pieces):
    for piece in pieces:
        if isinstance(piece, Exception):
            raise piece
        yield piece


def file(name, content, mode=0o644, **fields):
    return FileEntry(name, FILE | mode, len(content), **fields), content


async def read(files, path):
    return b"".join([chunk async for chunk in files.read(path)])


async def test_a_watcher_hears_of_a_new_file_under_its_name(files, bench):
    libc, close_write_or_moved_to = ctypes.CDLL(None), 0x08 | 0x80
    with closing_fd(libc.inotify_init1(os.O_NONBLOCK)) as watcher:
        assert libc.inotify_add_watch(watcher, bytes(bench.work), close_write_or_moved_to) > 0
        await files.unpack(
            "/tmp", stream(*file("fresh", b"x"), FileEntry("soft", LINK, target="a"))
        )
        events = os.read(watcher, 4096)
    assert (b"fresh\0" in events, b"soft\0" in events) == (True, True)


async def test_a_tree_goes_in_and_comes_out_the_same(files, bench):
    big, odd = random.Random(3).randbytes(3_000_001), os.fsdecode(b"caf\xe9")
    many = [piece for n in range(40) for piece in file(f"many/{n}", b"%d" % n)]
    await files.unpack(
        "/tmp/top",
        stream(
            FileEntry("closed", DIRECTORY | 0o555, mtime_ns=5 * 10**9),
            *file("closed/big", big, 0o755, mtime_ns=7 * 10**9 + 1),
            *file(odd, b""),
            FileEntry("soft", LINK | 0o777, target="closed/big"),
            FileEntry("hard", FILE, target="closed/big"),
            *many,
        ),
    )
    packed, name = {}, None
    async for piece in files.pack("/tmp/top"):
        if isinstance(piece, FileEntry):
            packed[name := piece.name] = [piece, b""]
        else:
            packed[name][1] += piece
    assert len(packed) == 46
    assert (packed["closed"][0].mode, packed["closed"][0].mtime_ns) == (
        DIRECTORY | 0o555,
        5 * 10**9,
    )
    assert packed["closed/big"] == [
        FileEntry("closed/big", FILE | 0o755, len(big), 7 * 10**9 + 1, "", 4321, 4321),
        big,
    ]
    assert (packed["soft"][0].target, packed[odd][1]) == ("closed/big", b"")
    assert (bench.work / "top/hard").stat().st_nlink == 2
    assert await read(files, "/tmp/top/soft") == big


async def test_a_failed_upload_keeps_the_old_file_and_leaves_no_draft(files, bench):
    await files.unpack("/tmp/d", stream(*file("f", b"old")))
    cut = stream(FileEntry("f", FILE | 0o644, 10**6), bytes(500_000), InvalidRequestError("cut"))
    with pytest.raises(InvalidRequestError, match="cut"):
        await files.unpack("/tmp/d", cut)
    assert {path.name: path.read_bytes() for path in (bench.work / "d").iterdir()} == {"f": b"old"}


async def test_writing_keeps_symlinks_hard_links_and_if_asked_modes(files, bench):
    links = FileEntry("soft", LINK, target="f"), FileEntry("hard", FILE, target="g")
    await files.unpack("/tmp", stream(*file("f", b"1", 0o700), *file("g", b"1"), *links))
    await files.unpack("/tmp", stream(*file("soft", b"2", keep_mode=True), *file("hard", b"3")))
    assert [(bench.work / name).read_bytes() for name in "fg"] == [b"2", b"3"]
    assert (bench.work / "f").stat().st_mode == FILE | 0o700


async def test_a_file_that_is_written_in_place_changes_only_once_all_has_arrived(files, bench):
    await files.unpack("/tmp", stream(*file("f", b"old"), FileEntry("hard", FILE, target="f")))
    cut = stream(FileEntry("f", FILE | 0o644, 10**6), bytes(500_000), InvalidRequestError("cut"))
    with pytest.raises(InvalidRequestError, match="cut"):
        await files.unpack("/tmp", cut)
    assert (bench.work / "f").read_bytes() == b"old"


async def test_paused_uploads_have_no_temporary_name(guest, bench):
    """Each link and each file takes one, and every look would have its chance to see that."""
    again = [FileEntry("link", LINK, target="f"), *file("f", b"new")] * 100
    looks = []

    async def pieces():
        while True:
            for piece in again:
                yield piece

    upload = asyncio.create_task(Files(guest, Identity("app")).unpack("/tmp/d", pieces()))
    while len(looks) < 30 and not upload.done():
        await asyncio.sleep(0.001)
        async with guest.uploads.paused(), bench.cgroup.frozen():
            looks += [{*os.listdir(bench.work / "d")}] if (bench.work / "d/f").exists() else []
    assert upload.cancel()
    await asyncio.wait([upload])
    assert set().union(*looks) == {"f", "link"}


async def test_a_read_only_file_can_only_be_sent_again_as_it_is(files, bench):
    for _ in range(2):
        await files.unpack("/tmp", stream(*file("f", b"kept", 0o444), *file("after", b"")))
    for other in (file("f", b"lost", 0o444), file("f", b"", 0o444), file("f", b"kept")):
        with pytest.raises(InvalidRequestError, match="Permission denied"):
            await files.unpack("/tmp", stream(*other))
    assert (bench.work / "f").read_bytes() == b"kept"


async def test_setuid_is_not_uploaded(guest, bench):
    await Files(guest, Identity("root")).unpack("/tmp", stream(*file("f", b"", 0o6755)))
    assert (bench.work / "f").stat().st_mode == FILE | 0o755


async def test_what_is_not_a_regular_file_is_refused_rather_than_waited_for(files, bench):
    os.mkfifo(bench.work / "fifo")
    (bench.work / "fifo").chmod(0o666)
    for path in ("/tmp/fifo", "/dev/zero", "/tmp"):
        with pytest.raises(InvalidRequestError, match=r"regular file|Is a directory"):
            await read(files, path)
    with pytest.raises(InvalidRequestError, match="regular file"):
        await files.unpack("/tmp", stream(*file("fifo", b"x")))


async def test_calls_have_only_the_users_rights(files, bench):
    (bench.work / "secret").write_text("root's")
    (bench.work / "secret").chmod(0o600)
    for call in (
        read(files, "/tmp/secret"),
        files.unpack("/tmp", stream(*file("secret", b"mine"))),
        files.remove("/tmp/secret", recursive=False),
    ):
        with pytest.raises(InvalidRequestError) as refused:
            await call
        assert refused.value.details["errno"] in ("EACCES", "EPERM")


async def test_mkdir_stat_list_and_remove(files, bench):
    with pytest.raises(NotFoundError):
        await files.mkdir("/tmp/a/b", parents=False)
    for _ in range(2):
        await files.mkdir("/tmp/a/b/c", parents=True)
    await files.unpack(
        "/tmp", stream(*file("kept/f", b""), FileEntry("a/b/out", LINK, target="/tmp/kept"))
    )
    assert {entry.name for entry in await files.entries("/tmp/a/b")} == {"c", "out"}
    assert (await files.stat("/tmp/a/b/out", follow=False)).target == "/tmp/kept"
    assert stat.S_ISDIR((await files.stat("/tmp/a/b/out", follow=True)).mode)
    with pytest.raises(InvalidRequestError, match="not empty"):
        await files.remove("/tmp/a", recursive=False)
    await files.remove("/tmp/a", recursive=True)
    assert not (bench.work / "a").exists()
    assert (bench.work / "kept/f").exists()


async def test_names_at_and_past_the_path_limit(files):
    deep = "/".join(["d" * 200] * 19)
    await files.unpack("/tmp", stream(*file(f"{deep}/f", b"deep")))
    assert await read(files, f"/tmp/{deep}/f") == b"deep"
    with pytest.raises(InvalidRequestError, match="too long"):
        await files.unpack(f"/tmp/{deep}", stream(*file(f"{deep}/f", b"")))


async def test_prepare_replaces_what_an_earlier_session_wrote(guest, bench):
    as_root = Files(guest, Identity("root"))

    async def prepare(name):
        files = {"/etc/deep/placed": name, "/etc/brief": "x" * (name == "first")}
        await as_root.prepare(
            user="app",
            cwd="/tmp/new/cwd",
            extras=EtcFiles(files, "/etc/ssl/bundle", f"CA of {name}\n"),
            public_cas=lambda: b"public CAs\n",
        )

    await prepare("first")
    await prepare("second")
    bundle = (await read(as_root, "/etc/ssl/bundle")).splitlines()
    assert [line for line in bundle if b"CA" in line] == [b"public CAs", b"CA of second"]
    assert await read(as_root, "/etc/deep/placed") == b"second"
    assert "brief" not in {entry.name for entry in await as_root.entries("/etc")}
    assert (bench.work / "new/cwd").stat().st_uid == 4321


async def test_a_working_directory_appears_with_its_owner(guest, bench):
    """Otherwise a snapshot or a kill just after a create could leave it root's for ever."""
    libc, attributes_changed = ctypes.CDLL(None), 4
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:  # noqa: ASYNC230
        assert libc.inotify_add_watch(events.fileno(), bytes(bench.work), attributes_changed) > 0
        await guest.prepare("app", "/tmp/project", EtcFiles({}, "/etc/bundle", ""))
        await Files(guest, Identity("root")).entries("/")
        assert b"project" not in (events.read(4096) or b"")
    assert sorted(os.listdir(bench.work)) == ["project", "reports"]
    assert (bench.work / "project").stat().st_uid == 4321


async def test_a_guest_that_cannot_fork_does_not_say_that_it_is_prepared(guest, bench):
    (full := Path(bench.cgroup.path("pids", "work/full"))).mkdir()
    (full / "cgroup.procs").write_text(str(bench.pid))
    (full / "pids.max").write_text("1")
    with pytest.raises(UnavailableError):
        await guest.prepare("app", "/tmp", EtcFiles({}, "/etc/bundle", ""))


async def test_binding_renames_the_host_and_keeps_other_entries(bench):
    etc = bench.work.with_name("etc")
    (etc / "hosts").write_text("127.0.1.1 first # set by pinfold\n10.0.0.1 mine")
    guest = await bench.connect()
    guest.bind("second")
    await Files(guest, Identity("root")).entries("/")  # Any later request waits for the writing.
    guest.close()
    hosts = (etc / "hosts").read_text()
    assert ("first" in hosts, "second" in hosts, hosts.endswith(" mine")) == (False, True, True)
    assert (etc / "hostname").read_text() == "second\n"


async def test_claim_takes_only_what_nobody_owns(guest, bench):
    for name, owner in (("roots", 0), ("stranger", 999), ("apps", 4321)):
        (bench.work / name).mkdir()
        os.chown(bench.work / name, owner, owner)
        await Files(guest, Identity("root")).claim(f"/tmp/{name}", user="77")
    owners = [(bench.work / name).stat().st_uid for name in ("roots", "stranger", "apps")]
    assert owners == [77, 77, 4321]
