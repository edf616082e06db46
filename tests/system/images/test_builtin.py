"""Caching, sharing and cancelling, with tiny layers in place of Debian's and Node's."""

import asyncio
import dataclasses
from pathlib import Path

import pytest

from pinfold.host.images.builtin import builder
from pinfold.host.images.builtin.cache import LayerRecipe
from pinfold.host.images.launcher import SCRATCH
from pinfold.host.images.tools import ToolError, run_tool
from pinfold.model.errors import NotFoundError, UnavailableError
from pinfold.model.machine.images import BUILTIN_IMAGES
from tests.support import oci
from tests.system.images.support import IDS, cancel_insistently, descendants, leftovers, until

pytestmark = pytest.mark.anyio


def substitute(monkeypatch, change):
    images = {
        name: ([change(recipe) for recipe in recipes], account)
        for name, (recipes, account) in builder.IMAGES.items()
    }
    monkeypatch.setattr(builder, "IMAGES", images)


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """The names of the layers that have been made, in order."""
    made = []

    def tiny(recipe):
        async def make(scratch, mirrors, progress):
            made.append(recipe.name)
            tables = ["passwd", "group", "shadow", "gshadow", "crontab"] * (recipe.name == "debian")
            entries = [oci.file(f"etc/{name}", "root\n", mode=0o640) for name in tables]
            (scratch / "tar").write_bytes(oci.layer(oci.file(recipe.name, str(made)), *entries))
            return scratch / "tar"

        return LayerRecipe(recipe.name, recipe.inputs, make)

    substitute(monkeypatch, tiny)
    return made


def test_every_built_in_image_has_a_recipe():
    assert tuple(builder.IMAGES) == BUILTIN_IMAGES


async def test_an_unknown_name_lists_the_choices(store):
    with pytest.raises(NotFoundError, match="node24"):
        await store.build("node7", print)


async def test_images_share_files_but_not_accounts(store, root):
    images = [await store.build(name, print) for name in ("default", "node22")]
    assert [(image.user, image.cwd) for image in images] == [
        ("ubuntu", "/vercel"),
        ("vercel-sandbox", "/vercel/sandbox"),
    ]
    default, legacy = trees = [store.rootfs(image.digest) for image in images]
    assert (default / "debian").samefile(legacy / "debian")
    assert [(tree / "etc/crontab").stat().st_nlink for tree in trees] == [1, 1]
    assert all(store.is_built_in(image.digest) for image in images)
    assert not (legacy / "node24").exists()
    for image, tree in zip(images, trees, strict=True):
        users = [line.split(":")[0] for line in (tree / "etc/passwd").read_text().splitlines()]
        assert users == ["root", image.user]
        assert (tree / image.cwd.lstrip("/")).stat().st_uid == IDS.base + 1000

    await store.remove(images[0].digest)
    assert (legacy / "debian").exists()
    await store.remove(images[1].digest)
    assert leftovers(root) == []


async def test_homes_share_one_build(store, open_store, tmp_path, made):
    stores = [store, store, open_store(tmp_path / "other")]
    images = await asyncio.gather(*(each.build("default", print) for each in stores))
    assert images == [images[0]] * 3
    assert made == ["debian", "devtools", "interpreter", "node24"]


async def test_a_round_of_rebuilds_makes_each_layer_once(store, tmp_path, made):
    old = await store.build("default", print)
    new = [await store.build(name, print, rebuild=True) for name in BUILTIN_IMAGES]
    assert made[4:] == ["debian", "devtools", "interpreter", "node24", "node22"]
    assert old not in new
    assert (store.rootfs(old.digest) / "debian").read_text() == "['debian']"
    assert len(list(tmp_path.glob("cache/layers/*.zst"))) == 5


async def test_a_changed_recipe_replaces_its_layer(store, tmp_path, made, monkeypatch):
    old = await store.build("default", print)
    assert not store.is_outdated("default", old.digest)
    substitute(monkeypatch, lambda recipe: dataclasses.replace(recipe, inputs="changed"))
    new = await store.build("default", print)
    assert [store.is_outdated("default", each.digest) for each in (old, new)] == [True, False]
    assert made == ["debian", "devtools", "interpreter", "node24"] * 2
    assert len(list(tmp_path.glob("cache/layers/*.zst"))) == 4


async def test_a_damaged_layer_is_dropped(store, open_store, tmp_path, root):
    await open_store(tmp_path / "other").build("default", print)
    next(tmp_path.glob("cache/layers/node24.*")).write_bytes(oci.layer(oci.file("planted")))
    with pytest.raises(UnavailableError, match="damaged"):
        await store.build("default", print)
    assert leftovers(root) == []
    await store.build("default", print)


async def test_a_cache_that_others_can_write_is_refused(store, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o777)
    with pytest.raises(UnavailableError, match="Other users can write"):
        await store.build("default", print)


async def test_a_cancelled_build_leaves_no_process_mount_or_file(store, tmp_path, monkeypatch):
    script = f"cd {SCRATCH}; mkdir m; mount -t tmpfs pinfold-test m; (setsid sleep 99 &); "
    lines = []

    async def hang(scratch, mirrors, progress):
        argv = ["/bin/sh", "-c", script + "echo ready; sleep 99"]
        await run_tool(argv, scratch=scratch, on_line=progress)

    substitute(monkeypatch, lambda recipe: dataclasses.replace(recipe, make=hang))
    before = descendants()
    task = asyncio.create_task(store.build("default", lines.append))
    await until(lambda: "ready" in lines)
    started = descendants() - before
    assert len(started) >= 4
    await cancel_insistently(task)
    assert not any(Path(f"/proc/{pid}").exists() for pid in started)
    assert "pinfold-test" not in Path("/proc/self/mounts").read_text()
    assert list(tmp_path.glob("cache/layers/work/*")) == []


async def test_a_failed_tool_reports_the_end_of_its_output():
    with pytest.raises(ToolError, match=r"1000\nlast$") as caught:
        await run_tool(["/bin/sh", "-c", "sleep 99 & seq 1000; printf last >&2; exit 3"])
    assert len(str(caught.value)) < 200
