"""Assembles the built-in images from cached layers, sharing their files."""

import asyncio
import math
import time
from collections.abc import Sequence
from pathlib import Path

from pinfold.host.cancellation import uninterrupted
from pinfold.host.ids import IdRange
from pinfold.host.images.blueprint import Layer, digest_of, image_digest
from pinfold.host.images.builtin.account import RECIPE_FILE, REVISION, DefaultUser
from pinfold.host.images.builtin.cache import LayerCache, LayerRecipe
from pinfold.host.images.builtin.debian import DEBIAN
from pinfold.host.images.builtin.devtools import DEVTOOLS
from pinfold.host.images.builtin.interpreter import INTERPRETER
from pinfold.host.images.builtin.node import node_recipe
from pinfold.host.images.image_directory import ROOTFS, ImageDirectory, sync_tree
from pinfold.host.images.jobs.merge import NEVER_LINKED
from pinfold.host.images.tools import ToolError, find_tool, run_tool
from pinfold.host.images.unpack import Unpacker
from pinfold.model.errors import InvalidRequestError, NotFoundError, UnavailableError
from pinfold.model.io.durable import sync_directory
from pinfold.model.machine.images import DEFAULT_IMAGE, Image, Progress
from pinfold.model.units import GIB

_SHARED = (DEBIAN, DEVTOOLS, INTERPRETER)
_LEGACY = DefaultUser("vercel-sandbox", "/vercel/sandbox")
IMAGES: dict[str, tuple[Sequence[LayerRecipe], DefaultUser]] = {
    DEFAULT_IMAGE: ((*_SHARED, node_recipe(24)), DefaultUser("ubuntu", "/vercel")),
    "node24": ((*_SHARED, node_recipe(24)), _LEGACY),
    "node22": ((*_SHARED, node_recipe(22)), _LEGACY),
    "python3.13": ((*_SHARED, node_recipe(24)), _LEGACY),
}

_MAX_BYTES = 16 * GIB
"""The size limit of a built-in image. The operator's limit, for other images, may be too low."""
_REBUILD_ROUND_SECONDS = 15 * 60


class Builder:
    """Builds the built-in images. Those with the same first layers hard-link one tree, a base."""

    def __init__(
        self, bases: Path, images: ImageDirectory, ids: IdRange, cache: LayerCache
    ) -> None:
        bases.mkdir(exist_ok=True)
        self._bases = bases
        self._images = images
        self._unpacker = Unpacker(ids, _MAX_BYTES)
        self._cache = cache
        self._building = asyncio.Lock()
        self._rebuilt: dict[str, tuple[float, set[str]]] = {}
        """Maps each recipe to when it was last built here, and the images that used it since."""

    async def build(self, name: str, progress: Progress, *, rebuild: bool) -> Image:
        if name not in IMAGES:
            raise NotFoundError(
                f"There is no built-in image {name[:80]!r}. Choose from {', '.join(IMAGES)}."
            )
        async with self._building:
            try:
                return await self._assemble(name, progress, rebuild)
            finally:
                await uninterrupted(self._drop_unused_bases())

    def is_outdated(self, name: str, digest: str) -> bool:
        """Say whether a built-in image was made by another recipe than this release's."""
        try:
            return (self._images.rootfs(digest) / RECIPE_FILE).read_text() != _recipe_of(name)
        except FileNotFoundError:
            return True

    def has_built(self, digest: str) -> bool:
        """Say whether an image is one layer on a base, as built-in images of any age are."""
        *lower, top = self._images.diff_ids(digest) or [""]
        return top.startswith("sha256:") and self._place(lower).exists()

    async def tidy(self) -> None:
        """Remove the bases that no image uses, unless a build is running, which will do so."""
        if not self._building.locked():
            async with self._building:
                await uninterrupted(self._drop_unused_bases())

    async def _assemble(self, name: str, progress: Progress, rebuild: bool) -> Image:
        recipes, account = IMAGES[name]
        async with self._cache.locked(progress):
            layers = [await self._layer(each, name, progress, rebuild) for each in recipes]
            base = await self._base(layers, progress)
        async with self._images.scratch() as stage, self._images.scratch() as extra:
            top = account.write_layer(base, extra / "account.tar", _recipe_of(name))
            diff_ids = [layer.diff_id for layer in (*layers, top)]
            if (digest := image_digest(diff_ids, account.settings)) in self._images:
                return self._images.get(digest)
            progress(f"Assembling the image {name}")
            await _link_tree(base, stage / ROOTFS)
            size = await self._unpacker.apply([top], stage / ROOTFS)
            return await self._images.add(stage, diff_ids, account.settings, size)

    async def _drop_unused_bases(self) -> None:
        while unused := set(self._bases.iterdir()) - self._used_bases():
            async with self._images.scratch() as trash:
                unused.pop().replace(trash)
                await asyncio.to_thread(sync_directory, self._bases)

    def _used_bases(self) -> set[Path]:
        chains = [self._images.diff_ids(digest) for digest in self._images.digests()]
        depth = max(len(recipes) for recipes, _ in IMAGES.values())
        return {self._place(chain[: end + 1]) for chain in chains for end in range(depth)}

    async def _layer(
        self, recipe: LayerRecipe, image: str, progress: Progress, rebuild: bool
    ) -> Layer:
        made_at, served = self._rebuilt.get(recipe.name, (-math.inf, set()))
        is_fresh = image not in served and time.monotonic() - made_at < _REBUILD_ROUND_SECONDS
        layer = self._cache.find(recipe)
        if layer is None or (rebuild and not is_fresh):
            layer, served = await self._cache.make(recipe, progress), set()
            self._rebuilt[recipe.name] = time.monotonic(), served
        served.add(image)
        return layer

    async def _base(self, layers: Sequence[Layer], progress: Progress) -> Path:
        place = self._place([layer.diff_id for layer in layers])
        if not place.exists():
            *lower, top = layers
            async with self._images.scratch() as stage:
                if lower:
                    await _link_tree(await self._base(lower, progress), stage / ROOTFS)
                progress(f"Unpacking the {top.path.name.partition('.')[0]} layer")
                try:
                    await self._unpacker.apply([top], stage / ROOTFS)
                except InvalidRequestError as error:
                    top.path.unlink()
                    raise UnavailableError(
                        f"The cached layer {top.path} was damaged and is now removed. Try again."
                    ) from error
                await sync_tree(stage)
                stage.replace(place)
        return place / ROOTFS

    def _place(self, diff_ids: Sequence[str]) -> Path:
        return self._bases / digest_of(" ".join(diff_ids).encode()).removeprefix("sha256:")


def _recipe_of(name: str) -> str:
    recipes, _ = IMAGES[name]
    return "".join(f"{each.name} {each.key}\n" for each in recipes) + f"account {REVISION}\n"


async def _link_tree(source: Path, target: Path) -> None:
    """Copy a tree, mostly as hard links. Use it only on built-in images: cp is not confined."""
    copy = find_tool("cp", package="coreutils")
    try:
        await run_tool([copy, "--archive", "--link", "--", str(source), str(target)])
        for own in (each for each in NEVER_LINKED if (source / each).is_dir()):
            options = "--archive", "--remove-destination", "--no-target-directory"
            await run_tool([copy, *options, "--", str(source / own), str(target / own)])
    except ToolError as error:
        raise UnavailableError(f"Could not link the files of {source}:\n{error}") from None
