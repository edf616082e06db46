import json
import os

import pytest

from pinfold.host.linux import loop
from pinfold.host.storage import drivers
from pinfold.host.storage.drivers import choose_driver
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.storage import DriverChoice
from tests.contract.storage.support import LIMIT, only

pytestmark = pytest.mark.anyio


@only("pool", "native")
async def test_asking_changes_nothing(disk, reopen, kind):
    before = os.listdir(disk)
    assert choose_driver(disk / "volumes") == DriverChoice("btrfs", recorded=False)
    assert os.listdir(disk) == before
    await reopen()
    assert choose_driver(disk / "volumes") == DriverChoice("btrfs", recorded=True)
    assert (disk / "volumes/pool.img").exists() == (kind == "pool")


@only("directory")
async def test_anyone_may_ask_but_only_root_may_enter(storage, disk, monkeypatch):
    monkeypatch.chdir(disk)
    os.seteuid(65534)
    try:
        chosen = choose_driver(disk.relative_to(disk) / "volumes")
        with pytest.raises(PermissionError):
            os.stat("volumes/slots")
    finally:
        os.seteuid(0)
    assert (chosen.driver, chosen.recorded) == ("directory", True)


@only("pool")
async def test_without_the_tools_auto_takes_directories_until_they_are_there(
    disk, reopen, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(drivers, "find_mkfs", lambda: None)
        assert "btrfs-progs" in choose_driver(disk / "volumes").fix
        with pytest.raises(UnavailableError, match="btrfs-progs"):
            await reopen(driver="btrfs")
        storage = await reopen()
        await storage.create("work", limit_bytes=LIMIT)
        await storage.close()
    with pytest.raises(UnavailableError, match="use the directory driver"):
        await reopen(driver="btrfs")
    storage = await reopen()
    assert (storage.report().driver, storage.volumes()) == ("directory", ["work"])
    await storage.delete("work")
    await storage.close()
    assert (await reopen()).report().driver == "btrfs"


@only("pool")
async def test_where_loop_devices_are_refused_auto_says_so(disk, reopen, monkeypatch):
    def refuse(_):
        raise PermissionError("no loop device for you")

    monkeypatch.setattr(loop, "open_loop", refuse)
    assert (await reopen()).report().driver == "directory"
    assert "no loop device for you" in choose_driver(disk / "volumes").problem
    assert not list(disk.glob("volumes/pool.*"))


@only("directory")
async def test_a_newer_format_is_refused(disk, reopen):
    (disk / "volumes").mkdir()
    (disk / "volumes/format.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(UnavailableError, match="Upgrade"):
        await reopen()


@only("pool")
async def test_a_pool_is_never_made_over_another(storage, disk, reopen):
    await storage.create("work", limit_bytes=LIMIT)
    await storage.close()
    (disk / "volumes/format.json").unlink()
    assert (await reopen()).volumes() == ["work"]
