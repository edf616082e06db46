"""Images that are made from another image and a layer, which an import may have forged."""

import json
import os
import shutil

import pytest

from pinfold.host.images.jobs.scrub import Traces
from pinfold.model.errors import StorageFullError, TooLargeError
from pinfold.model.machine.image_config import ImageConfig
from pinfold.model.units import MIB
from tests.support import oci
from tests.system.images.support import leftovers, listing

pytestmark = pytest.mark.anyio

BASE = oci.layer(
    oci.file("usr/shared", "base"),
    oci.file("usr/replaced", "base"),
    oci.file("usr/own", "base"),
    oci.file("usr/first", "base"),
    oci.hard_link("second", "usr/first"),
    oci.file("etc/crontab", bytes(MIB)),
    oci.symlink("out", "/"),
    oci.symlink("up", ".."),
)


@pytest.fixture
async def base(store, tmp_path):
    """Some of its files have names outside it, as a built-in image's do."""
    image = await store.import_archive(oci.chunks(oci.oci_archive(BASE)))
    for name in ("usr/shared", "usr/replaced", "etc/crontab"):
        os.link(store.rootfs(image.digest) / name, tmp_path / name.replace("/", "-"))
    return image


@pytest.fixture
def upper(tmp_path):
    (tmp_path / "upper").mkdir()
    return tmp_path / "upper"


@pytest.fixture
def derive(store, base, upper):
    async def derive():
        image = await store.derive(base.digest, ImageConfig(), "change", upper, Traces())
        return store.rootfs(image.digest)

    return derive


def renamed(directory, old_name):
    directory.mkdir()
    os.setxattr(directory, "trusted.overlay.redirect", old_name.encode())


async def test_a_shared_file_is_linked_and_never_written(store, base, upper, derive):
    (upper / "usr").mkdir()
    (upper / "usr/replaced").write_text("layer")
    (upper / "usr/replaced").chmod(0o600)
    below, tree = store.rootfs(base.digest), await derive()
    assert (tree / "usr/shared").samefile(below / "usr/shared")
    assert (tree / "usr/replaced").read_text() == "layer"
    assert (below / "usr/replaced").read_text() == "base"
    assert (below / "usr/replaced").stat().st_mode & 0o777 == 0o644
    assert (tree / "etc/crontab").stat().st_nlink == 1
    await store.remove(base.digest)
    assert (tree / "usr/shared").read_text() == "base"


async def test_other_files_keep_their_count_of_links_in_both_images(store, base, derive):
    for tree in (await derive(), store.rootfs(base.digest)):
        counts = [(tree / name).lstat().st_nlink for name in ("usr/own", "out", "second")]
        assert counts == [1, 1, 2]
        assert (tree / "second").samefile(tree / "usr/first")


async def test_no_directory_of_a_layer_leads_out_of_the_base(upper, derive):
    for number, old_name in enumerate(["..", "/..", "/up", "/out", "/out/image", "/usr/../.."]):
        renamed(upper / f"d{number}", old_name)
    (upper / "up").mkdir()
    (upper / "up/image.json").write_text("forged")
    tree = await derive()
    assert [path for path in listing(tree) if path.startswith("d") and "/" in path] == []
    assert json.loads((tree.parent / "image.json").read_text())
    assert os.listxattr(tree / "d0") == []


async def test_a_directory_under_many_names_takes_its_room_once(upper, derive):
    for number in range(40):
        renamed(upper / str(number), "/etc")
    assert len({each.stat().st_ino for each in (await derive()).glob("*/crontab")}) == 1


async def test_a_directory_under_many_names_uses_up_no_links(store, base, upper, derive):
    for number in range(40):
        renamed(upper / str(number), "/usr")
    await derive()
    assert (store.rootfs(base.digest) / "usr/shared").stat().st_nlink == 3


@pytest.mark.slow
async def test_a_file_with_all_the_names_that_it_may_have_is_copied(store, base, derive, tmp_path):
    shared = store.rootfs(base.digest) / "usr/shared"
    (tmp_path / "names").mkdir()
    with pytest.raises(OSError, match="Too many links"):  # noqa: PT012
        for number in range(1 << 17):
            os.link(shared, tmp_path / f"names/{number}")
    assert ((await derive()) / "usr/shared").read_text() == "base"


async def test_an_image_past_the_limit_leaves_nothing(store, base, upper, derive, root):
    with (upper / "holes").open("wb") as file:
        file.truncate(17 * MIB)
    with pytest.raises(TooLargeError, match="limit of 16M"):
        await derive()
    assert store.digests() == [base.digest]
    assert list(root.glob("sha256/*/drafts/*")) == []


async def test_a_copy_leaves_the_disk_its_reserve(open_store, base, root):
    store = open_store(spare_bytes=shutil.disk_usage(root).total)
    with pytest.raises(StorageFullError, match="too little room"):
        await store.derive(base.digest, ImageConfig(), "change", None, Traces())
    assert list(root.glob("sha256/*/drafts/*")) == []


async def test_a_start_removes_the_drafts_of_a_killed_server(open_store, base, root):
    (draft := leftovers(root)[0] / "drafts/unfinished/rootfs").mkdir(parents=True)
    assert open_store().digests() == [base.digest]
    assert not draft.parent.exists()


async def test_an_image_of_the_first_release_keeps_its_digest(open_store, store, tmp_path, root):
    record = {"layers": ["a"], "user": "app", "env": {"PATH": "/b", "A": "1"}, "cwd": "/c"}
    digest = oci.digest_of(b'[["a"],"app",[["A","1"],["PATH","/b"]],"/c"]')
    (place := root / "sha256" / digest.removeprefix("sha256:") / "rootfs").mkdir(parents=True)
    (place.parent / "image.json").write_text(json.dumps(record | {"size_bytes": 0}))
    image = (old := open_store()).get(digest)
    assert image.config == ImageConfig("app", ("PATH=/b", "A=1"), "/c")
    elsewhere = open_store(tmp_path / "elsewhere")
    assert await elsewhere.restore(image, ["a"], old.export_flat(digest), earlier=None) == image
