"""A check and the act that follows it stay together, whatever else runs between them."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import pytest

from pinfold.control.capacity.quotas import Quotas
from pinfold.control.catalog import Catalog
from pinfold.control.concurrency import Background
from pinfold.control.events import notices
from pinfold.control.events.feed import Events
from pinfold.control.network import previews as previews_module
from pinfold.control.network.previews import Previews
from pinfold.control.settings import Settings
from pinfold.control.storage import images as images_module
from pinfold.control.storage.images import Images
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.vault import Vault
from pinfold.model.errors import InvalidRequestError
from pinfold.model.records import DriveVersion

pytestmark = pytest.mark.anyio

VERSION = DriveVersion("version", "drive", 1, "volume", 0, "import", None, 0)


class Volumes:
    def __init__(self):
        self.stored = {"volume"}

    def room(self):
        return SimpleNamespace(level="ok")

    async def delete(self, volume):
        self.stored.remove(volume)


@pytest.fixture
async def rig(tmp_path):
    events, background, volumes = Events(), Background(), Volumes()
    with contextlib.closing(
        Catalog(tmp_path / "c", Vault(tmp_path), Settings(), events)
    ) as catalog:
        reclaimer = Reclaimer(catalog, volumes, background)
        yield SimpleNamespace(**locals())
        await background.close()


def drop_version(tables):
    tables.versions.delete(id=VERSION.id)
    tables.released.append(VERSION.volume)


async def test_a_volume_that_loses_its_name_stays_until_its_finder_is_done(rig):
    await rig.catalog.write(lambda tables: tables.versions.insert(VERSION))
    async with rig.reclaimer.find_and_pin(rig.catalog.read.versions.first):
        await rig.reclaimer.commit(drop_version)
        assert rig.volumes.stored == {"volume"}
    await rig.background.wait()
    assert not rig.volumes.stored


async def test_a_volume_whose_writer_was_cancelled_is_kept_if_the_write_lands(rig):
    is_cancelled, go_on = threading.Event(), threading.Event()

    async def add():
        with rig.reclaimer.pinned("volume"):
            await rig.catalog.write(lambda t: go_on.wait() and t.versions.insert(VERSION))

    # The release must wait for this write, or it would rightly delete before the pin is taken.
    rig.catalog.write(lambda tables: is_cancelled.wait())
    release = asyncio.create_task(rig.reclaimer.release(["volume"]))
    adding = asyncio.create_task(add())
    await asyncio.sleep(0)
    adding.cancel()
    is_cancelled.set()
    await asyncio.wait([release], timeout=0.2)
    go_on.set()
    await release
    await rig.catalog.settle()
    await rig.background.wait()
    assert rig.volumes.stored == {"volume"}


async def test_a_transaction_is_announced_only_if_it_commits_even_to_no_caller(rig):
    notice = notices.Notice("drive.created", notices.Audience(), None, "")

    def fail(tables):
        tables.notices.append(notice)
        raise ValueError("refused")

    with pytest.raises(ValueError, match="refused"):
        await rig.catalog.write(fail)
    assert not rig.events.counts
    rig.catalog.write(lambda tables: tables.notices.append(notice)).cancel()
    await rig.catalog.settle()
    assert rig.events.counts == {"drive.created": 1}


async def test_images_that_arrive_together_stay_within_the_limit(rig, monkeypatch):
    monkeypatch.setattr(images_module, "MAX_IMAGES", 1)
    both_checked = asyncio.Barrier(2)

    async def import_archive(source):
        await both_checked.wait()
        return SimpleNamespace(digest=source)

    store = SimpleNamespace(import_archive=import_archive, get=str, digests=list)
    host = SimpleNamespace(images=store, volumes=rig.volumes)
    quotas = Quotas(Settings(), rig.catalog, store)
    images = Images(rig.catalog, host, rig.reclaimer, quotas, rig.background, None)
    imports = (images.import_archive("project", name, name) for name in "ab")
    outcomes = await asyncio.gather(*imports, return_exceptions=True)
    assert sum(isinstance(each, InvalidRequestError) for each in outcomes) == 1
    assert rig.catalog.read.images.count() == 1


def test_sandboxes_that_boot_together_stay_within_the_limit_on_previews(tmp_path, monkeypatch):
    monkeypatch.setattr(previews_module, "MAX_PREVIEWS", 3)
    previews = Previews(Vault(tmp_path))
    with contextlib.suppress(OSError), previews.exposing("failed", (1, 2, 3)):
        raise OSError
    with previews.exposing("first", (1, 2)):
        with pytest.raises(InvalidRequestError), previews.exposing("second", (1, 2)):
            pass
        assert not previews.by_subdomain
    with previews.exposing("first", (2, 3, 4)):
        pass
    assert [each.port for each in previews.by_subdomain.values()] == [2, 3, 4]
