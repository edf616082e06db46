"""Keeps the unpacked images on disk, each in a directory named after its digest."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from pinfold.host.cancellation import uninterrupted
from pinfold.host.images.blueprint import ImageSettings, image_digest
from pinfold.host.images.scratch import scratch_directory
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.syscalls import syncfs
from pinfold.host.trees.remove import remove_tree
from pinfold.model.errors import NotFoundError, UnavailableError
from pinfold.model.io.durable import sync_directory, write_durably
from pinfold.model.machine.image_config import ImageConfig
from pinfold.model.machine.images import Image

FORMAT_VERSION = 1
ROOTFS = "rootfs"
_RECORD = "image.json"
_DRAFTS = "drafts"
_BUILTIN_MARKS = Path("etc/pinfold-recipe"), Path("etc/sudoers.d/pinfold")


class ImageDirectory:
    """Holds a home's images. Each is added or removed by one rename, so none is ever partial."""

    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The trees hold setuid programs, which no host user may reach.
        root.chmod(0o700)
        _check_format(root / "format")
        self._by_digest = root / "sha256"
        self.work = root / "work"
        # In a thread, because the caller may or may not be inside an event loop.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            for unfinished in (self.work, *self._by_digest.glob(f"*/{_DRAFTS}/*")):
                thread.submit(asyncio.run, remove_tree(unfinished)).result()
        self.work.mkdir()
        self._by_digest.mkdir(exist_ok=True)
        sync_directory(root)
        sync_directory(root.parent)
        self._changing = asyncio.Lock()
        self._images: dict[str, Image] = {}
        self._diff_ids: dict[str, list[str]] = {}
        for place in self._by_digest.iterdir():
            self._load(place)

    def __contains__(self, digest: str) -> bool:
        return digest in self._images

    def digests(self) -> list[str]:
        return sorted(self._images)

    def get(self, digest: str) -> Image:
        if digest not in self._images:
            raise NotFoundError(f"There is no image {digest[:80]!r}. Pull or import it first.")
        return self._images[digest]

    def rootfs(self, digest: str) -> Path:
        return self._place(self.get(digest).digest) / ROOTFS

    def diff_ids(self, digest: str) -> Sequence[str]:
        return self._diff_ids[digest]

    def scratch(self) -> contextlib.AbstractAsyncContextManager[Path]:
        """Give a directory to work in, which the next start removes if this process dies."""
        return scratch_directory(self.work)

    def scratch_beside(self, digest: str) -> contextlib.AbstractAsyncContextManager[Path]:
        """Give such a directory within an image's own, so that a job that links sees no other."""
        (drafts := self.rootfs(digest).with_name(_DRAFTS)).mkdir(exist_ok=True)
        return scratch_directory(drafts)

    async def add(
        self, stage: Path, diff_ids: Sequence[str], settings: ImageSettings, size_bytes: int
    ) -> Image:
        """Make an image of `stage`, a scratch directory with the finished tree in its `rootfs`.

        `diff_ids` must cover every layer of the tree, and the caller must have verified them.
        If an image with the same digest exists already, it is returned instead.
        """
        if (digest := image_digest(diff_ids, settings)) in self:
            return self.get(digest)
        record = {
            "layers": list(diff_ids),
            "user": settings.user,
            "env": dict(settings.env),
            "cwd": settings.cwd,
            "size_bytes": size_bytes,
            "config": settings.config.to_oci(),
            "author": settings.config.author,
        }
        (stage / _RECORD).write_text(json.dumps(record, indent=2))
        await sync_tree(stage)
        return await uninterrupted(self._enter(stage, digest))

    async def remove(self, digest: str) -> None:
        async with self.scratch() as trash:
            await uninterrupted(self._leave(digest, trash))

    async def _enter(self, stage: Path, digest: str) -> Image:
        async with self._changing:
            if digest not in self:
                place = stage.replace(self._place(digest))
                await asyncio.to_thread(sync_directory, self._by_digest)
                self._load(place)
            return self.get(digest)

    async def _leave(self, digest: str, trash: Path) -> None:
        async with self._changing:
            if digest in self:
                self._place(digest).replace(trash)
                del self._images[digest], self._diff_ids[digest]
                # Without this sync, a crash could bring the name back, with some of its files gone.
                await asyncio.to_thread(sync_directory, self._by_digest)

    def _place(self, digest: str) -> Path:
        return self._by_digest / digest.removeprefix("sha256:")

    def _load(self, place: Path) -> None:
        digest = f"sha256:{place.name}"
        try:
            record = json.loads((place / _RECORD).read_bytes())
            self._diff_ids[digest] = record["layers"]
            user, env, cwd = record["user"], record["env"], record["cwd"]
            config = ImageConfig.plain(user, env, cwd)
            if "config" in record:
                config = ImageConfig.from_oci(record["config"], author=record["author"])
            self._images[digest] = Image(
                digest, user, env, cwd, record["size_bytes"], config, _has_marks(place / ROOTFS)
            )
        except (OSError, ValueError, KeyError) as error:
            raise UnavailableError(
                f"The image in {place} is damaged ({error}). Restore or remove that directory."
            ) from error


async def sync_tree(path: Path) -> None:
    """Make a tree durable by syncing its filesystem, which costs far less than 30,000 fsyncs."""

    def sync() -> None:
        with closing_fd(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)) as fd:
            syncfs(fd)

    await asyncio.to_thread(sync)


def _has_marks(rootfs: Path) -> bool:
    """Say whether a tree has a file that only the built-in images bring. No link is followed."""
    return any(
        not any((rootfs / each).is_symlink() for each in (*reversed(mark.parents), mark))
        and (rootfs / mark).is_file()
        for mark in _BUILTIN_MARKS
    )


def _check_format(marker: Path) -> None:
    if not marker.exists():
        write_durably(marker, f"{FORMAT_VERSION}\n".encode())
    elif (found := marker.read_text().strip()) != str(FORMAT_VERSION):
        raise UnavailableError(
            f"The images in {marker.parent} are in format {found}, but this Pinfold reads format "
            f"{FORMAT_VERSION}. Upgrade Pinfold, or use another PINFOLD_HOME."
        )
