"""What the guest reads of a stage's files for `COPY --from`."""

import os

import anyio
import pytest

from pinfold.host.guest import GUEST_PROGRAM
from pinfold.host.linux import btrfs
from pinfold.model.units import MIB
from tests.support.mounts import private_mounts

pytestmark = pytest.mark.anyio


async def test_files_that_share_an_inode_number_by_chance_are_not_linked(tmp_path):
    """An overlay shows two subvolumes of one btrfs as one device, though each counts from 256."""
    async with private_mounts(tmp_path) as mounts:
        disk = mounts.disk("btrfs", 128 * MIB)
        for name in ("image", "volume"):
            btrfs.create_subvolume(disk / name)
            (tree := disk / name / "upper").mkdir()
            (tree / name).write_text(f"from the {name}")
            os.link(tree / name, tree / f"{name}-twin")
        root = mounts.overlay(disk / "image/upper", disk / "volume")
        assert (root / "image").samefile(root / "volume")
        done = await anyio.run_process([GUEST_PROGRAM, "gather", root], input=b"fr\0/\0\0")
    assert [done.stdout.count(b"from the " + name) for name in (b"image", b"volume")] == [1, 1]
