"""This module names images. The built-in ones belong to every project, and the rest to one."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from pinfold.control.capacity.quotas import Quotas, require_disk_space
from pinfold.control.catalog import Catalog, Tables
from pinfold.control.concurrency import Background
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.machine import Host
from pinfold.model.errors import (
    InvalidRequestError,
    NotFoundError,
    StorageFullError,
    UnavailableError,
)
from pinfold.model.machine.images import BUILTIN_IMAGES, DEFAULT_IMAGE, Image, Progress
from pinfold.model.records import BaseImage, ImageName, new_id
from pinfold.model.units import now_ms

log = logging.getLogger(__name__)

_EVERYONE = ""
_VERCEL_DEFAULT = "vercel/sandbox/universal"
MAX_IMAGES = 1000


@dataclass(frozen=True, slots=True)
class NamedImage:
    """A named image is an image with the name that a project knows it by."""

    name: str
    image: Image
    created_at: int
    builtin: bool
    outdated: bool


@dataclass(slots=True)
class Images:
    """Gives images their names, and removes those that nothing names or uses."""

    _catalog: Catalog
    _host: Host
    _reclaimer: Reclaimer
    _quotas: Quotas
    _background: Background
    _before_removal: Callable[[str], Awaitable[None]]
    """A hook awaited with a digest before removal, to destroy the pool's sessions on that image."""
    _sweeping: asyncio.Lock = field(default_factory=asyncio.Lock)
    _arriving: int = 0

    def get(self, digest: str) -> Image:
        return self._host.images.get(digest)

    def pinned(
        self, project: str, image: BaseImage | str | None
    ) -> contextlib.AbstractAsyncContextManager[BaseImage]:
        """Pin an image during a block. Pass its name, or the `BaseImage` of a locked sandbox."""

        def find() -> BaseImage:
            if isinstance(image, BaseImage):
                return image
            found = find_image(self._catalog.read, project, image)
            return BaseImage(found.name, found.digest)

        return self._reclaimer.find_and_pin(find)

    def is_built_in(self, digest: str) -> bool:
        return bool(self._catalog.read.images.first(project=_EVERYONE, digest=digest))

    def visible_to(self, project: str) -> list[NamedImage]:
        rows = self._catalog.read.images
        names = rows.all(project=_EVERYONE) + rows.all(project=project)
        return [self._describe(name) for name in names]

    async def build(self, name: str, progress: Progress, *, rebuild: bool) -> NamedImage:
        """Build a built-in image that is missing or outdated. With `rebuild`, build it anyway."""
        built = self._catalog.read.images.first(project=_EVERYONE, name=name)
        kept = self._describe(built) if built and not rebuild else None
        if kept and not kept.outdated:
            return kept
        try:
            return await self._add(
                _EVERYONE, name, lambda: self._host.images.build(name, progress, rebuild=rebuild)
            )
        except (UnavailableError, StorageFullError) as error:
            # A machine without a network must still get through `setup`.
            if not kept:
                raise
            log.warning("the image %s stays as it is: %s", name, error.message)
            return kept

    async def pull(
        self,
        project: str,
        name: str,
        reference: str,
        progress: Progress,
        credentials: tuple[str, str] | None,
    ) -> NamedImage:
        return await self._add(
            project,
            name,
            lambda: self._host.images.pull(reference, progress, credentials=credentials),
        )

    async def import_archive(
        self, project: str, name: str, source: AsyncIterable[bytes]
    ) -> NamedImage:
        return await self._add(project, name, lambda: self._host.images.import_archive(source))

    async def remove(self, project: str, name: str) -> NamedImage:
        found = find_image(self._catalog.read, project, name)
        if found.project == _EVERYONE:
            raise InvalidRequestError(f"name: {name!r} is built in, and cannot be removed.")
        described = self._describe(found)
        await self._catalog.write(lambda t: t.images.delete(id=found.id))
        await self.sweep()
        return described

    @contextlib.asynccontextmanager
    async def arriving(self) -> AsyncIterator[None]:
        """Hold off sweeps while an image arrives: it cannot be pinned until its digest is known."""
        async with self._sweeping:
            self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    async def orphans(self) -> list[str]:
        """List the digests of the stored images that nothing names or uses."""
        if self._arriving:
            return []
        # Most images have a name, which spares the search of every sandbox and snapshot.
        named = {digest for (digest,) in self._catalog.read.images.values("digest")}
        nameless = set(self._host.images.digests()) - named
        return await self._reclaimer.unused(nameless, self._named_digests) if nameless else []

    async def sweep(self) -> None:
        async with self._sweeping:
            for digest in await self.orphans():
                await self._before_removal(digest)
                await self._host.images.remove(digest)

    def _named_digests(self) -> list[str]:
        read = self._catalog.read
        # These are in the order that an image passes through them, so that none is missed.
        named = read.images.values("digest") + read.sandboxes.values("image_digest")
        for rows in (read.sessions, read.snapshots):
            named += rows.values("image_digest", where=rows.c.volume > "")
        return [digest for (digest,) in named]

    async def _add(
        self, project: str, name: str, fetch: Callable[[], Awaitable[Image]]
    ) -> NamedImage:
        if project != _EVERYONE and _canonical(name) in BUILTIN_IMAGES:
            raise InvalidRequestError(f"name: {name!r} is a built-in image's. Pick another.")
        _require_room(self._catalog.read, project)
        require_disk_space(self._host.volumes)
        if project != _EVERYONE:
            self._quotas.require_storage(project)
        async with self.arriving():
            image = await fetch()
            record = ImageName(new_id("img"), project, _canonical(name), image.digest, now_ms())

            def replace(tables: Tables) -> None:
                tables.images.delete(project=project, name=record.name)
                _require_room(tables, project)  # Others may have been added during the fetch.
                tables.images.insert(record)

            await self._catalog.write(replace)
        self._background.start(self.sweep())
        return self._describe(record)

    def _describe(self, name: ImageName) -> NamedImage:
        image = self._host.images.get(name.digest)
        builtin = name.project == _EVERYONE
        outdated = builtin and self._host.images.is_outdated(name.name, name.digest)
        return NamedImage(name.name, image, name.created_at, builtin, outdated)


def find_image(tables: Tables, project: str, name: str | None) -> ImageName:
    """Look up an image that a project may use. With no name, that is the default image."""
    name = name or DEFAULT_IMAGE
    builtin = _canonical(name) in BUILTIN_IMAGES
    owner = _EVERYONE if builtin else project
    if found := tables.images.first(project=owner, name=_canonical(name)):
        return found
    remedy = "Run `pinfold setup`" if builtin else "Get it with `pinfold image pull` or `import`"
    raise NotFoundError(f"image: there is no image {name!r}. {remedy}.", code="image_not_found")


def _require_room(tables: Tables, project: str) -> None:
    if tables.images.count(project=project) >= MAX_IMAGES:
        raise InvalidRequestError(f"The project has {MAX_IMAGES:,} images. Remove some.")


def _canonical(name: str) -> str:
    name = name.removesuffix(":latest")
    return DEFAULT_IMAGE if name == _VERCEL_DEFAULT else name
