import contextlib

import pytest

from pinfold.host.linux import btrfs
from pinfold.host.storage.drivers import open_storage
from pinfold.model.units import GIB, MIB
from tests.support.mounts import private_mounts


@pytest.fixture
async def mounts(tmp_path):
    async with private_mounts(tmp_path) as mounts:
        yield mounts


@pytest.fixture(params=["directory", "pool", "native", "native with quotas"])
def kind(request):
    return request.param


@pytest.fixture
def disk(mounts, kind):
    disk = mounts.disk("btrfs" if kind.startswith("native") else "ext4", GIB // 2)
    if kind == "native with quotas":
        btrfs.enable_simple_quotas(disk)
    return disk


@pytest.fixture
async def reopen(disk, kind):
    """Opens a storage that is closed after the test."""
    async with contextlib.AsyncExitStack() as opened:

        async def reopen(root=disk / "volumes", driver=None):
            driver = driver or ("directory" if kind == "directory" else "auto")
            storage = await open_storage(root, driver=driver, reserve_bytes=96 * MIB)
            opened.push_async_callback(storage.close)
            return storage

        yield reopen


@pytest.fixture
async def storage(reopen):
    return await reopen()
