import os

import pytest

from pinfold.host.trees.archive import export_tree, import_tree
from pinfold.host.trees.copy import copy_tree
from pinfold.host.trees.diff import diff_trees
from pinfold.host.trees.measure import measure_tree
from pinfold.host.trees.remove import remove_tree
from pinfold.model.units import MIB
from tests.support.trees import IDS, deep_leaf, directory, make_deep_tree

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_every_walk_reaches_past_path_max(top):
    depth = 10_000
    tree, copy, imported = (directory(top / name) for name in ("tree", "copy", "imported"))
    make_deep_tree(tree, depth)
    assert await measure_tree(tree) > depth * 512

    await copy_tree(tree, copy)
    assert deep_leaf(copy, depth) == (b"bottom", 2)

    archive = export_tree(tree, IDS, layer=False)
    await import_tree(imported, IDS, archive, layer=False, max_bytes=16 * MIB)
    assert deep_leaf(imported, depth) == (b"bottom", 2)

    (copy / "top-link").write_text("changed")
    diff = await diff_trees(tree, copy, limit=10)
    assert [change.path for change in diff.changes] == [r"\xff/" * depth + "leaf", "top-link"]

    await remove_tree(tree)
    assert not os.path.lexists(tree)
