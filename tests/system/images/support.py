import asyncio
import os
from pathlib import Path

from pinfold.host.ids import IdRange
from pinfold.host.images.jobs import layers, rootfs

IDS = IdRange(0x7FFE_0000, 0x3FE0_0000)
"""Above every range that a home can claim."""


def apply_layers_on_small_budgets(**arguments):
    """Runs in the helper. The real limits take a minute to reach."""
    rootfs.MAX_ENTRIES, rootfs.MAX_PATH_BYTES = 100, 1 << 20
    return layers.apply_layers(**arguments)


def listing(tree):
    return sorted(str(path.relative_to(tree)) for path in tree.rglob("*"))


def leftovers(root):
    return sorted(root.glob("*/*"))


def descendants(pid=None):
    """Zombies included."""
    children = []
    for path in Path(f"/proc/{pid or os.getpid()}/task").glob("*/children"):
        children += map(int, path.read_text().split())
    return {*children, *(each for child in children for each in descendants(child))}


async def until(condition):
    async with asyncio.timeout(30):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return result


async def cancel_insistently(task):
    """At each turn of the loop, as anyio's cancel scopes do."""
    while task.cancel():  # noqa: ASYNC110
        await asyncio.sleep(0)
    assert task.cancelled()
