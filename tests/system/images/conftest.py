import subprocess

import pytest

from pinfold.host.images.store import ImageStore
from pinfold.model.units import MIB
from tests.support import oci
from tests.system.images.support import IDS


@pytest.fixture
def root(tmp_path):
    yield tmp_path / "images"
    # pytest's own clean-up recurses, and some of these trees are too deep for it.
    subprocess.run(["rm", "-rf", tmp_path / "images"], check=True)


@pytest.fixture
def open_store(root, tmp_path):
    def open_store(root=root, max_bytes=16 * MIB, **options):
        return ImageStore(root, IDS, cache=tmp_path / "cache", max_bytes=max_bytes, **options)

    return open_store


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def unpack(store):
    """Import layers, and return the image's tree."""

    async def unpack(*layers, **options):
        image = await store.import_archive(oci.chunks(oci.oci_archive(*layers, **options)))
        return store.rootfs(image.digest)

    return unpack


@pytest.fixture
def refuse(store, root):
    """Import an archive that must fail with `kind`, and leave no trace."""

    async def refuse(archive, kind, match):
        before = sorted(root.glob("*/*"))
        with pytest.raises(kind, match=match) as caught:
            await store.import_archive(oci.chunks(archive))
        assert sorted(root.glob("*/*")) == before
        caught.value.message.encode()

    return refuse
