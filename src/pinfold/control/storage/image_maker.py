"""Makes an image of what a sandbox or a build has done to another image's files."""

import asyncio
import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from pinfold.control.capacity.admission import Admission
from pinfold.control.network.egress import Egress
from pinfold.control.storage.images import Images, NamedImage
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.images.jobs.scrub import Traces
from pinfold.host.machine import Host
from pinfold.model.machine.engines import EngineName
from pinfold.model.machine.execution import Resources
from pinfold.model.machine.image_config import ImageConfig
from pinfold.model.machine.images import Image
from pinfold.model.records import BaseImage

_AT_ONCE = 4
"""How many images one project makes at once. Each takes a helper, and perhaps a microVM."""
_MOUNT_POINTS = ("/dev", "/proc", "/sys", "/etc")
_OF_CONTAINERS = Traces(mount_points=_MOUNT_POINTS)
_OF_MICROVMS = Traces(
    files=("/etc/machine-id",),
    mount_points=(
        *_MOUNT_POINTS,
        *("/lib/modules", "/usr/lib/modules"),
        *("/var/lib/docker", "/var/lib/containerd", "/var/lib/containers"),
    ),
    links=(("/etc/mtab", "../proc/self/mounts"),),
)
"""What `guest/vm/root.c` makes at each boot but a build's."""


@dataclass(frozen=True, slots=True)
class ImageMaker:
    """Turns a layer and the image below it into one image, a few at a time for each project."""

    _usual_size: Resources
    _host: Host
    _reclaimer: Reclaimer
    _admission: Admission
    _egress: Egress
    _images: Images
    _turns: defaultdict[str, asyncio.Semaphore] = field(
        default_factory=lambda: defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))
    )

    async def from_layer(
        self,
        project: str,
        name: str,
        base: BaseImage,
        volume: str | None,
        engine: EngineName,
        config: ImageConfig,
        *,
        of_sandbox: bool = False,
    ) -> NamedImage:
        """Name an image of a sealed volume on `base`, or of `base` alone. The caller pins both.

        The same arguments give the same digest, and then nothing is read or written. `of_sandbox`
        leaves out what Pinfold writes into a sandbox: its CAs, resolver, hostname and the like.
        """
        store = self._host.images
        traces = _OF_MICROVMS if engine == "microvm" and of_sandbox else _OF_CONTAINERS
        traces = self._egress.with_traces(traces) if of_sandbox else traces
        # A sealed volume never changes, so its id can stand for its files.
        change = volume and f"{'sandbox' if of_sandbox else 'build'}:{volume}"

        async def make() -> Image:
            async with self._as_tree(base, volume, engine) as layer:
                return await self._host.derive_image(base.digest, config, change, layer, traces)

        with contextlib.ExitStack() as pin:
            async with self._images.arriving():
                if made := store.find_derived(base.digest, config, change):
                    pin.enter_context(self._reclaimer.pinned(made.digest))
            if made:
                return await self._images.give_name(project, name, made.digest)
        # The quota is checked within the turn, or all that wait would pass it together.
        async with self._turns[project]:
            return await self._images.add(project, name, make)

    @contextlib.asynccontextmanager
    async def _as_tree(
        self, base: BaseImage, volume: str | None, engine: EngineName
    ) -> AsyncIterator[str | None]:
        """Give a volume that holds a layer as files. A microVM's holds a disk, which must boot."""
        if volume is None or engine == "container":
            yield volume
            return
        host, size = self._host, self._host.disk_bytes(volume)
        resources = dataclasses.replace(self._usual_size, disk_bytes=size)
        async with self._reclaimer.new_volume() as files:
            async with (
                self._reclaimer.new_volume() as disk,
                self._admission.admitted_briefly(engine),
            ):
                await host.volumes.clone(volume, disk, limit_bytes=host.layer_limit(engine, size))
                await host.unpack_disk(base.digest, disk, resources, files)
            yield files
