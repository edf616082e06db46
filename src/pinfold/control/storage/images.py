"""The names of images. The built-in ones belong to every project; the rest to one."""

from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import dataclass

from pinfold.control.capacity.quotas import require_storage
from pinfold.control.catalog import Tables
from pinfold.control.context import Context
from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.model.images import BUILTIN_IMAGES, DEFAULT_IMAGE, Image, Progress
from pinfold.model.records import Base, ImageName, new_id
from pinfold.model.units import now_ms

_EVERYONE = ""
_VERCEL_DEFAULT = "vercel/sandbox/universal"
MAX_IMAGES = 1000


@dataclass(frozen=True, slots=True)
class NamedImage:
    name: str
    image: Image
    created_at: int
    builtin: bool


class Images:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._store = context.host.images

    def resolve(self, project: str, name: str | None) -> Base:
        found = self._find(project, name or DEFAULT_IMAGE)
        return Base(found.name, found.digest)

    def is_built_in(self, digest: str) -> bool:
        return bool(self._context.catalog.read.images.first(project=_EVERYONE, digest=digest))

    def visible_to(self, project: str) -> list[NamedImage]:
        rows = self._context.catalog.read.images
        names = rows.all(project=_EVERYONE) + rows.all(project=project)
        return [self._describe(name) for name in names]

    async def build(self, name: str, progress: Progress, *, rebuild: bool) -> NamedImage:
        built = self._context.catalog.read.images.first(project=_EVERYONE, name=name)
        if built and not rebuild:
            return self._describe(built)
        return await self._add(
            _EVERYONE, name, lambda: self._store.build(name, progress, rebuild=rebuild)
        )

    async def pull(
        self,
        project: str,
        name: str,
        reference: str,
        progress: Progress,
        credentials: tuple[str, str] | None,
    ) -> NamedImage:
        return await self._add(
            project, name, lambda: self._store.pull(reference, progress, credentials=credentials)
        )

    async def import_archive(
        self, project: str, name: str, source: AsyncIterable[bytes]
    ) -> NamedImage:
        return await self._add(project, name, lambda: self._store.import_archive(source))

    async def remove(self, project: str, name: str) -> NamedImage:
        found = self._find(project, name)
        if found.project == _EVERYONE:
            raise InvalidRequestError(f"name: {name!r} is built in, and cannot be removed.")
        described = self._describe(found)
        await self._context.catalog.write(lambda t: t.images.delete(id=found.id))
        await self._context.reclaimer.sweep_images()
        return described

    async def _add(
        self, project: str, name: str, fetch: Callable[[], Awaitable[Image]]
    ) -> NamedImage:
        if project != _EVERYONE and _canonical(name) in BUILTIN_IMAGES:
            raise InvalidRequestError(f"name: {name!r} is a built-in image's. Pick another.")
        if self._context.catalog.read.images.count(project=project) >= MAX_IMAGES:
            raise InvalidRequestError(f"The project has {MAX_IMAGES:,} images. Remove some.")
        self._context.require_room()
        if project != _EVERYONE:
            require_storage(self._context, project)
        async with self._context.reclaimer.image_arriving():
            image = await fetch()
            record = ImageName(new_id("img"), project, _canonical(name), image.digest, now_ms())

            def replace(tables: Tables) -> None:
                tables.images.delete(project=project, name=record.name)
                tables.images.insert(record)

            await self._context.catalog.write(replace)
        self._context.background.start(self._context.reclaimer.sweep_images())
        return self._describe(record)

    def _find(self, project: str, name: str) -> ImageName:
        builtin = _canonical(name) in BUILTIN_IMAGES
        owner = _EVERYONE if builtin else project
        if found := self._context.catalog.read.images.first(project=owner, name=_canonical(name)):
            return found
        remedy = (
            "Run `pinfold setup`" if builtin else "Get it with `pinfold image pull` or `import`"
        )
        raise NotFoundError(f"image: there is no image {name!r}. {remedy}.", code="image_not_found")

    def _describe(self, name: ImageName) -> NamedImage:
        image = self._store.get(name.digest)
        return NamedImage(name.name, image, name.created_at, name.project == _EVERYONE)


def _canonical(name: str) -> str:
    name = name.removesuffix(":latest")
    return DEFAULT_IMAGE if name == _VERCEL_DEFAULT else name
