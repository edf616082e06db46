"""Names images. Built-in and shared ones belong to everyone, and the rest to a project."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from pinfold.control.capacity.quotas import Quotas, require_disk_space
from pinfold.control.catalog import Catalog, Tables
from pinfold.control.concurrency import Background
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.images.tools import Wiring
from pinfold.host.machine import Host
from pinfold.model.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    StorageFullError,
    UnavailableError,
)
from pinfold.model.machine.images import BUILTIN_IMAGES, DEFAULT_IMAGE, Image, Progress
from pinfold.model.records import BaseImage, DefaultImage, ImageName, new_id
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
    shared: bool
    default: bool
    """Whether the project's sandboxes get it if they ask for no image."""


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

    @contextlib.asynccontextmanager
    async def empty(self) -> AsyncIterator[BaseImage]:
        """Pin the image that has no files during a block."""
        with contextlib.ExitStack() as pin:
            async with self.arriving():
                digest = (await self._host.images.empty()).digest
                pin.enter_context(self._reclaimer.pinned(digest))
            yield BaseImage("scratch", digest)

    def is_built_in(self, digest: str) -> bool:
        """Say whether Pinfold itself built an image, whose programs can therefore be trusted."""
        named = self._catalog.read.images.all(project=_EVERYONE, digest=digest)
        return any(each.name in BUILTIN_IMAGES for each in named)

    def find(self, project: str, name: str | None) -> NamedImage:
        return self._describe(find_image(self._catalog.read, project, name), project)

    def visible_to(self, project: str) -> list[NamedImage]:
        rows = self._catalog.read.images
        own = rows.all(project=project)
        taken = {each.name for each in own}
        common = [each for each in rows.all(project=_EVERYONE) if each.name not in taken]
        return [self._describe(name, project) for name in common + own]

    async def build(self, name: str, progress: Progress, *, rebuild: bool) -> NamedImage:
        """Build a built-in image that is missing or outdated. With `rebuild`, build it anyway."""
        built = self._catalog.read.images.first(project=_EVERYONE, name=name)
        kept = self._describe(built) if built and not rebuild else None
        if kept and not kept.outdated:
            return kept
        try:
            return await self.add(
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
        wiring: Wiring | None,
    ) -> NamedImage:
        return await self.add(
            project,
            name,
            lambda: self._host.images.pull(
                reference, progress, credentials=credentials, wiring=wiring
            ),
        )

    async def import_archive(
        self, project: str, name: str, source: AsyncIterable[bytes]
    ) -> NamedImage:
        return await self.add(project, name, lambda: self._host.images.import_archive(source))

    def check_name(self, project: str, name: str) -> None:
        """Refuse a name that could not be given just now, before any work is done for it."""
        if project != _EVERYONE:
            _refuse_builtin(name)
        _require_room(self._catalog.read, project, name)

    async def add(
        self, project: str, name: str, fetch: Callable[[], Awaitable[Image]]
    ) -> NamedImage:
        """Give a name to the image that `fetch` stores, in place of any that had the name."""
        self.check_name(project, name)
        require_disk_space(self._host.volumes)
        if project != _EVERYONE:
            self._quotas.require_storage(project)
        async with self.arriving():
            record = await self._record(project, name, (await fetch()).digest)
        self._background.start(self.sweep())
        return self._describe(record)

    async def give_name(self, project: str, name: str, digest: str) -> NamedImage:
        """Name a stored image, which the caller has pinned. If it has the name, do nothing."""
        rows = self._catalog.read.images
        if named := rows.first(project=project, name=_canonical(name), digest=digest):
            return self._describe(named)

        async def stored() -> Image:
            return self.get(digest)

        return await self.add(project, name, stored)

    async def remove(self, project: str, name: str) -> NamedImage:
        found = find_image(self._catalog.read, project, name)
        if found.project == _EVERYONE and found.name not in BUILTIN_IMAGES:
            raise InvalidRequestError(
                f"name: {name!r} is shared with all projects. An operator can remove it, with "
                "`pinfold image unshare`."
            )
        return await self._forget(found)

    async def share(self, project: str, name: str, shared_name: str) -> NamedImage:
        """Give every project the image that has a name in one project now.

        It does not follow that name later, or the project could change what all others run.
        """
        _refuse_builtin(shared_name)
        async with self.pinned(project, name) as image:
            record = await self._record(_EVERYONE, shared_name, image.digest)
        self._background.start(self.sweep())
        return self._describe(record)

    async def unshare(self, name: str) -> NamedImage:
        if found := self._catalog.read.images.first(project=_EVERYONE, name=_canonical(name)):
            return await self._forget(found)
        raise NotFoundError(
            f"name: no image is shared as {name!r}. See `pinfold image ls`.", code="image_not_found"
        )

    async def set_default(self, project: str, name: str) -> NamedImage:
        """Have a project's sandboxes get whichever image has a name, if they ask for none."""

        def replace(tables: Tables) -> ImageName:
            found = find_image(tables, project, name)
            tables.default_images.delete(project=project)
            if found.name != DEFAULT_IMAGE:
                tables.default_images.insert(DefaultImage(new_id("img"), project, found.name))
            return found

        return self._describe(await self._catalog.write(replace), project)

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

    async def _record(self, project: str, name: str, digest: str) -> ImageName:
        record = ImageName(new_id("img"), project, _canonical(name), digest, now_ms())

        def replace(tables: Tables) -> None:
            _require_room(tables, project, name)  # Others may have been added meanwhile.
            tables.images.delete(project=project, name=record.name)
            tables.images.insert(record)

        await self._catalog.write(replace)
        return record

    async def _forget(self, named: ImageName) -> NamedImage:
        if named.name in BUILTIN_IMAGES:
            raise InvalidRequestError(f"name: {named.name!r} is built in, and cannot be removed.")
        described = self._describe(named)

        def delete(tables: Tables) -> None:
            tables.images.delete(id=named.id)
            for default in tables.default_images.all(name=named.name):
                if not _look_up(tables, default.project, default.name):
                    raise ConflictError(
                        f"name: {named.name!r} is the default image of the project "
                        f"{default.project!r}. An operator must first choose another, with "
                        "`pinfold image default`.",
                        code="image_is_default",
                    )

        await self._catalog.write(delete)
        await self.sweep()
        return described

    def _describe(self, name: ImageName, project: str | None = None) -> NamedImage:
        """Describe an image as `project` sees it, which is by default its owner."""
        image, builtin = self._host.images.get(name.digest), name.name in BUILTIN_IMAGES
        return NamedImage(
            name.name,
            image,
            name.created_at,
            builtin=builtin,
            outdated=builtin and self._host.images.is_outdated(name.name, name.digest),
            shared=name.project == _EVERYONE and not builtin,
            default=name.name == _default_of(self._catalog.read, project or name.project),
        )


def find_image(tables: Tables, project: str, name: str | None) -> ImageName:
    """Look up an image that a project may use. With no name, that is the project's default."""
    name = name or _default_of(tables, project)
    if found := _look_up(tables, project, _canonical(name)):
        return found
    remedy = "Get it with `pinfold image build`, `pull` or `import`"
    if _canonical(name) in BUILTIN_IMAGES:
        remedy = "Run `pinfold setup`"
    raise NotFoundError(f"image: there is no image {name!r}. {remedy}.", code="image_not_found")


def _look_up(tables: Tables, project: str, name: str) -> ImageName | None:
    """Find a project's own image, or else a shared one: sharing changes no project's images."""
    own = None if name in BUILTIN_IMAGES else tables.images.first(project=project, name=name)
    return own or tables.images.first(project=_EVERYONE, name=name)


def _default_of(tables: Tables, project: str) -> str:
    chosen = tables.default_images.first(project=project)
    return chosen.name if chosen else DEFAULT_IMAGE


def _refuse_builtin(name: str) -> None:
    if _canonical(name) in BUILTIN_IMAGES:
        raise InvalidRequestError(f"name: {name!r} is a built-in image's. Pick another.")


def _require_room(tables: Tables, project: str, name: str) -> None:
    is_new = not tables.images.exists(project=project, name=_canonical(name))
    if is_new and tables.images.count(project=project) >= MAX_IMAGES:
        owner = "server shares" if project == _EVERYONE else "project has"
        raise InvalidRequestError(f"The {owner} {MAX_IMAGES:,} images. Remove some.")


def _canonical(name: str) -> str:
    name = name.removesuffix(":latest")
    return DEFAULT_IMAGE if name == _VERCEL_DEFAULT else name
