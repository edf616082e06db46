"""The store's promises about crashes, races and cancellation."""

import asyncio
import stat
import subprocess

import pytest

from pinfold.host.images import image_directory
from pinfold.model.errors import NotFoundError, UnavailableError
from tests.support import oci
from tests.system.images.support import cancel_insistently, descendants, leftovers, until

pytestmark = pytest.mark.anyio

ARCHIVE = oci.oci_archive(oci.layer(oci.file("a", "content")), user="7", env={"A": "b"})


async def test_images_outlive_the_store_and_unfinished_work_does_not(store, open_store, root):
    image = await store.import_archive(oci.chunks(ARCHIVE))
    before = leftovers(root)
    (root / "work/crashed/rootfs").mkdir(parents=True)
    reopened = open_store()
    assert reopened.get(image.digest) == image
    assert (reopened.rootfs(image.digest) / "a").read_text() == "content"
    assert leftovers(root) == before


def test_host_users_cannot_enter_the_store(open_store, root):
    root.mkdir(mode=0o755)
    open_store()
    assert stat.S_IMODE(root.stat().st_mode) == 0o700


def test_a_newer_format_is_refused_untouched(store, open_store, root):
    (root / "format").write_text("2\n")
    (root / "work/theirs").touch()
    with pytest.raises(UnavailableError, match=r"format 2.*Upgrade Pinfold"):
        open_store()
    assert (root / "work/theirs").exists()


async def test_an_image_is_synced_before_it_appears(store, root, monkeypatch):
    shelved_at_sync = []
    monkeypatch.setattr(
        image_directory, "syncfs", lambda _: shelved_at_sync.append([*root.glob("sha*/*")])
    )
    await store.import_archive(oci.chunks(ARCHIVE))
    assert shelved_at_sync == [[]]


async def test_racing_imports_yield_one_image(store, root):
    images = await asyncio.gather(*(store.import_archive(oci.chunks(ARCHIVE)) for _ in range(4)))
    assert images == [images[0]] * 4
    assert len(leftovers(root)) == 1


async def test_removal_follows_no_symlink_and_may_be_repeated(store, unpack, root, tmp_path):
    (tmp_path / "kept").touch()
    await unpack(oci.layer(oci.symlink("door", str(tmp_path))))
    (digest,) = store.digests()
    await asyncio.gather(store.remove(digest), store.remove(digest), store.remove("sha256:.."))
    assert (tmp_path / "kept").exists()
    assert leftovers(root) == store.digests() == []
    for lookup in (store.get, store.rootfs):
        with pytest.raises(NotFoundError):
            lookup(digest)


@pytest.mark.parametrize("sign", ["work/*/files/0", "work/*/rootfs/100"])
async def test_a_cancelled_import_leaves_nothing(store, root, sign):
    archive = oci.oci_archive(oci.layer(*(oci.file(str(number)) for number in range(8000))))
    before = descendants()
    task = asyncio.create_task(store.import_archive(oci.chunks(archive)))
    await until(lambda: any(root.glob(sign)))
    await cancel_insistently(task)
    assert leftovers(root) == []
    assert descendants() <= before


async def test_a_failed_upload_leaves_nothing(store, root):
    async def broken():
        yield ARCHIVE[:2000]
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        await store.import_archive(broken())
    assert leftovers(root) == []


async def test_the_busybox_image_runs(store):
    image = await store.import_archive(oci.chunks(oci.busybox_archive()))
    argv = ["chroot", store.rootfs(image.digest), "/bin/sh", "-c", "id -u app"]
    assert await asyncio.to_thread(subprocess.check_output, argv) == b"1000\n"
