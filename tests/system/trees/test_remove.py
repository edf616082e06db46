import os

import pytest

from pinfold.host.trees.remove import remove_tree
from tests.support.trees import directory, make_rich_tree

pytestmark = pytest.mark.anyio


def fill(root, files):
    for number in range(files):
        (root / str(number)).touch()


@pytest.mark.parametrize("files", [0, 600], ids=["small", "large"])
async def test_a_tree_goes_and_what_its_symlinks_name_stays(top, files):
    tree, precious = directory(top / "tree"), directory(top / "precious")
    (precious / "file").touch()
    make_rich_tree(tree)
    fill(tree, files)
    (tree / "shared/out").symlink_to(precious)
    (tree / "up").symlink_to("..")
    await remove_tree(tree)
    assert os.listdir(top) == ["precious"]
    assert os.listdir(precious) == ["file"]


async def test_a_missing_path_is_fine(top):
    await remove_tree(top / "missing/too")


async def test_a_symlink_at_the_top_is_not_followed(top):
    (directory(top / "precious") / "file").touch()
    (top / "link").symlink_to("precious")
    await remove_tree(top / "link")
    assert [path.name for path in top.rglob("*")] == ["precious", "file"]


async def test_a_mount_inside_is_not_emptied(top, mounts):
    drive = directory(top / "drive")
    (drive / "work").touch()
    mounts.bind(drive, directory(top / "tree") / "mounted")
    with pytest.raises(OSError, match="busy"):
        await remove_tree(top / "tree")
    assert (drive / "work").exists()
