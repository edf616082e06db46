"""The image store is the one interface to images."""

import contextlib
import errno
import functools
import hashlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Sequence
from pathlib import Path

from pinfold.host.ids import IdRange
from pinfold.host.images.blueprint import ImageSettings, image_digest
from pinfold.host.images.builtin.builder import Builder
from pinfold.host.images.builtin.cache import LayerCache
from pinfold.host.images.image_directory import ROOTFS, ImageDirectory
from pinfold.host.images.jobs.scrub import Traces
from pinfold.host.images.layout import LayerSource, stream_archive, write_directory
from pinfold.host.images.manifests import Files, read_blueprint, settings_of
from pinfold.host.images.registry import LAYOUT, Reference, RegistryClient
from pinfold.host.images.tools import Wiring
from pinfold.host.images.unpack import Unpacker
from pinfold.host.trees.archive import export_oci_layer, export_tree, import_tree, restore_tree
from pinfold.model.egress.policy import Mirror
from pinfold.model.errors import StorageFullError
from pinfold.model.machine.image_config import ImageConfig
from pinfold.model.machine.images import Image, Progress
from pinfold.model.units import format_size


class ImageStore:
    """Keeps unpacked images by digest. The caller tracks their names, and which are still needed.

    An image appears whole and synced to disk, or not at all; a call that fails or is cancelled
    leaves no partial work. Calls may overlap, but only one store may have `root` open: opening
    it removes unfinished work.
    """

    def __init__(
        self,
        root: Path,
        ids: IdRange,
        *,
        cache: Path,
        max_bytes: int,
        spare_bytes: int = 0,
        insecure_registries: Sequence[str] = (),
        mirrors: Sequence[Mirror] = (),
    ) -> None:
        self._ids = ids
        self.max_bytes = max_bytes
        self._images = ImageDirectory(root)
        self.work = self._images.work
        """The directory for drafts of files kept beside an image. The next start empties it."""
        self._unpacker = Unpacker(ids, max_bytes, spare_bytes)
        self._registries = RegistryClient(ids, max_bytes, tuple(insecure_registries))
        self._builder = Builder(root / "bases", self._images, ids, LayerCache(cache, mirrors))

    def __contains__(self, digest: str) -> bool:
        return digest in self._images

    async def build(self, name: str, progress: Progress, *, rebuild: bool = False) -> Image:
        """Build a built-in image, from cached layers where there are any.

        `rebuild` fetches current packages. Several rebuilds in a row share one fetch.
        """
        async with _naming_a_full_disk():
            return await self._builder.build(name, progress, rebuild=rebuild)

    def is_outdated(self, name: str, digest: str) -> bool:
        """Say whether `build` would make the built-in image `name` by a different recipe."""
        return self._builder.is_outdated(name, digest)

    def is_built_in(self, digest: str) -> bool:
        """Say whether `build` made an image, whatever name it has now."""
        return self._builder.has_built(digest)

    async def pull(
        self,
        reference: str,
        progress: Progress,
        *,
        credentials: tuple[str, str] | None = None,
        wiring: Wiring | None = None,
    ) -> Image:
        parsed = Reference.parse(reference)
        progress(f"Pulling {parsed}")
        async with _naming_a_full_disk(), self._images.scratch() as download:
            files = await self._registries.download(parsed, credentials, download, progress, wiring)
            progress(f"Unpacking {parsed}")
            return await self._add(files)

    async def import_archive(self, source: AsyncIterable[bytes]) -> Image:
        """Add the image in an OCI or Docker archive, which may be compressed with gzip or zstd."""
        async with _naming_a_full_disk(), self._images.scratch() as upload:
            return await self._add(await self._unpacker.split(source, upload / "files"))

    async def empty(self) -> Image:
        """Return the image that has no files, from which `FROM scratch` starts."""
        settings = settings_of(ImageConfig())
        if (digest := image_digest([], settings)) in self._images:
            return self.get(digest)
        async with _naming_a_full_disk(), self._images.scratch() as stage:
            self._unpacker.make_root(stage / ROOTFS)
            return await self._images.add(stage, [], settings, 0)

    def find_derived(self, base: str, config: ImageConfig, change: str | None) -> Image | None:
        """Return the image that `derive` would make, if it is here already."""
        digest = image_digest(self._layers_with(base, change), settings_of(config))
        return self.get(digest) if digest in self._images else None

    async def derive(
        self,
        base: str,
        config: ImageConfig,
        change: str | None,
        upper: Path | None,
        traces: Traces,
    ) -> Image:
        """Add an image with the files of `base`, as an overlay's upper layer changes them.

        `change` is a name that no other layer ever has. It takes the place of the layer's hash.
        """
        settings, layers = settings_of(config), self._layers_with(base, change)
        async with _naming_a_full_disk(), self._images.scratch_beside(base) as stage:
            self._unpacker.make_root(rootfs := stage / ROOTFS)
            size = await self._unpacker.merge(self.rootfs(base), upper, traces, rootfs)
            return await self._images.add(stage, layers, settings, size)

    def export_archive(self, digest: str, name: str) -> AsyncGenerator[bytes]:
        """Stream an image as an OCI archive, in which it has the name `name`."""
        return stream_archive(name, self.get(digest).config, self._as_layer(digest))

    async def push(
        self,
        digest: str,
        reference: str,
        progress: Progress,
        *,
        credentials: tuple[str, str] | None = None,
        wiring: Wiring | None = None,
    ) -> str:
        """Send an image to a registry, and return the digest of its manifest there."""
        parsed = Reference.parse_destination(reference)
        async with _naming_a_full_disk(), self._images.scratch() as upload:
            progress("Packing the image")
            config, source = self.get(digest).config, self._as_layer(digest)
            size = await write_directory(upload / LAYOUT, config, source)
            progress(f"Pushing {format_size(size)} to {parsed}")
            return await self._registries.upload(
                parsed, credentials, upload, size, progress, wiring
            )

    def export_flat(self, digest: str, *, earlier: str | None = None) -> AsyncGenerator[bytes]:
        """Stream an image's files as one tar archive, for `import_flat` in another installation.

        With `earlier`, the archive omits data shared with that image. Only `restore` can read it.
        """
        behind = self.rootfs(earlier) if earlier else None
        return export_tree(self.rootfs(digest), self._ids, layer=False, earlier=behind)

    async def import_flat(self, source: AsyncIterable[bytes], config: ImageConfig) -> Image:
        """Add an image from an `export_flat` archive. It has one layer, and so a new digest."""
        settings, checksum, size = settings_of(config), hashlib.sha256(), 0

        async def measured() -> AsyncIterator[bytes]:
            nonlocal size
            async for chunk in source:
                checksum.update(chunk)
                size += len(chunk)
                yield chunk

        async with _naming_a_full_disk(), self._images.scratch() as stage:
            (rootfs := stage / ROOTFS).mkdir()
            await import_tree(rootfs, self._ids, measured(), layer=False, max_bytes=self.max_bytes)
            # The id has its own prefix: as an OCI layer, the same bytes could unpack differently.
            layers = [f"flat:{checksum.hexdigest()}"]
            return await self._images.add(stage, layers, settings, size)

    async def restore(
        self,
        image: Image,
        layers: Sequence[str],
        source: AsyncIterable[bytes],
        *,
        earlier: str | None,
    ) -> Image:
        """Add a backup's image under its old digest. `layers` are unchecked: allow only root."""
        async with _naming_a_full_disk(), self._images.scratch() as stage:
            (rootfs := stage / ROOTFS).mkdir()
            behind = self.rootfs(earlier) if earlier else None
            await restore_tree(
                rootfs, self._ids, source, layer=False, earlier=behind, may_link=True
            )
            settings = ImageSettings(image.user, image.env, image.cwd, image.config)
            return await self._images.add(stage, layers, settings, image.size_bytes)

    def layers(self, digest: str) -> Sequence[str]:
        return self._images.diff_ids(self.get(digest).digest)

    def get(self, digest: str) -> Image:
        return self._images.get(digest)

    def rootfs(self, digest: str) -> Path:
        """Return the image's tree, with shifted owners. Images share inodes: never write to it."""
        return self._images.rootfs(digest)

    def top_names(self, digest: str) -> set[str]:
        """Return the names in an image's root directory."""
        return {each.name for each in self.rootfs(digest).iterdir()}

    def digests(self) -> list[str]:
        return self._images.digests()

    async def remove(self, digest: str) -> None:
        """Remove an image that no mount uses. Removing one that is not here is fine."""
        await self._images.remove(digest)
        await self._builder.tidy()

    def _as_layer(self, digest: str) -> LayerSource:
        return functools.partial(export_oci_layer, self.rootfs(digest), self._ids)

    def _layers_with(self, base: str, change: str | None) -> list[str]:
        return [*self.layers(base), *filter(None, [change])]

    async def _add(self, files: Files) -> Image:
        layers, settings = read_blueprint(files)
        # Unpacked even if the claimed digest is here: knowing the diff ids of another project's
        # image must not be enough to obtain its files.
        async with self._images.scratch() as stage:
            size = await self._unpacker.apply(layers, stage / ROOTFS, cwd=settings.cwd)
            return await self._images.add(stage, [each.diff_id for each in layers], settings, size)


@contextlib.asynccontextmanager
async def _naming_a_full_disk() -> AsyncIterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StorageFullError(f"{error.strerror}. Free some space, then try again.") from error
